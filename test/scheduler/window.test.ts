import { expect, test } from "vitest";
import { buildMigrationSql } from "../../src/database/migrator.ts";
import { again, type DuesweepOptions, job, recordJob } from "../../src/index.ts";
import { testApp } from "../../src/testing/index.ts";
import { createApp, createLatch, type TestApp } from "../support/app.ts";
import { withClockAt } from "../support/clock.ts";
import { createDatabase, type TestDatabase } from "../support/database.ts";
import { stopAfterTest } from "../support/fixtures.ts";
import { collectEvents } from "../support/observe.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { buildDueItemsSql, buildEntryYaml, ITEMS } from "../sweeps/fixture.ts";

const NIGHTLY_SCHEDULE = "every 15 minutes between 1am and 5am";
const DAYTIME = "2100-01-15T07:23:00Z";
const NEXT_NIGHT = "2100-01-16T01:05:00Z";
const CLOSING_TIME = "2100-01-15T05:00:00Z";
const BEFORE_CLOSING = "2100-01-15T04:59:55Z";

const probeJob = job("probe", () => {}, { priority: 100 });
const deleteItem = recordJob("handleItem", "items", async ({ id }, { tx }) => {
  await tx.execute(`delete from items where id = ${id}`);
});

async function createItems(rowCount: number): Promise<TestDatabase> {
  const database = await createDatabase();
  // Migrating first keeps that time out of the seconds before a window closes.
  await database.query(buildMigrationSql("duesweep") + buildDueItemsSql(rowCount));
  return database;
}

function createAppAt(
  database: TestDatabase,
  timestamp: string,
  yaml: string,
  jobs: DuesweepOptions["jobs"] = [deleteItem],
): Promise<TestApp> {
  return createApp({ database: withClockAt(database.url, timestamp), yaml, jobs: [probeJob, ...jobs] });
}

async function countItems(database: TestDatabase): Promise<number> {
  return (await database.query("select from items")).length;
}

/** Resolves once the worker has run a job of the lowest priority and has nothing else running. */
async function waitUntilWorkerIsIdle(app: TestApp): Promise<void> {
  const { id } = await app.enqueue(probeJob);
  await waitUntil(async () => (await app.job(id))?.state === "finished");
  await app.run([], { due: true });
}

async function waitUntilClosed(app: TestApp): Promise<void> {
  await waitUntil(
    async () => Date.parse((await app.status({ sweeps: [] })).now) >= Date.parse(CLOSING_TIME),
    {
      interval: 100,
    },
  );
}

describeIfAvailable("postgres", "a sweep's hour window", () => {
  test.each([NIGHTLY_SCHEDULE, '"*/15 1-4 * * *"'])(
    "%s defers a new rule, a changed rule and a trigger",
    async (schedule) => {
      const database = await createItems(3);
      const yaml = buildEntryYaml(`${ITEMS}, after: 1 hour`, "action: delete", schedule);
      const app = await createAppAt(database, DAYTIME, buildEntryYaml(ITEMS, "action: delete", schedule));
      const passes = collectEvents("pass:started", app);
      await app.start();
      await app.writeRecurringFile(yaml);
      await app.reload();
      await app.trigger("tidy");
      await waitUntilWorkerIsIdle(app);
      expect([passes, await countItems(database)]).toEqual([[], 3]);
      expect((await app.status()).sweeps[0].nextTickAt).toBe("2100-01-16T01:00:00.000Z");
      expect(await app.health()).toEqual({ ok: true, problems: [] });
      await app.stop();

      await (await createAppAt(database, "2100-01-16T00:59:58Z", yaml)).start();
      await expect.poll(() => countItems(database)).toBe(0);
      expect(
        await database.query("select from duesweep.passes where started_at < '2100-01-16T01:00Z'"),
      ).toEqual([]);
    },
  );

  test("run --due defers a missed tick, and a plain task still catches up", async () => {
    const database = await createItems(3);
    const yaml = `${buildEntryYaml(ITEMS, "action: delete", NIGHTLY_SCHEDULE)}report: { schedule: ${NIGHTLY_SCHEDULE}, job: probe }`;
    const runDueAt = async (timestamp: string) =>
      (await createAppAt(database, timestamp, yaml)).run([], { due: true });
    await runDueAt("2100-01-14T23:00:00Z");
    expect(await runDueAt(DAYTIME)).toMatchObject({ ok: true, entries: [{ name: "report", done: 1 }] });
    expect(await countItems(database)).toBe(3);
    await runDueAt(NEXT_NIGHT);
    expect(await countItems(database)).toBe(0);
  });

  test("the run at the end of an hourly range processes its records", async () => {
    const database = await createItems(3);
    const yaml = buildEntryYaml(ITEMS, "action: delete", "every hour from 9am to 5pm");
    await (await createAppAt(database, "2100-01-15T17:00:01Z", yaml)).run([], { due: true });
    expect(await countItems(database)).toBe(0);
  });

  test("closing stops queued records and again() rounds without consuming attempts, and run --due returns", async () => {
    const database = await createItems(5);
    const windowClosed = createLatch();
    let roundCount = 0;
    const handler = recordJob("handleItem", "items", async (_, { tx, signal }) => {
      roundCount++;
      await windowClosed.opened;
      signal.throwIfAborted();
      await tx.execute("update items set touched = 1 where id = 1");
      return roundCount === 1 ? again() : undefined;
    });
    const yaml = buildEntryYaml(`${ITEMS}, backlog: 2`, "job: handleItem", NIGHTLY_SCHEDULE);
    const app = await createAppAt(database, BEFORE_CLOSING, yaml, [handler]);
    const runPromise = app.run([], { due: true, concurrency: 1 });
    await waitUntil(() => roundCount === 1);
    await waitUntilClosed(app).finally(windowClosed.open);
    expect(await runPromise).toMatchObject({ ok: true });
    expect(roundCount).toBe(1);
    expect(await database.query("select id from items where touched = 1")).toEqual([{ id: 1 }]);
    const jobs = await database.query("select distinct state, attempts from duesweep.jobs");
    expect(jobs).toEqual([{ state: "ready", attempts: 0 }]);

    await (await createAppAt(database, NEXT_NIGHT, yaml)).run([], { due: true });
    expect(await countItems(database)).toBe(0);
  });

  test("closing stops an action between pages", async () => {
    const database = await createItems(1000);
    const yaml = buildEntryYaml(`${ITEMS}, rate: 10 per second`, "action: delete", NIGHTLY_SCHEDULE);
    const app = await createAppAt(database, BEFORE_CLOSING, yaml);
    expect(await app.run([], { due: true })).toMatchObject({ ok: true });
    const remainingCount = await countItems(database);
    expect(remainingCount).toBeGreaterThanOrEqual(940);
    expect(remainingCount).toBeLessThan(1000);
  });

  test("a reload that adds a closed window stops the running pass", async () => {
    const database = await createItems(1000);
    const sweep = `${ITEMS}, rate: 10 per hour`;
    const app = await createAppAt(database, DAYTIME, buildEntryYaml(sweep));
    const releases = collectEvents("job:released", app);
    await app.start();
    await expect.poll(() => countItems(database)).toBe(990);
    await app.writeRecurringFile(buildEntryYaml(sweep, "action: delete", NIGHTLY_SCHEDULE));
    await app.reload();
    await expect.poll(() => releases).toMatchObject([{ job: { lane: "run:tidy" } }]);
    expect(await app.jobCounts()).toMatchObject({ running: 0, ready: 1 });
  });

  test("approve and retry wait for the opening", async () => {
    const database = await createItems(3);
    const failingJob = recordJob("handleItem", "items", () => Promise.reject(new Error("down")), {
      attempts: 1,
    });
    const yaml = buildEntryYaml(`${ITEMS}, hold_above: 2`, "job: handleItem", NIGHTLY_SCHEDULE);
    const app = await createAppAt(database, DAYTIME, yaml, [failingJob]);
    await app.run();
    await app.approve("tidy");
    expect((await app.run([], { due: true })).entries).toEqual([]);
    expect((await app.run()).entries).toMatchObject([{ failed: 3 }]);
    expect(await app.retry({})).toBe(3);
    expect((await app.run([], { due: true })).entries).toEqual([]);
  });

  test.each(["beside a live worker", "in a started app"])(
    "a manual run processes records %s, and leaves the window closed",
    async (kind) => {
      const database = await createItems(30);
      const yaml = buildEntryYaml(
        `${ITEMS}, backlog: 10`,
        "job: handleItem\nconcurrency: 2",
        NIGHTLY_SCHEDULE,
      );
      const worker = await createAppAt(database, DAYTIME, yaml);
      await worker.start();
      const app = kind === "in a started app" ? worker : await createAppAt(database, DAYTIME, yaml);
      expect(await app.run()).toMatchObject({ ok: true, entries: [{ name: "tidy", done: 30 }] });

      await database.query("insert into items (id, due_at) values (99, now())");
      await worker.trigger("tidy");
      await waitUntilWorkerIsIdle(worker);
      expect(await countItems(database)).toBe(1);
    },
  );

  test("a manual run is rejected in an app that does not serve the sweep's queue", async () => {
    const app = await createAppAt(
      await createItems(1),
      DAYTIME,
      buildEntryYaml(ITEMS, "action: delete", NIGHTLY_SCHEDULE),
    );
    await app.start({ queues: ["mail"] });
    await expect(app.run()).rejects.toThrow('started without the queue "default"');
  });

  test("testApp follows the window through travel and drain", async () => {
    const database = await createItems(3);
    const app = await createApp({
      database: (await createDatabase()).url,
      yaml: buildEntryYaml(ITEMS, "action: delete", NIGHTLY_SCHEDULE),
    });
    const sandbox = await testApp(app, { database: database.url });
    stopAfterTest({ stop: sandbox.close });
    await sandbox.travel(new Date(DAYTIME));
    await sandbox.drain();
    expect(await countItems(database)).toBe(3);
    await sandbox.travel(new Date(NEXT_NIGHT));
    await sandbox.drain();
    expect(await countItems(database)).toBe(0);
  });
});
