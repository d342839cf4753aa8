import { sql } from "drizzle-orm";
import { expect, test } from "vitest";
import { recordJob } from "../../src/index.ts";
import { createLatch } from "../support/app.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { buildDueItemsSql, buildEntryYaml, ITEMS, pastSql, range, useFixture } from "./fixture.ts";

function createRemoveJob(beforeDelete = async (_id: number): Promise<unknown> => undefined, options = {}) {
  return recordJob(
    "remove",
    "items",
    async ({ id }, { tx }) => {
      await beforeDelete(id as number);
      await tx.execute(sql`delete from items where id = ${id}`);
    },
    options,
  );
}

describeIfAvailable("postgres", "a sweep's limits", () => {
  const { createSweepApp, query, listIds, countRows, listRecordJobs } = useFixture();
  const WORK_LINES = ["action: delete", "job: remove"];

  test.each(WORK_LINES)("limit selects the oldest records in each pass (%s)", async (workLine) => {
    await query(`${buildDueItemsSql(5)} update items set due_at = ${pastSql("1 year")} where id = 4`);
    const sweepApp = await createSweepApp(buildEntryYaml(`${ITEMS}, limit: 2`, workLine), [
      createRemoveJob(),
    ]);
    await sweepApp.run();
    expect(await listIds("items")).toEqual([2, 3, 5]);
    await sweepApp.run();
    expect(await listIds("items")).toEqual([5]);
  });

  test("failed and retrying records do not count against the limit", async () => {
    await query(buildDueItemsSql(7));
    const failFirstTwo = async (id: number) =>
      id <= 2 && Promise.reject(new Error(id === 1 ? "permanent" : "transient"));
    const options = { backoff: "1 hour", retryOn: (error: Error) => error.message === "transient" };
    const sweepApp = await createSweepApp(buildEntryYaml(`${ITEMS}, limit: 2`, "job: remove"), [
      createRemoveJob(failFirstTwo, options),
    ]);
    await sweepApp.run();
    await sweepApp.run();
    expect(await listRecordJobs()).toMatchObject([{ state: "failed" }, { state: "scheduled" }]);
    expect(await listIds("items")).toEqual([1, 2, 5, 6, 7]);
  });

  test("per selects up to its limit for each tenant, behind thousands of another tenant's rows", async () => {
    await query(
      `${buildDueItemsSql(5006)} update items set tenant = case when id <= 5000 then 1 when id <= 5003 then 2 end`,
    );
    await (await createSweepApp(buildEntryYaml(`${ITEMS}, per: { key: tenant, limit: 2 }`))).run();
    expect(await listIds("items", "id < 5 or id > 5000")).toEqual([3, 4, 5003, 5006]);
    expect(await countRows("items")).toBe(5000);
  });

  test("limit caps the total over all tenants", async () => {
    await query(`${buildDueItemsSql(9)} update items set tenant = (id - 1) / 3`);
    await (await createSweepApp(buildEntryYaml(`${ITEMS}, limit: 3, per: { key: tenant, limit: 2 }`))).run();
    expect(await listIds("items")).toEqual([3, 5, 6, 7, 8, 9]);
  });

  test.each(WORK_LINES)(
    "rate is enforced across processes, and nothing is locked while it waits (%s)",
    async (workLine) => {
      await query(buildDueItemsSql(10));
      const yaml = buildEntryYaml(`${ITEMS}, rate: 3 per hour`, workLine);
      const apps = [
        await createSweepApp(yaml, [createRemoveJob()]),
        await createSweepApp(yaml, [createRemoveJob()]),
      ];
      for (const sweepApp of apps) await sweepApp.start({ gracePeriod: "50 ms" });
      await expect.poll(() => countRows("items")).toBe(7);
      await query("select from items for update nowait");
      await expect
        .poll(() =>
          countRows("pg_stat_activity where datname = current_database() and state = 'idle in transaction'"),
        )
        .toBe(0);
      await Promise.all(apps.map((sweepApp) => sweepApp.stop()));
      expect(await listIds("items")).toEqual(range(4, 10));

      await (await createSweepApp(yaml, [createRemoveJob()], { clockOffset: "61 minutes" })).start({
        gracePeriod: "50 ms",
      });
      await expect.poll(() => listIds("items")).toEqual(range(7, 10));
    },
  );

  test("concurrency is enforced across processes", async () => {
    await query(buildDueItemsSql(12));
    const resumeHandlers = createLatch();
    let [runningCount, maxRunningCount] = [0, 0];
    const removeJob = createRemoveJob(async () => {
      maxRunningCount = Math.max(maxRunningCount, ++runningCount);
      await resumeHandlers.opened;
      runningCount--;
    });
    const yaml = buildEntryYaml(ITEMS, "job: remove\nconcurrency: 3");
    for (const _ of [1, 2]) await (await createSweepApp(yaml, [removeJob])).start();
    await waitUntil(
      async () => runningCount === 3 && (await countRows("duesweep.jobs where state = 'blocked'")) >= 9,
    );
    resumeHandlers.open();
    await expect.poll(() => countRows("items")).toBe(0);
    expect(maxRunningCount).toBe(3);
  });

  test("a pass does not exceed its backlog, and occupies no worker slot while it waits", async () => {
    await query(buildDueItemsSql(40));
    const queuedCounts: number[] = [];
    const removeJob = createRemoveJob(async () => queuedCounts.push((await listRecordJobs()).length));
    await (await createSweepApp(buildEntryYaml(`${ITEMS}, backlog: 8`, "job: remove"), [removeJob])).run([], {
      concurrency: 1,
    });
    expect(await countRows("items")).toBe(0);
    expect(Math.max(...queuedCounts)).toBe(8);
  });

  test("failed records do not count against the backlog", async () => {
    await query(buildDueItemsSql(10));
    const removeJob = createRemoveJob(async (id) => id < 10 && Promise.reject(new Error("no")), {
      attempts: 1,
    });
    await (await createSweepApp(buildEntryYaml(`${ITEMS}, backlog: 2`, "job: remove"), [removeJob])).run();
    expect(await listIds("items")).toEqual(range(1, 9));
  });

  test.each([
    ["4", 4, undefined],
    ["4", 5, 5],
    ["25%", 5, undefined],
    ["25%", 6, 6],
  ])("hold_above: %s with %i of 20 due", async (threshold, dueCount, heldCount) => {
    await query(`${buildDueItemsSql(20)} update items set due_at = null where id > ${dueCount}`);
    const { ok, entries } = await (
      await createSweepApp(buildEntryYaml(`${ITEMS}, hold_above: ${threshold}`))
    ).run();
    expect([ok, entries[0]?.held, await countRows("items")]).toEqual([
      !heldCount,
      heldCount,
      heldCount ? 20 : 20 - dueCount,
    ]);
  });

  test("a hold is logged as an error, and its approval covers only the held records", async () => {
    await query(buildDueItemsSql(6));
    const sweepApp = await createSweepApp(buildEntryYaml(`${ITEMS}, hold_above: 2, limit: 4`));
    await expect(sweepApp.approve("tidy")).rejects.toThrow("is not held");
    await sweepApp.run();
    expect(sweepApp.logs).toContainEqual(
      expect.objectContaining({
        level: "error",
        due: 6,
        message: expect.stringContaining("duesweep approve tidy"),
      }),
    );
    expect(await sweepApp.approve("tidy")).toBe(6);
    await sweepApp.run();
    await sweepApp.run();
    expect(await countRows("items")).toBe(0);

    await query(`insert into items select generate_series(1, 3), ${pastSql("1 day")}`);
    expect((await sweepApp.run()).entries).toMatchObject([{ held: 3, done: 0 }]);
  });

  test("an approval with upTo is rejected for a larger hold", async () => {
    await query(buildDueItemsSql(6));
    const sweepApp = await createSweepApp(buildEntryYaml(`${ITEMS}, hold_above: 2`));
    await sweepApp.run();
    await expect(sweepApp.approve("tidy", { upTo: 5 })).rejects.toThrow("now holds 6 records, more than 5");
    expect((await sweepApp.run()).entries).toMatchObject([{ held: 6, done: 0 }]);
    expect(await sweepApp.approve("tidy", { upTo: 6 })).toBe(6);
    expect((await sweepApp.run()).entries).toMatchObject([{ done: 6 }]);
  });

  test("an approval does not apply to another rule", async () => {
    await query(buildDueItemsSql(6));
    const sweepApp = await createSweepApp(buildEntryYaml(`${ITEMS}, hold_above: 2`));
    await sweepApp.run();
    await sweepApp.approve("tidy");
    await sweepApp.writeRecurringFile(buildEntryYaml(`${ITEMS}, after: 1 hour, hold_above: 2`));
    expect((await sweepApp.run()).entries).toMatchObject([{ held: 6, done: 0 }]);
  });

  test("approved records that still have jobs don't hold the sweep again", async () => {
    await query(buildDueItemsSql(6));
    const removeJob = createRemoveJob(async (id) => id <= 6 && Promise.reject(new Error("later")), {
      backoff: "1 hour",
    });
    const sweepApp = await createSweepApp(buildEntryYaml(`${ITEMS}, hold_above: 2`, "job: remove"), [
      removeJob,
    ]);
    await sweepApp.run();
    await sweepApp.approve("tidy");
    await sweepApp.run();
    await query(`insert into items values (7, ${pastSql("1 second")})`);
    expect(await sweepApp.run()).toMatchObject({ ok: true, entries: [{ done: 1 }] });
    expect(await listIds("items")).toEqual(range(1, 6));
  });
});
