import { sql } from "drizzle-orm";
import { expect, test } from "vitest";
import { bulkJob } from "../../src/index.ts";
import { createLatch } from "../support/app.ts";
import { collectEvents } from "../support/observe.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { buildDueItemsSql, buildEntryYaml, ITEMS, pastSql, useFixture } from "./fixture.ts";

describeIfAvailable("postgres", "a running pass", () => {
  const { createSweepApp, query, countRows, readColumn } = useFixture();

  test.each([{ entry: "tidy" }, { queue: "default" }])("stops when %j is paused", async (target) => {
    await query(buildDueItemsSql(1000));
    const yaml = buildEntryYaml(`${ITEMS}, rate: 10 per 100 ms`);
    const [workerApp, adminApp] = [await createSweepApp(yaml), await createSweepApp(yaml)];
    const releases = collectEvents("job:released", workerApp);
    await workerApp.start();
    await waitUntil(async () => (await countRows("items")) < 1000);
    await adminApp.pause(target);
    await waitUntil(() => releases.length > 0);
    const remainingCount = await countRows("items");
    expect(remainingCount).toBeGreaterThan(0);

    await adminApp.resume(target);
    await expect.poll(() => countRows("items")).toBeLessThan(remainingCount);
  });

  test("keeps its approval for the approved records only, if it is interrupted", async () => {
    await query(buildDueItemsSql(6));
    const sweepApp = await createSweepApp(buildEntryYaml(`${ITEMS}, hold_above: 2, rate: 4 per hour`));
    await sweepApp.run();
    await sweepApp.approve("tidy");
    await sweepApp.start();
    await waitUntil(async () => (await countRows("items")) === 2);
    await sweepApp.stop();

    await query(`insert into items select generate_series(11, 14), ${pastSql("1 day")}`);
    const restartedApp = await createSweepApp(buildEntryYaml(`${ITEMS}, hold_above: 2`));
    expect((await restartedApp.run()).entries).toMatchObject([{ held: 4, done: 2 }]);
    expect(await readColumn("select id from items order by id")).toEqual([11, 12, 13, 14]);
  });

  test("prunes no memory once another rule is active", async () => {
    await query(`${buildDueItemsSql(2)} update items set due_at = null`);
    const [handlerStarted, resumeHandler] = [createLatch(), createLatch()];
    const workJob = bulkJob("work", "items", async (_, { tx }) => {
      handlerStarted.open();
      await resumeHandler.opened;
      await tx.execute(sql`update items set touched = 1 where id = 1`);
    });
    const outdatedApp = await createSweepApp(
      buildEntryYaml(`${ITEMS}, repeat: once, until: forever`, "job: work"),
      [workJob],
    );
    const passes = collectEvents("pass:finished", outdatedApp);
    await outdatedApp.start();
    await waitUntil(() => passes.length === 1);
    await query(`update items set due_at = ${pastSql("1 day")} where id = 1`);
    await outdatedApp.trigger("tidy");
    await handlerStarted.opened;
    await query(`
      update duesweep.sweeps set fingerprint = 'with another due column';
      insert into duesweep.sweep_memory values ('tidy', '2', 1234, false)`);
    resumeHandler.open();
    await waitUntil(() => passes.length === 2);
    expect(await readColumn("select key from duesweep.sweep_memory order by key")).toEqual(["1", "2"]);
  });
});
