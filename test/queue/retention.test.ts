import { expect, test } from "vitest";
import { MIGRATION_FILES } from "../../src/database/migration-files.generated.ts";
import { buildMigrationSql } from "../../src/database/migrator.ts";
import { type DuesweepOptions, job } from "../../src/index.ts";
import { createApp, type TestApp } from "../support/app.ts";
import { withClockOffset } from "../support/clock.ts";
import { createDatabase, type TestDatabase } from "../support/database.ts";
import { describeIfAvailable } from "../support/requirements.ts";

/** Adds a finished job, a handled page and a pass of each age, and a last pass, which is never pruned. */
async function addHistory(database: TestDatabase, agesDays: number[]): Promise<void> {
  const times = `(select age, now() - age * interval '1 day' as at from unnest(array[${agesDays}]) age) times`;
  await database.query(`
    insert into duesweep.finished_jobs (id, run_at, finished_at, attempts, outcome, queue, lane, name, args)
    select age, at, at, 1, 'succeeded', 'default', '', 'old', '0' from ${times};
    insert into duesweep.handled_pages (sweep, handled_at, keys) select 'old', at, '[]' from ${times};
    insert into duesweep.passes (sweep, started_at, ended_at, held, enqueued, handled)
    select 'old', at, at, false, 1, 0 from ${times} union all select 'old', now(), now() + interval '1 day', false, 0, 0`);
}

/** The rows of `addHistory` that remain: finished jobs, handled pages and passes. */
async function countHistory(database: TestDatabase): Promise<number[]> {
  const [row] = await database.query(`select array[
    (select count(*) from duesweep.finished_jobs where name = 'old'), (select count(*) from duesweep.handled_pages),
    (select count(*) from duesweep.passes where enqueued = 1)]::integer[] as counts`);
  return row?.counts;
}

async function runOnce(database: TestDatabase, options: Partial<DuesweepOptions> = {}): Promise<TestApp> {
  const app = await createApp({ database: database.url, ...options });
  await app.run();
  await app.stop();
  return app;
}

function listWarnings({ logs }: TestApp): TestApp["logs"] {
  return logs.filter(({ level }) => level === "warn");
}

describeIfAvailable("postgres", "the history's retention", () => {
  test.each([undefined, "1 year"])(
    "is the longest in use, when a process has history: %s",
    async (history) => {
      const database = await createDatabase();
      await runOnce(database, { history: "6 years" });
      await addHistory(database, [2, 400, 3000]);
      const app = await runOnce(database, { history });
      expect(await countHistory(database)).toEqual([2, 2, 2]);
      expect(listWarnings(app)).toMatchObject([
        { message: expect.stringContaining('historyShortenedFrom: "6 years"') },
      ]);
    },
  );

  test("counts a process that only enqueues, in both databases", async () => {
    const [database, queue] = [await createDatabase(), await createDatabase()];
    const web = await createApp({ database: database.url, queueDatabase: queue.url, history: "6 years" });
    await web.enqueue(job("work", () => {}));
    for (const target of [database, queue]) await addHistory(target, [400, 3000]);
    await runOnce(database, { queueDatabase: queue.url });
    expect((await countHistory(queue))[0]).toBe(1);
    expect((await countHistory(database)).slice(1)).toEqual([1, 1]);
  });

  test("is shortened by historyShortenedFrom, once no running process has the longer one", async () => {
    const database = await createDatabase();
    const running = await createApp({ database: database.url, history: "6 years" });
    await running.start();
    await addHistory(database, [2, 400]);
    const shortened = { history: "30 days", historyShortenedFrom: "6 years" };
    await runOnce(database, shortened);
    await running.stop();
    await runOnce(database, { ...shortened, historyShortenedFrom: "5 years" });
    expect(await countHistory(database)).toEqual([2, 2, 2]);

    const app = await runOnce(database, shortened);
    expect(await countHistory(database)).toEqual([1, 1, 1]);
    expect(listWarnings(app)).toMatchObject([{ from: "6 years", to: "30 days" }]);
    expect(listWarnings(await runOnce(database, { history: "30 days" }))).toEqual([]);
  });

  test("rejects a historyShortenedFrom that is shorter than history", async () => {
    const options = { database: "postgres://unused", history: "1 year", historyShortenedFrom: "1 day" };
    await expect(createApp(options)).rejects.toThrow(/"historyShortenedFrom" must be at least as long/);
  });

  test("is not applied while a process that has stored none is registered", async () => {
    const database = await createDatabase();
    await runOnce(database);
    await addHistory(database, [400]);
    await database.query(`
      insert into duesweep.processes (host, pid, connection_name, lease, declaration)
      values ('old', 1, 'old', '1 hour', '{}')`);
    await runOnce(database);
    expect(await countHistory(database)).toEqual([1, 1, 1]);
  });
});

describeIfAvailable("postgres", "the retention of a schema that had stored none", () => {
  async function createReleasedSchema(agesDays: number[]): Promise<TestDatabase> {
    const database = await createDatabase();
    await database.query(buildMigrationSql("duesweep", 0, MIGRATION_FILES.slice(0, 3)));
    await addHistory(database, agesDays);
    return database;
  }

  test("keeps the existing rows until a process has a history that covers them", async () => {
    const database = await createReleasedSchema([2, 400]);
    expect(listWarnings(await runOnce(database))).toHaveLength(1);
    await runOnce(database, { database: withClockOffset(database.url, "1000days") });
    expect(await countHistory(database)).toEqual([2, 2, 2]);

    const longTerm = { database: withClockOffset(database.url, "2000days"), history: "6 years" };
    expect(listWarnings(await runOnce(database, longTerm))).toEqual([]);
    expect((await countHistory(database))[0]).toBe(1);
  });

  test("is shortened by the value that the warning names", async () => {
    const database = await createReleasedSchema([2, 400]);
    const [warning] = listWarnings(await runOnce(database));
    await runOnce(database, { historyShortenedFrom: warning?.message.match(/From: "(.*)"/)?.[1] });
    expect(await countHistory(database)).toEqual([0, 0, 0]);
  });

  test("is the process's own where that explains the oldest row", async () => {
    const database = await createReleasedSchema([1]);
    expect(listWarnings(await runOnce(database))).toEqual([]);
    expect(await countHistory(database)).toEqual([0, 0, 0]);
  });
});
