import { sql } from "drizzle-orm";
import { beforeEach, expect, test } from "vitest";
import { again, bulkJob, job, recordJob, snooze } from "../../src/index.ts";
import { createLatch } from "../support/app.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { buildDueItemsSql, buildEntryYaml, futureSql, ITEMS, pastSql, useFixture } from "./fixture.ts";

const buildDeleteSql = (id: unknown) => sql`delete from items where id in ${[id].flat()}`;

describeIfAvailable("postgres", "handlers", () => {
  const fixture = useFixture();
  const { createSweepApp, query, readColumn, countRows, listIds, listRecordJobs } = fixture;
  const isLocked = async (id: unknown) =>
    (await query("select from items where id = $1 for update skip locked", [id])).length === 0;
  const runSweep = async (
    jobs: Parameters<typeof createSweepApp>[1] & object,
    sweep = ITEMS,
    extraYaml = "",
  ) => (await createSweepApp(buildEntryYaml(sweep, `job: work\n${extraYaml}`), jobs)).run();
  beforeEach(async () => void (await query(buildDueItemsSql(3))));

  test("a handler receives its locked row, the entry's args and dueAt", async () => {
    await query("delete from items where id > 1; update items set due_at = '2020-01-31 10:00Z'");
    const observedCalls: unknown[] = [];
    const work = recordJob("work", "items", async (row, { tx, db, args, dueAt, attempt }) => {
      observedCalls.push({
        row,
        args,
        dueAt,
        attempt,
        sameTransaction: db === tx,
        locked: await isLocked(row.id),
      });
      await tx.execute(buildDeleteSql(row.id));
    });
    await runSweep([work], `${ITEMS}, after: 1 month`, "args: { dry: false }");
    const row = { id: 1, due_at: new Date("2020-01-31T10:00Z"), tenant: null, touched: 0 };
    const dueAt = new Date("2020-02-29T10:00Z");
    expect(observedCalls).toEqual([
      { row, args: { dry: false }, dueAt, attempt: 1, sameTransaction: true, locked: true },
    ]);
  });

  test.each(["", "for update"])(
    "a key that a child table shares fails its record, and the duplicate row that is not due is kept (%s)",
    async (lockingClause) => {
      await query(
        `create table child_items () inherits (items); insert into child_items values (1, ${futureSql("1 day")}, null, 0)`,
      );
      const client = await fixture.database.connect();
      await client.query(`begin; select from child_items ${lockingClause}`);
      await runSweep([recordJob("work", "items", ({ id }, { tx }) => tx.execute(buildDeleteSql(id)))]);
      await client.query("rollback");
      expect(await listIds("items")).toEqual([1, 1]);
      expect(await listRecordJobs()).toMatchObject([
        { key: "1", error: expect.stringContaining("share a key") },
      ]);
    },
  );

  test("a page that snoozes is not called again before the delay ends", async () => {
    const pageSizes: number[] = [];
    await runSweep([bulkJob("work", "items", (rows) => pageSizes.push(rows.length) && snooze("1 hour"))]);
    expect(pageSizes).toEqual([3]);
    expect((await listRecordJobs()).map(({ state }) => state)).toEqual(Array(3).fill("scheduled"));
  });

  test("a trigger that suppresses a delete takes effect once, and its record shows as failed", async () => {
    await query(`
      create function suppress_delete() returns trigger language plpgsql as $$
        begin update items set touched = touched + 1 where id = old.id; return null; end $$;
      create trigger suppress_delete before delete on items for each row when (old.id = 2) execute function suppress_delete()`);
    const sweeper = await createSweepApp(buildEntryYaml(ITEMS));
    expect((await sweeper.run()).entries).toMatchObject([{ done: 2, failed: 1 }]);
    expect(await query("select id, touched from items")).toEqual([{ id: 2, touched: 1 }]);
    expect(await listRecordJobs()).toMatchObject([{ key: "2", state: "failed" }]);
    expect((await sweeper.why("tidy", "2")).history).not.toContainEqual(
      expect.objectContaining({ outcome: "handled" }),
    );
  });

  test("a record counts as handled if a trigger clears its due value instead of deleting it", async () => {
    await query(`
      create function clear_due_at() returns trigger language plpgsql as $$
        begin update items set due_at = null where id = old.id; return null; end $$;
      create trigger clear_due_at before delete on items for each row execute function clear_due_at()`);
    const sweeper = await createSweepApp(buildEntryYaml(ITEMS));
    expect((await sweeper.run()).entries).toMatchObject([{ done: 3, failed: 0 }]);
    expect((await sweeper.why("tidy", "2")).history).toMatchObject([{ outcome: "handled" }]);
  });

  test("discardOn is rejected, since the record would stay due", () => {
    expect(() => recordJob("work", "items", () => {}, { discardOn: Error })).toThrow("would stay due");
  });

  test("dueAt is a valid date for -infinity", async () => {
    await query("update items set due_at = '-infinity'");
    const times = new Set<number>();
    await runSweep([recordJob("work", "items", (_, { dueAt }) => times.add(dueAt.getTime()))]);
    expect([...times]).toEqual([-8.64e15]);
  });

  test("idempotencyKey is stable across retries and period changes, and differs by record, due value and pass", async () => {
    const keys: string[] = [];
    const work = recordJob("work", "items", (_, { idempotencyKey }) => {
      keys.push(idempotencyKey);
      throw new Error("again");
    });
    const runAndCountDistinctKeys = async (sweep: string) => {
      await runSweep([work], sweep);
      await query("truncate duesweep.live_jobs");
      return new Set(keys).size;
    };
    expect([
      await runAndCountDistinctKeys(ITEMS),
      await runAndCountDistinctKeys(`${ITEMS}, after: 1 hour`),
      keys.length,
    ]).toEqual([3, 3, 6]);
    await query(`update items set due_at = ${pastSql("2 days")} where id = 1`);
    expect(await runAndCountDistinctKeys(ITEMS)).toBe(4);
    const everyPass = `${ITEMS}, repeat: every_pass`;
    expect([await runAndCountDistinctKeys(everyPass), await runAndCountDistinctKeys(everyPass)]).toEqual([
      7, 10,
    ]);
  });

  test("a job that a handler enqueues exists only if the handler commits", async () => {
    const notifiedIds: unknown[] = [];
    const notify = job("notify", (id: unknown) => void notifiedIds.push(id));
    const work = recordJob("work", "items", async ({ id }, { tx, enqueue }) => {
      await tx.execute(buildDeleteSql(id));
      await enqueue(notify, id);
      if (id !== 2) throw new Error("no");
    });
    await runSweep([work, notify]);
    expect([notifiedIds, await listIds("items")]).toEqual([[2], [1, 3]]);
  });

  test.each([ITEMS, `${ITEMS}, repeat: once, until: forever`])(
    "a caught SQL error outside a savepoint fails the record (%s)",
    async (sweep) => {
      const work = recordJob("work", "items", async ({ id }, { tx }) => {
        await tx.execute(buildDeleteSql(id));
        const divide = sql`select 1 / 0`;
        await (id === 1 ? tx.execute(divide) : tx.transaction((inner) => inner.execute(divide))).catch(
          () => {},
        );
      });
      expect((await runSweep([work], sweep)).entries).toMatchObject([{ done: 2, failed: 1 }]);
      expect(await listIds("items")).toEqual([1]);
      expect(await listRecordJobs()).toMatchObject([
        { error: expect.stringContaining("caught the error and returned") },
      ]);
    },
  );

  test("again() commits each round", async () => {
    const committedValues: unknown[] = [];
    const work = recordJob("work", "items", async ({ id, touched }, { tx }) => {
      committedValues.push(...(await readColumn("select touched from items where id = 1")));
      if (touched === 3) return tx.execute(buildDeleteSql(id));
      await tx.execute(sql`update items set touched = touched + 1 where id = ${id}`);
      return again();
    });
    expect((await runSweep([work], `${ITEMS}, where: id = 1`)).entries).toMatchObject([
      { done: 1, failed: 0 },
    ]);
    expect([committedValues, await listIds("items")]).toEqual([
      [0, 1, 2, 3],
      [2, 3],
    ]);
  });

  test("again() checks the rule again, so a legal hold ends the rounds", async () => {
    await query("create table holds (item integer)");
    let roundCount = 0;
    const work = recordJob("work", "items", async () => {
      if (++roundCount === 2) await query("insert into holds values (1)");
      return again();
    });
    await runSweep([work], `${ITEMS}, where: id = 1 and id not in (select item from holds)`);
    expect([roundCount, await listRecordJobs()]).toEqual([2, []]);
  });

  test("a snoozed record is neither failed nor stored in sweep_memory", async () => {
    await runSweep(
      [recordJob("work", "items", () => snooze("1 hour"))],
      `${ITEMS}, repeat: once, until: forever`,
    );
    expect(await listRecordJobs()).toMatchObject(Array(3).fill({ state: "scheduled", attempts: 0 }));
    expect(await countRows("duesweep.sweep_memory")).toBe(0);
  });

  test("transaction: false releases the row lock, and its writes persist after an error", async () => {
    const lockStates: boolean[] = [];
    const handler = async (
      { id }: Record<string, unknown>,
      { db }: { db: { execute(query: never): unknown } },
    ) => {
      lockStates.push(await isLocked(id));
      await db.execute(buildDeleteSql(id) as never);
      throw new Error("too late");
    };
    await runSweep([recordJob("work", "items", handler, { transaction: false })]);
    expect([lockStates, await listIds("items")]).toEqual([[false, false, false], []]);
  });

  test("a handler that times out is rolled back, and its row is unlocked", async () => {
    const work = recordJob(
      "work",
      "items",
      async ({ id }, { tx }) => {
        await tx.execute(buildDeleteSql(id));
        await tx.execute(sql`select pg_sleep(60)`);
      },
      { timeout: "100 ms" },
    );
    expect((await runSweep([work], `${ITEMS}, where: id = 1`)).entries).toMatchObject([{ failed: 1 }]);
    await expect.poll(() => isLocked(1)).toBe(false);
    expect(await listIds("items")).toEqual([1, 2, 3]);
  });

  test("a bulk job gets a locked page of due rows, and creates no record jobs", async () => {
    await query("update items set due_at = null where id = 2");
    const pages: unknown[] = [];
    const work = bulkJob("work", "items", async (rows, { tx, args }) => {
      const page = rows.map(({ id }) => id).sort();
      pages.push({ page, args, locked: await Promise.all([1, 2, 3].map(isLocked)) });
      await tx.execute(buildDeleteSql(page));
    });
    expect((await runSweep([work], ITEMS, "args: 7")).entries).toMatchObject([{ done: 2 }]);
    expect(pages).toEqual([{ page: [1, 3], args: 7, locked: [true, false, true] }]);
    expect(await countRows("duesweep.jobs where name = 'work'")).toBe(0);
  });

  test.each(["job: work", "action: delete"])(
    "one failing row does not stop its page (%s)",
    async (workYaml) => {
      await query("create table pins (item integer references items); insert into pins values (2)");
      const work = bulkJob("work", "items", (rows, { tx }) =>
        tx.execute(buildDeleteSql(rows.map(({ id }) => id))),
      );
      const sweeper = await createSweepApp(buildEntryYaml(ITEMS, workYaml), [work]);
      expect((await sweeper.run()).entries).toMatchObject([{ done: 2, failed: 1 }]);
      expect(await listRecordJobs()).toMatchObject([
        { key: "2", error: expect.stringContaining("foreign key") },
      ]);

      await query(`insert into items values (4, ${pastSql("1 minute")})`);
      expect(await sweeper.run()).toMatchObject({ ok: true, entries: [{ done: 1 }] });
      expect(await listIds("items")).toEqual([2]);
    },
  );

  test("a bulk job can return again(), and the rows of every round count as handled", async () => {
    const pageSizes: number[] = [];
    const work = bulkJob("work", "items", async (rows, { tx }) => {
      pageSizes.push(rows.length);
      await tx.execute(buildDeleteSql(rows[0]?.id));
      return again();
    });
    const sweeper = await createSweepApp(buildEntryYaml(ITEMS, "job: work"), [work]);
    expect(await sweeper.run()).toMatchObject({ ok: true, entries: [{ done: 3, skipped: 0 }] });
    expect([pageSizes, await listIds("items")]).toEqual([[3, 2, 1], []]);
    expect((await sweeper.status()).sweeps).toMatchObject([{ handled: 3, skipped: 0 }]);
    for (const key of ["1", "2", "3"])
      expect((await sweeper.why("tidy", key)).history).toMatchObject([{ outcome: "handled" }]);
  });

  test("a record that is deleted in a round that returns again() counts as handled", async () => {
    const work = recordJob("work", "items", async ({ id }, { tx }) => {
      await tx.execute(buildDeleteSql(id));
      return again();
    });
    const sweeper = await createSweepApp(buildEntryYaml(ITEMS, "job: work"), [work]);
    expect((await sweeper.run()).entries).toMatchObject([{ done: 3, skipped: 0 }]);
    expect((await sweeper.status()).sweeps).toMatchObject([{ handled: 3, skipped: 0 }]);
  });

  test.each([
    ["snoozes", () => snooze("1 hour")],
    ["requests a round that fails", again],
  ])("rows that a page finished count as handled when it %s", async (_, next) => {
    const work = bulkJob("work", "items", async (rows, { tx }) => {
      if (rows.length < 3) throw new Error("no more");
      await tx.execute(buildDeleteSql(1));
      return next();
    });
    const sweeper = await createSweepApp(buildEntryYaml(ITEMS, "job: work"), [work]);
    expect((await sweeper.run()).entries).toMatchObject([{ done: 1, skipped: 0 }]);
    expect((await sweeper.why("tidy", "1")).history).toMatchObject([{ outcome: "handled" }]);
    expect(await listRecordJobs()).toMatchObject([{ key: "2" }, { key: "3" }]);
  });

  test.each([
    ["recordJob", recordJob],
    ["bulkJob", bulkJob],
  ])("a record whose `until` passes between the rounds of a %s is partial", async (_, define) => {
    const work = (define as typeof bulkJob)("work", "items", async (rows, { tx }) => {
      const keys = [rows].flat().map(({ id }) => id);
      await tx.execute(sql`update items set due_at = due_at - interval '2 years' where id in ${keys}`);
      return again();
    });
    expect((await runSweep([work], `${ITEMS}, until: 1 year`)).entries).toMatchObject([
      { done: 0, skipped: 0, partial: 3 },
    ]);
  });

  test.each([
    ["recordJob", recordJob],
    ["bulkJob", bulkJob],
  ])(
    "a round of a %s counts a row that it changed as handled, and a row under a legal hold as skipped",
    async (_, define) => {
      await query("delete from items where id = 3; create table holds (item integer)");
      const work = (define as typeof bulkJob)("work", "items", async (rows, { tx }) => {
        for (const { id } of [rows].flat()) {
          if (id === 1) await query("insert into holds values (1)");
          else
            await tx.transaction((inner) => inner.execute(sql`update items set due_at = null where id = 2`));
        }
        return snooze("1 hour");
      });
      const rule = `${ITEMS}, where: not exists (select from holds where item = items.id)`;
      expect((await runSweep([work], rule)).entries).toMatchObject([{ done: 1, skipped: 1 }]);
      expect([await listIds("items", "due_at is not null"), await listRecordJobs()]).toEqual([[1], []]);
    },
  );

  test("a page that snoozes still reports the records that it skipped", async () => {
    await query(`insert into items select id, ${pastSql("1 minute")} from generate_series(4, 150) id`);
    const work = bulkJob("work", "items", async (_, { tx }) => {
      await tx.execute(sql`update items set due_at = null where id = 150`);
      return snooze("1 hour");
    });
    expect((await runSweep([work])).entries).toMatchObject([{ done: 0, skipped: 1 }]);
    expect(await listRecordJobs()).toHaveLength(149);
  });

  test("a continuous sweep handles each record when it becomes due, while another record's handler is blocked", async () => {
    const latch = createLatch();
    const delaysSeconds: number[] = [];
    const work = recordJob("work", "items", async ({ id }, { tx }) => {
      if (id === 1) await latch.opened;
      const { rows } = await tx.execute(
        sql`delete from items where id = ${id} returning date_part('epoch', now() - due_at) as late`,
      );
      delaysSeconds.push(rows[0]?.late as number);
    });
    await query(`update items set due_at = ${futureSql("1 hour")} where id > 1`);
    await (await createSweepApp(buildEntryYaml(ITEMS, "job: work", "continuously"), [work])).start();
    await waitUntil(() => isLocked(1));
    await query(`insert into items select id, now() + id * interval '100 ms' from generate_series(4, 12) id`);
    await expect.poll(() => listIds("items")).toEqual([1, 2, 3]);
    latch.open();
    await expect.poll(() => listIds("items")).toEqual([2, 3]);
    expect(Math.min(...delaysSeconds)).toBeGreaterThanOrEqual(0);
  });
});
