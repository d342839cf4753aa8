import { sql } from "drizzle-orm";
import { integer, pgTable, timestamp } from "drizzle-orm/pg-core";
import { expect, test } from "vitest";
import { getDefaultParser } from "../../src/database/type-parsers.ts";
import { job, recordJob } from "../../src/index.ts";
import { createApp } from "../support/app.ts";
import { createDatabase, type TestDatabase } from "../support/database.ts";
import { createPgBouncer } from "../support/fixtures.ts";
import { queryOnce } from "../support/query.ts";
import { describeIfAvailable } from "../support/requirements.ts";

const TIMESTAMPTZ_OID = 1184;
const DUE_AT = new Date("2020-03-04T12:00:00.125Z");
const OTHER_SETTINGS = {
  TimeZone: "Asia/Kolkata",
  IntervalStyle: "sql_standard",
  bytea_output: "escape",
  standard_conforming_strings: "off",
  extra_float_digits: "-14",
};

type Scope = "database" | "role" | "url" | "pgbouncer";

/** Returns a URL whose connections have `settings`. */
async function configureSettings(database: TestDatabase, scope: Scope, settings: object): Promise<string> {
  const entries = Object.entries(settings);
  if (scope === "url") {
    const options = entries.map(([name, value]) => `-c ${name}=${value.replaceAll(" ", "")}`).join(" ");
    return `${database.url}?options=${encodeURIComponent(options)}`;
  }
  const target = `${scope === "role" ? "role" : "database"} ${database.name}`;
  await database.query(entries.map(([name, value]) => `alter ${target} set ${name} = '${value}'`).join(";"));
  return scope === "pgbouncer" ? (await createPgBouncer(database.url)).url : database.url;
}

function defineTests(scope: Scope, dateStyle: string): void {
  const settings = { DateStyle: dateStyle, ...OTHER_SETTINGS };

  test(`ticks and pages of jobs are exact under ${dateStyle} on the ${scope}`, async () => {
    const database = await createDatabase();
    const work = job("work", () => {});
    const app = await createApp({
      database: await configureSettings(database, scope, settings),
      jobs: [work],
    });
    const expectedTick = await app.schedule("yearly", "0 9 4 3 *", work.with());
    expect(expectedTick.toISOString()).toMatch(/-03-04T09:00:00.000Z$/);
    expect(await app.schedule("yearly", "0 9 4 3 *", work.with())).toEqual(expectedTick);
    expect(await database.query("select next_at from duesweep.ticks")).toEqual([{ next_at: expectedTick }]);

    await database.query(`
      insert into duesweep.finished_jobs (id, run_at, finished_at, attempts, outcome, queue, lane, name, args)
      select n, '${DUE_AT.toISOString()}', now() + n * interval '1 microsecond', 1, 'succeeded', 'default', '', 'work', '0'
      from generate_series(1, 12) n`);
    const ids: number[] = [];
    let cursor: string | undefined;
    do {
      const page = await app.jobs({ state: "finished" }, { limit: 2, cursor });
      for (const { id, runAt } of page.jobs) {
        ids.push(Number(id));
        expect(runAt).toBe(DUE_AT.toISOString());
      }
      cursor = page.next ?? undefined;
    } while (cursor && ids.length <= 12);
    expect(ids).toEqual([12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1]);
  });

  test(`rows, keys and dueAt are the same under ${dateStyle} on the ${scope}`, async () => {
    const database = await createDatabase();
    await database.query(`
      create table items (
        score float8, digest bytea, span interval, due_at timestamptz, days date[], primary key (score, digest, span));
      insert into items values (0.1::float8 + 0.2, '\\x00ff5c', '1 day 2 hours', '${DUE_AT.toISOString()}', '{2020-03-04}');
      create table notes (id integer primary key, due_at timestamptz);
      insert into notes select 1, due_at from items`);
    const notes = pgTable("notes", { id: integer(), dueAt: timestamp("due_at", { withTimezone: true }) });
    const calls: Record<string, unknown[]> = { item: [], note: [] };
    const jobs = [
      recordJob("item", "items", (row, { dueAt }) => void calls.item?.push({ ...row, dueAt })),
      recordJob(
        "note",
        notes,
        async (row, { tx }) => void calls.note?.push(row, ...(await tx.select().from(notes))),
      ),
    ];
    const yaml = ["item", "note"]
      .map(
        (name) =>
          `${name}: { schedule: every hour, job: ${name}, sweep: { table: ${name}s, due: due_at, repeat: once, until: forever } }`,
      )
      .join("\n");
    const defaultUrl = `${database.url}?options=${encodeURIComponent("-c DateStyle=ISO -c IntervalStyle=postgres -c bytea_output=hex -c extra_float_digits=1")}`;
    const url = await configureSettings(database, scope, settings);
    expect(await (await createApp({ database: url, yaml, jobs })).run()).toMatchObject({ ok: true });
    // A key that was printed differently would count as another record here.
    await (await createApp({ database: defaultUrl, yaml, jobs })).run();

    expect(calls.item).toMatchObject([
      {
        score: 0.1 + 0.2,
        digest: Buffer.from([0, 255, 92]),
        span: { days: 1, hours: 2 },
        due_at: DUE_AT,
        days: [new Date("2020-03-04")],
        dueAt: DUE_AT,
      },
    ]);
    expect(calls.note).toEqual(Array(2).fill({ id: 1, dueAt: DUE_AT }));
    const [session] = await queryOnce(url, "select current_setting('extra_float_digits') as digits");
    expect(session).toEqual({ digits: "-14" });
  });
}

describeIfAvailable("postgres", "server settings that change how values are printed", () => {
  defineTests("database", "SQL, DMY");
  defineTests("role", "German");
  defineTests("url", "Postgres, DMY");
  describeIfAvailable("pgbouncer", "behind PgBouncer", () => defineTests("pgbouncer", "SQL, DMY"));

  describeIfAvailable("pgbouncer", "after a handler", () => {
    test("are overridden for the closing statements, and never on the pooler's server connections", async () => {
      const database = await createDatabase();
      await database.query(`
        create schema tenant;
        create table tenant.items (score float8 primary key, due_at timestamptz);
        insert into tenant.items values (0.1::float8 + 0.2, '2020-01-01')`);
      const url = await configureSettings(database, "pgbouncer", { extra_float_digits: "0" });
      const jobs = [recordJob("leaveDue", "items", () => {})];
      const yaml = "item: { schedule: every hour, job: leaveDue, sweep: { table: items, due: due_at } }";
      await (await createApp({ database: `${url}?schema=tenant`, yaml, jobs })).run();
      expect(await database.query("select key from duesweep.sweep_memory")).toEqual([
        { key: "0.30000000000000004" },
      ]);

      // Open transactions each hold another of the pooler's 20 server connections.
      const pool = database.createPool({ connectionString: url, max: 20 });
      const clients = await Promise.all(Array.from({ length: 20 }, () => pool.connect()));
      const sessions: unknown[] = [];
      for (const client of clients) {
        await client.query("begin");
        sessions.push(
          ...(await client.query("select current_schema(), current_setting('extra_float_digits')")).rows,
        );
      }
      for (const client of clients) client.release(true);
      expect(sessions).toEqual(Array(20).fill({ current_schema: "public", current_setting: "0" }));
    });
  });

  test("do not change the field order of the application's date literals", async () => {
    const database = await createDatabase();
    await database.query(`
      create table items (id integer primary key, day date);
      insert into items values (1, '2020-03-04'), (2, '2020-04-03')`);
    const yaml = `purge: { schedule: every hour, action: delete, sweep: { table: items, due: day, where: "day = '04/03/2020'" } }`;
    const url = await configureSettings(database, "database", { DateStyle: "SQL, DMY" });
    await (await createApp({ database: url, yaml })).run();
    expect(await database.query("select id from items")).toEqual([{ id: 2 }]);
  });

  test("are overridden when a connect listener sets them", async () => {
    const database = await createDatabase();
    await database.query(
      "create table items as select 1 as id, timestamptz '2020-03-04 12:00:00.125Z' as due_at",
    );
    await database.query(
      "alter table items add primary key (id); insert into items select 2, due_at from items",
    );
    const pool = database
      .createPool()
      .on("connect", (client) => void client.query("set datestyle = 'German'"));
    const dueValues: unknown[] = [];
    const item = recordJob("item", "items", async (row, { tx }) => {
      dueValues.push(row.due_at);
      await tx.execute(sql`delete from items where id = ${row.id}`);
    });
    const yaml = "item: { schedule: every hour, job: item, sweep: { table: items, due: due_at } }";
    await (await createApp({ database: pool, yaml, jobs: [item] })).run([], { concurrency: 1 });
    expect(dueValues).toEqual([DUE_AT, DUE_AT]);
  });
});

test.each([
  ["2020-03-04 17:30:00.125999+05:30", "2020-03-04T12:00:00.125Z"],
  ["2020-03-04 12:00:00.5+00", "2020-03-04T12:00:00.500Z"],
  ["1800-01-01 07:03:58-04:56:02", "1800-01-01T12:00:00.000Z"],
  ["0001-02-03 00:00:00+00", "0001-02-03T00:00:00.000Z"],
  ["0001-02-03 00:00:00+00 BC", "0000-02-03T00:00:00.000Z"],
  ["-infinity", null],
])("the timestamptz %s is read as %s", (text, expected) => {
  expect((getDefaultParser(TIMESTAMPTZ_OID)(text) as Date).toJSON()).toBe(expected);
});
