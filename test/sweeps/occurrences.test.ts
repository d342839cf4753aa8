import { sql } from "drizzle-orm";
import { beforeEach, expect, test } from "vitest";
import { bulkJob, recordJob, snooze } from "../../src/index.ts";
import { createDatabase } from "../support/database.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { buildEntryYaml, futureSql, ITEMS, pastSql, useFixture } from "./fixture.ts";

const DIRTY = "table: items, where: dirty";
const CLEAR_FLAG = sql`update items set dirty = false`;
const SET_FLAG = "update items set dirty = true";

describeIfAvailable("postgres", "a record's occurrences", () => {
  const { createSweepApp, query, readColumn, countRows, listRecordJobs } = useFixture();
  let idempotencyKeys: string[];
  beforeEach(async () => {
    idempotencyKeys = [];
    await query(`
      create table items (id integer primary key, due_at timestamptz, dirty boolean, touched integer default 0);
      insert into items values (1, date_trunc('second', ${pastSql("1 minute")}) + interval '123456 microseconds', true)`);
  });

  test.each([
    ["recordJob", recordJob as typeof bulkJob],
    ["bulkJob", bulkJob],
  ])("a flag that is set during a %s without a transaction is handled again", async (_, define) => {
    const handler = async (_: unknown, { db, idempotencyKey }): Promise<void> => {
      await db.execute(CLEAR_FLAG);
      if (idempotencyKeys.push(idempotencyKey) === 1) await query(SET_FLAG);
    };
    const sweeper = await createSweepApp(buildEntryYaml(DIRTY, "job: work"), [
      define("work", "items", handler, { transaction: false }),
    ]);
    expect((await sweeper.run()).ok).toBe(true);
    expect([new Set(idempotencyKeys).size, await readColumn("select dirty from items")]).toEqual([
      2,
      [false],
    ]);
  });

  test("each occurrence of a flag has its own idempotencyKey, which is stable across retries", async () => {
    const work = recordJob("work", "items", async (_, { tx, idempotencyKey, attempt }) => {
      idempotencyKeys.push(idempotencyKey);
      if (attempt === 1) throw new Error("unavailable");
      await tx.execute(CLEAR_FLAG);
    });
    const sweeper = await createSweepApp(buildEntryYaml(DIRTY, "job: work"), [work]);
    for (const _ of [1, 2]) {
      await query(SET_FLAG);
      await sweeper.run();
      await query("update items set touched = touched + 1");
      await sweeper.retry({ name: "work" });
      await sweeper.run();
    }
    expect(idempotencyKeys.map((key) => idempotencyKeys.indexOf(key))).toEqual([0, 0, 2, 2]);
  });

  test("a flag that is left due in a transaction fails until it has been cleared, despite other updates", async () => {
    const work = recordJob(
      "work",
      "items",
      (_, { idempotencyKey }) => void idempotencyKeys.push(idempotencyKey),
    );
    const sweeper = await createSweepApp(buildEntryYaml(DIRTY, "job: work"), [work]);
    for (const _ of [1, 2, 3]) {
      await sweeper.run();
      await query("update items set touched = touched + 1");
    }
    expect([idempotencyKeys.length, await listRecordJobs()]).toMatchObject([1, [{ state: "failed" }]]);

    for (const change of ["update items set dirty = false", SET_FLAG]) {
      await query(change);
      await sweeper.run();
    }
    expect(new Set(idempotencyKeys).size).toBe(2);
  });

  test("a flag that is left due without a transaction fails until it is set again", async () => {
    let clearsFlag = false;
    const handler = async (_: unknown, { db }): Promise<void> => {
      await db.execute(sql`update items set touched = touched + 1, dirty = ${!clearsFlag}`);
    };
    const sweeper = await createSweepApp(buildEntryYaml(DIRTY, "job: work"), [
      recordJob("work", "items", handler, { transaction: false }),
    ]);
    await sweeper.run();
    await sweeper.run();
    expect(await readColumn("select touched from items")).toEqual([3]);
    expect(await listRecordJobs()).toMatchObject([{ state: "failed" }]);

    clearsFlag = true;
    await query(SET_FLAG);
    await sweeper.run();
    expect([await readColumn("select dirty from items"), await listRecordJobs()]).toEqual([[false], []]);
  });

  test.each([1, 3])(
    "a failing handler's own write is not a new occurrence (attempts: %i)",
    async (attempts) => {
      const handler = async (_: unknown, { db }): Promise<void> => {
        await db.execute(sql`update items set touched = touched + 1, due_at = now()`);
        throw new Error("unavailable");
      };
      const work = recordJob("work", "items", handler, { transaction: false, attempts, backoff: "1 hour" });
      const sweeper = await createSweepApp(buildEntryYaml(ITEMS, "job: work"), [work]);
      for (const _ of [1, 2, 3]) await sweeper.run();
      expect(await readColumn("select touched from items")).toEqual([1]);
    },
  );

  test("a flag in another table that was left due is handled after it has been cleared", async () => {
    await query("create table changes as select 1 as item");
    const work = recordJob(
      "work",
      "items",
      (_, { idempotencyKey }) => void idempotencyKeys.push(idempotencyKey),
    );
    const sweeper = await createSweepApp(
      buildEntryYaml("table: items, where: id in (select item from changes)", "job: work"),
      [work],
    );
    for (const change of ["select", "select", "delete from changes", "insert into changes values (1)"]) {
      await query(change);
      await sweeper.run();
    }
    expect([idempotencyKeys.length, new Set(idempotencyKeys).size]).toEqual([2, 2]);
  });

  const POSTPONEMENTS = {
    snooze: () => snooze("1 day"),
    retry: () => Promise.reject(new Error("unavailable")),
  };
  const createPostponingJob = (
    kind: keyof typeof POSTPONEMENTS,
    define = recordJob,
  ): ReturnType<typeof recordJob> =>
    define(
      "work",
      "items",
      (_, { tx, idempotencyKey }) =>
        idempotencyKeys.push(idempotencyKey) === 1
          ? POSTPONEMENTS[kind]()
          : tx.execute(sql`delete from items`),
      { backoff: "1 day" },
    );

  test.each(["snooze", "retry"] as const)(
    "truncating the due value to milliseconds changes nothing during a %s",
    async (kind) => {
      const jobs = [createPostponingJob(kind)];
      await (await createSweepApp(buildEntryYaml(ITEMS, "job: work"), jobs)).run();
      await query("update items set due_at = $1", await readColumn("select due_at from items"));
      await (await createSweepApp(buildEntryYaml(ITEMS, "job: work"), jobs)).run();
      expect(idempotencyKeys).toHaveLength(1);
      await (await createSweepApp(buildEntryYaml(ITEMS, "job: work"), jobs, { clockOffset: "2 days" })).run();
      expect(idempotencyKeys).toEqual([idempotencyKeys[0], idempotencyKeys[0]]);
    },
  );

  test.each([
    ["snooze", recordJob, "", false],
    ["retry", recordJob, "", true],
    ["snooze", bulkJob as typeof recordJob, "", false],
    ["retry", recordJob, ", repeat: once, once_per: id", false],
  ] as const)("a new due value ends a %s (case %#)", async (kind, define, repeat, hasQueueDatabase) => {
    const yaml = buildEntryYaml(`${ITEMS}, until: 2 hours${repeat}`, "job: work");
    const jobs = [createPostponingJob(kind, define)];
    const options = hasQueueDatabase ? { queueDatabase: (await createDatabase()).url } : {};
    await (await createSweepApp(yaml, jobs, options)).run();
    await query(`update items set due_at = ${futureSql("3 hours")}`);
    await (await createSweepApp(yaml, jobs, { ...options, clockOffset: "4 hours" })).run();
    expect(await countRows("items")).toBe(0);
  });

  test.each(["snooze", "retry"] as const)("a new due value ends a %s of a continuous sweep", async (kind) => {
    await (
      await createSweepApp(buildEntryYaml(ITEMS, "job: work", "continuously"), [createPostponingJob(kind)])
    ).start();
    await waitUntil(async () => (await listRecordJobs())[0]?.state === "scheduled");
    await query(`update items set due_at = ${futureSql("1 second")}`);
    await expect.poll(() => countRows("items")).toBe(0);
  });
});
