import { sql } from "drizzle-orm";
import { beforeEach, expect, test } from "vitest";
import { bulkJob, recordJob } from "../../src/index.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { buildDueItemsSql, buildEntryYaml, ITEMS, pastSql, useFixture } from "./fixture.ts";

describeIfAvailable("postgres", "a sweep's memory of processed records", () => {
  const fixture = useFixture();
  const { createSweepApp, query, readColumn, countRows, listIds, listRecordJobs } = fixture;
  const readTouchCounts = () => readColumn("select touched from items order by id");
  const listMemoryKeys = () => readColumn("select key from duesweep.sweep_memory order by key");
  const buildTouchSql = (id: unknown) =>
    sql`update items set touched = touched + 1 where id in ${[id].flat()}`;
  const jobs = [
    recordJob("touch", "items", ({ id }, { tx }) => tx.execute(buildTouchSql(id))),
    recordJob("touchWithoutTransaction", "items", ({ id }, { db }) => db.execute(buildTouchSql(id)), {
      transaction: false,
    }),
    bulkJob("touchAll", "items", (rows, { tx }) => tx.execute(buildTouchSql(rows.map(({ id }) => id)))),
  ];
  const WORK_LINES = [
    "job: touch",
    "job: touchWithoutTransaction",
    "job: touchAll",
    "action: { set: { touched: { sql: touched + 1 } } }",
  ];
  const ONCE = `${ITEMS}, repeat: once, until: forever`;
  beforeEach(async () => void (await query(buildDueItemsSql(3))));

  test.each(WORK_LINES)(
    "once survives a truncated queue and a new period, but not a new due value (%s)",
    async (workLine) => {
      const sweepApp = await createSweepApp(buildEntryYaml(`${ONCE}, after: 1 hour`, workLine), jobs);
      await sweepApp.run();
      await query("truncate duesweep.live_jobs, duesweep.finished_jobs");
      await sweepApp.writeRecurringFile(buildEntryYaml(`${ONCE}, after: 2 hours`, workLine));
      await query("update items set due_at = due_at + interval '1 microsecond' where id = 2");
      expect((await sweepApp.run()).ok).toBe(true);
      expect(await readTouchCounts()).toEqual([1, 2, 1]);
    },
  );

  test("once matches a key whose type is a domain over timestamptz, in any session time zone", async () => {
    await query(`create domain moment as timestamptz; alter table items alter due_at type moment;
      alter table items drop constraint items_pkey, add primary key (due_at)`);
    for (const timeZone of ["UTC", "Asia/Tokyo"]) {
      const database = `${fixture.database.url}?options=-ctimezone%3D${timeZone}`;
      await (await createSweepApp(buildEntryYaml(ONCE, "job: touch"), jobs, { database })).run();
    }
    expect(await readTouchCounts()).toEqual([1, 1, 1]);
  });

  test("once prunes rows that are deleted or have a new due value, and keeps those that only fail where", async () => {
    const sweepApp = await createSweepApp(
      buildEntryYaml(`${ONCE}, where: tenant is null`, "job: touch"),
      jobs,
    );
    await sweepApp.run();
    await query(
      `delete from items where id = 1; update items set due_at = null where id = 2; update items set tenant = 1`,
    );
    await sweepApp.run();
    expect(await listMemoryKeys()).toEqual(["3"]);
    await query("update items set tenant = null");
    await sweepApp.run();
    expect(await readTouchCounts()).toEqual([1, 1]);
  });

  test("pruning reaches the end of a memory of several pages", async () => {
    const sweepApp = await createSweepApp(buildEntryYaml(ONCE, "job: touch"), jobs);
    await sweepApp.run();
    await query("insert into duesweep.sweep_memory select 'tidy', generate_series(4, 11000), 0, false");
    await sweepApp.run();
    expect(await listMemoryKeys()).toEqual(["1", "2", "3"]);
  });

  test("retryRecord runs one processed record again", async () => {
    const sweepApp = await createSweepApp(buildEntryYaml(ONCE, "job: touch"), jobs);
    await sweepApp.run();
    expect([await sweepApp.retryRecord("tidy", "2"), await sweepApp.retryRecord("tidy", "9")]).toEqual([
      true,
      false,
    ]);
    await sweepApp.run();
    expect(await readTouchCounts()).toEqual([1, 2, 1]);
  });

  test("a record whose handler throws is not stored", async () => {
    const failingJob = recordJob("fail", "items", () => Promise.reject(new Error("no")));
    await (await createSweepApp(buildEntryYaml(ONCE, "job: fail"), [failingJob])).run();
    expect(await listMemoryKeys()).toEqual([]);
  });

  test.each(WORK_LINES)("every_pass runs once for each pass (%s)", async (workLine) => {
    const sweepApp = await createSweepApp(
      buildEntryYaml("table: items, repeat: every_pass, where: id < 3", workLine),
      jobs,
    );
    await sweepApp.run();
    await query("delete from items where id = 1");
    expect((await sweepApp.run()).ok).toBe(true);
    expect([await readTouchCounts(), await listMemoryKeys()]).toEqual([[2, 0], ["2"]]);
  });

  test("a pass that is restarted does not repeat its records", async () => {
    const sweepApp = await createSweepApp(
      buildEntryYaml("table: items, repeat: every_pass", "job: touch"),
      jobs,
    );
    await sweepApp.start();
    await expect.poll(() => countRows("duesweep.finished_jobs")).toBe(4);
    await query(`
      insert into items (id) values (4);
      insert into duesweep.live_jobs (run_at, priority, stage, queue, lane, name, args)
      select now(), 0, 'scheduled', queue, lane, name, args from duesweep.finished_jobs where lane = 'run:tidy'`);
    await expect.poll(() => countRows("duesweep.finished_jobs")).toBe(6);
    expect(await readTouchCounts()).toEqual([1, 1, 1, 1]);
  });

  test("the memory of once does not suppress every_pass", async () => {
    await query("update items set due_at = now() + interval '1 hour'");
    const sweepApp = await createSweepApp(buildEntryYaml(`${ONCE}, before: 1 day`, "job: touch"), jobs);
    await sweepApp.run();
    await sweepApp.writeRecurringFile(
      buildEntryYaml(`${ITEMS}, repeat: every_pass, before: 1 day`, "job: touch"),
    );
    await sweepApp.run();
    expect(await readTouchCounts()).toEqual([2, 2, 2]);
  });

  test.each(WORK_LINES)(
    "a record left due commits, fails, and runs again only on retry or a new date (%s)",
    async (workLine) => {
      const sweepApp = await createSweepApp(buildEntryYaml(ITEMS, workLine), jobs);
      expect((await sweepApp.run()).ok).toBe(false);
      const error = expect.stringMatching(/left the record due.*repeat: once.*duesweep retry tidy/);
      expect(await listRecordJobs()).toMatchObject(Array(3).fill({ state: "failed", error }));
      await query("truncate duesweep.live_jobs");
      await sweepApp.run();
      await (await createSweepApp(buildEntryYaml(ITEMS, workLine), jobs, { clockOffset: "25 hours" })).run();
      expect(await readTouchCounts()).toEqual([1, 1, 1]);

      await sweepApp.retryRecord("tidy", "1");
      await query(`update items set due_at = ${pastSql("1 minute")} where id = 2`);
      await sweepApp.run();
      expect(await readTouchCounts()).toEqual([2, 2, 1]);
    },
  );

  test("retry by filter runs records that were left due", async () => {
    const sweepApp = await createSweepApp(buildEntryYaml(ITEMS, "job: touch"), jobs);
    await sweepApp.run();
    await expect(sweepApp.retry({ name: undefined })).rejects.toThrow("A job filter");
    expect(await listMemoryKeys()).toEqual(["1", "2", "3"]);
    expect(await sweepApp.retry({ name: "touch" })).toBe(3);
    await sweepApp.run();
    expect(await readTouchCounts()).toEqual([2, 2, 2]);
  });

  test("a failed record keeps its attempts, and is retried once a day", async () => {
    let isBroken = true;
    const handledIds: unknown[] = [];
    const removeJob = recordJob(
      "remove",
      "items",
      async ({ id }, { tx }) => {
        handledIds.push(id);
        await tx.execute(sql`delete from items where id = ${id}`);
        if (id === 1 && isBroken) throw new Error("handler failed");
      },
      { attempts: 2, backoff: "1 hour" },
    );
    const countCallsAfter = async (clockOffset: string) => {
      await (await createSweepApp(buildEntryYaml(ITEMS, "job: remove"), [removeJob], { clockOffset })).run();
      return handledIds.filter((id) => id === 1).length;
    };
    expect([
      await countCallsAfter("0 hours"),
      await countCallsAfter("2 hours"),
      await countCallsAfter("25 hours"),
    ]).toEqual([1, 2, 2]);
    expect(await listRecordJobs()).toEqual([
      { key: "1", state: "failed", attempts: 2, error: "handler failed" },
    ]);
    expect([await countCallsAfter("27 hours"), await countCallsAfter("50 hours")]).toEqual([3, 3]);
    isBroken = false;
    expect([await countCallsAfter("52 hours"), await listIds("items"), await listRecordJobs()]).toEqual([
      4,
      [],
      [],
    ]);
  });

  test("a failed job is skipped when its record is no longer due, or has a new due value", async () => {
    const failingJob = recordJob(
      "fail",
      "items",
      (_, { attempt }) => Promise.reject(new Error(`at ${attempt}`)),
      {
        attempts: 1,
      },
    );
    const sweepApp = await createSweepApp(buildEntryYaml(ITEMS, "job: fail"), [failingJob]);
    await sweepApp.run();
    await query(`update items set due_at = case id when 2 then ${pastSql("1 minute")} end where id < 3`);
    expect((await sweepApp.run()).entries).toMatchObject([{ failed: 1 }]);
    expect(await listRecordJobs()).toMatchObject([
      { key: "2", error: "at 1" },
      { key: "3", error: "at 1" },
    ]);
  });
});
