import { setTimeout as sleep } from "node:timers/promises";
import { job, recordJob } from "../../src/index.ts";
import { createApp, createLatch } from "../support/app.ts";
import { concurrentTest as test } from "../support/concurrent.ts";
import { createDatabase } from "../support/database.ts";
import { createSequence } from "../support/mailbox.ts";
import { collectEvents, listJobsByName } from "../support/observe.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";

/** Counts the rows and index entries read from live_jobs. Stops `app`, as backends flush statistics on exit. */
async function getJobTableReads(database, app) {
  await app.stop();
  const selectOpenConnections =
    "select from pg_stat_activity where datname = current_database() and application_name <> ''";
  await waitUntil(async () => (await database.query(selectOpenConnections)).length === 0);
  const [reads] = await database.query(`
    select seq_tup_read::integer as scanned, idx_tup_read::float8 / ready.idx_scan as "entriesPerScan"
    from pg_stat_user_tables join pg_stat_user_indexes ready using (relid) where indexrelname = 'live_jobs_ready'`);
  return reads;
}

describeIfAvailable("postgres", "the state of the database", () => {
  test("under an open transaction, claims skip the dead index entries of finished jobs", async ({
    expect,
  }) => {
    const database = await createDatabase();
    const work = job("work", () => sleep(10));
    const app = await createApp({ database: database.url, jobs: [work] });
    await app.migrate();
    await (await database.connect()).query(
      "begin isolation level repeatable read; select from duesweep.jobs",
    );
    await app.enqueueMany(work, createSequence(1000));
    expect((await app.run([], { concurrency: 5 })).jobs.done).toBe(1000);
    // Without a cursor, a scan would read 500 entries on average.
    expect((await getJobTableReads(database, app)).entriesPerScan).toBeLessThan(150);
  });

  test("with statistics of an empty table, claims use no sequential scan and respect their limit", async ({
    expect,
  }) => {
    const database = await createDatabase();
    const latch = createLatch();
    const work = job("work", () => latch.opened);
    const app = await createApp({ database: database.url, jobs: [work] });
    await app.migrate();
    await database.query(
      "alter table duesweep.live_jobs set (autovacuum_enabled = off); analyze duesweep.live_jobs",
    );
    for (const queue of ["default", "other"]) await app.enqueueMany(work, createSequence(2500), { queue });
    const [starts, released] = [collectEvents("job:started", app), collectEvents("job:released", app)];
    await app.start({ concurrency: 3 });
    await waitUntil(() => starts.length >= 3);
    const stopped = app.stop();
    latch.open();
    await stopped;
    expect([starts.length, released.length]).toEqual([3, 0]);

    expect((await app.run()).jobs.done).toBe(4997);
    expect((await getJobTableReads(database, app)).scanned).toBe(0);
  });

  for (const exponent of [31n, 53n]) {
    test(`ids around 2^${exponent} are exact`, async ({ expect }) => {
      const database = await createDatabase();
      const handledIds = [];
      const failFirstAttempt = (_, { id, attempt }) =>
        attempt === 1 ? Promise.reject(new Error("Again.")) : handledIds.push(id);
      const work = job("work", failFirstAttempt, { backoff: "1 ms" });
      const app = await createApp({ database: database.url, jobs: [work] });
      await app.start();
      await database.query("select setval('duesweep.job_ids', $1)", [2n ** exponent - 2n]);
      const ids = (await app.enqueueMany(work, createSequence(5))).map(({ id }) => id);

      expect(ids).toEqual([-1n, 0n, 1n, 2n, 3n].map((offset) => String(2n ** exponent + offset)));
      await expect
        .poll(() => listJobsByName(database, "work"))
        .toMatchObject(ids.map((id) => ({ id, outcome: "succeeded" })));
      expect(handledIds.toSorted()).toEqual(ids);
    });
  }

  test("keys above 2^53, and due times a microsecond apart, are distinguished", async ({ expect }) => {
    const database = await createDatabase();
    await database.query(`
      create table notices (id bigint primary key, due_at timestamptz);
      insert into notices values
        (9007199254740992, null), (9007199254740993, '2020-01-01 00:00:00.000001Z'), (9007199254740994, null)`);
    const handledIds = [];
    const jobs = [recordJob("notify", "notices", ({ id }) => void handledIds.push(String(id)))];
    const sweep = "{ table: notices, due: due_at, repeat: once, until: forever }";
    const yaml = `notify: { schedule: every day, job: notify, sweep: ${sweep} }`;
    const app = await createApp({ database: database.url, jobs, yaml });

    await app.run();
    await app.run();
    expect(handledIds).toEqual(["9007199254740993"]);
    await database.query("update notices set due_at = due_at + interval '1 microsecond'");
    await app.run();
    expect(handledIds).toEqual(["9007199254740993", "9007199254740993"]);
  });
});
