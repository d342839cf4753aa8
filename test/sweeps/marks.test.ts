import { createHash } from "node:crypto";
import { sql } from "drizzle-orm";
import { beforeEach, expect, test } from "vitest";
import { bulkJob, recordJob } from "../../src/index.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { buildEntryYaml, ITEMS, useFixture } from "./fixture.ts";

const ONCE = `${ITEMS}, repeat: once, until: forever`;

describeIfAvailable("postgres", "marks", () => {
  const fixture = useFixture();
  const { createSweepApp, query, readColumn, listRecordJobs } = fixture;
  let idempotencyKeys: string[];
  const jobs = [
    recordJob("send", "items", (_, { idempotencyKey }) => void idempotencyKeys.push(idempotencyKey)),
    recordJob("fail", "items", () => Promise.reject(new Error("unavailable")), { attempts: 1 }),
    bulkJob("sendAll", "items", () => void idempotencyKeys.push("page")),
    recordJob("save", "items", (row, { tx }) => tx.execute(sql`update items set due_at = ${row.due_at}`)),
  ];
  const truncateDueValueViaDate = async (): Promise<void> => {
    await query("update items set due_at = $1", await readColumn("select due_at from items"));
  };
  beforeEach(async () => {
    idempotencyKeys = [];
    await query(`create table items (id integer primary key, due_at timestamptz);
      insert into items values (1, '2020-01-01 00:00:00.123999Z')`);
  });

  test.each([
    ["date", "'2020-03-04'", "'2020-04-03'"],
    ["timestamptz", "'2020-03-04 10:00Z'", "'2020-03-04 11:00Z'"],
    ["text", "''", "'b'"],
    ["numeric", "1.5", "2"],
    ["float8", "0.1::float8 + 0.2", "0.3"],
    ["interval", "'1 day 2 hours'", "'2 days'"],
    ["json", `'{"a":1}'`, `'{"a":2}'`],
    ["tstzrange", "'[2020-03-04Z,2020-03-05Z)'", "'[2020-03-04Z,)'"],
    ["timestamptz[]", "'{2020-03-04Z}'", "'{}'"],
  ])(
    "once_per runs the handler once for each %s value and for null, under any settings",
    async (type, first, second) => {
      await query(`alter table items add occurrence ${type}`);
      const settings =
        "-ctimezone=Asia/Tokyo -cdatestyle=SQL,DMY -cintervalstyle=iso_8601 -cextra_float_digits=0";
      const yaml = buildEntryYaml(`${ONCE}, once_per: occurrence`, "job: send");
      const database = `${fixture.database.url}?options=${encodeURIComponent(settings)}`;
      const apps = [await createSweepApp(yaml, jobs), await createSweepApp(yaml, jobs, { database })];
      const callCounts: number[] = [];
      for (const value of ["null", first, second]) {
        await query(`update items set occurrence = ${value}`);
        for (const sweeper of apps) {
          await query("update items set due_at = due_at + interval '1 hour'");
          await sweeper.run();
          callCounts.push(new Set(idempotencyKeys).size, idempotencyKeys.length);
        }
      }
      expect(callCounts).toEqual([1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3]);
    },
  );

  test.each(["job: send", "job: sendAll"])(
    "truncating the due value to milliseconds does not run the handler again (%s)",
    async (work) => {
      const sweeper = await createSweepApp(buildEntryYaml(ONCE, work), jobs);
      await sweeper.run();
      await truncateDueValueViaDate();
      await sweeper.run();
      await sweeper.run();
      expect(idempotencyKeys).toHaveLength(1);
      await query("update items set due_at = '2020-01-01 00:00:00.124Z'");
      await sweeper.run();
      expect(idempotencyKeys).toHaveLength(2);
    },
  );

  test.each(["job: send", "job: fail"])(
    "truncating the due value to milliseconds keeps a failure (%s)",
    async (work) => {
      const sweeper = await createSweepApp(buildEntryYaml(ITEMS, work), jobs);
      await sweeper.run();
      await truncateDueValueViaDate();
      expect((await sweeper.run()).entries).toMatchObject([{ failed: 0 }]);
      expect(await listRecordJobs()).toMatchObject([{ state: "failed" }]);
    },
  );

  test("a handler that only truncates its due value to milliseconds has left it due", async () => {
    await (await createSweepApp(buildEntryYaml(ITEMS, "job: save"), jobs)).run();
    expect(await listRecordJobs()).toMatchObject([{ error: expect.stringContaining("left the record due") }]);
  });

  test("marks and idempotency keys have microsecond precision", async () => {
    await (await createSweepApp(buildEntryYaml(ONCE, "job: send"), jobs)).run();
    const identity = JSON.stringify(["tidy", "1", "1577836800.123999"]);
    expect(idempotencyKeys).toEqual([createHash("sha256").update(identity).digest("hex").slice(0, 32)]);
    expect(await readColumn("select mark from duesweep.sweep_memory")).toEqual(["1577836800.123999"]);
  });
});
