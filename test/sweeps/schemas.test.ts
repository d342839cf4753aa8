import { eq, sql } from "drizzle-orm";
import { drizzle } from "drizzle-orm/node-postgres";
import {
  bigint,
  getTableConfig,
  integer,
  jsonb,
  pgSchema,
  pgTable,
  primaryKey,
  text,
} from "drizzle-orm/pg-core";
import { expect, onTestFinished, test } from "vitest";
import { dueAt, dueIndex, fromNow, recordJob } from "../../src/index.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { buildDueItemsSql, buildEntryYaml, futureSql, ITEMS, pastSql, useFixture } from "./fixture.ts";

const KEY_CASES: Record<string, [columns: string, values: string[]]> = {
  uuid: ["a uuid", ["gen_random_uuid()", "gen_random_uuid()", "gen_random_uuid()"]],
  text: ["a text", ["'x '", "'x'", "''", "'NULL'", "'__proto__'", `'"\\,{é😀}'''`, "E'\\n'"]],
  bigint: ["a bigint", ["9007199254740992", "9007199254740993", "-9223372036854775808"]],
  char: ["a char(4)", ["'a'", "'ab'", "'abcd'"]],
  numeric: ["a numeric", ["1.1", "1.100000000000000000010", "'NaN'"]],
  bytea: ["a bytea", ["'\\x00'", "'\\x0000'", "'\\xff'"]],
  composite: [
    `a text collate "POSIX", b timestamptz, c date`,
    [
      "'a,b', '2020-01-01', '2020-01-01'",
      "'a,b', '2020-01-01 00:00:00.000001', '2020-01-01'",
      `'"', 'infinity', 'infinity'`,
    ],
  ],
};

describeIfAvailable("postgres", "common table schemas", () => {
  const fixture = useFixture();
  const { createSweepApp, query, readColumn, countRows, listIds } = fixture;
  const INCREMENT_ACTION = "action: { set: { touched: { sql: touched + 1 } } }";
  const ONCE = "repeat: once, until: forever";

  test.each(Object.entries(KEY_CASES))(
    "a %s key identifies its row in a record job, in a page and in sweep_memory",
    async (_, [columns, values]) => {
      const key = columns.split(", ").map((definition) => definition[0]);
      await query(`
      create table items (${columns}, id serial, due_at timestamptz default ${pastSql("1 day")}, primary key (${key}));
      insert into items (${key}) values ${values.map((value) => `(${value})`)};
      update items set due_at = null where id = 1`);
      const handledValues: unknown[] = [];
      const sweeper = await createSweepApp(buildEntryYaml(`${ITEMS}, ${ONCE}`, "job: collect"), [
        recordJob("collect", "items", ({ id }) => handledValues.push(id)),
      ]);
      await sweeper.run();
      await sweeper.run();
      expect(handledValues.sort()).toEqual(await listIds("items", "id > 1"));
      await sweeper.writeRecurringFile(buildEntryYaml(ITEMS));
      expect((await sweeper.run()).ok).toBe(true);
      expect([await listIds("items"), await countRows("duesweep.sweep_memory")]).toEqual([[1], 0]);
      expect(sweeper.logs.filter(({ level }) => level === "error" || level === "warn")).toEqual([]);
    },
  );

  test("key names other unique columns", async () => {
    await query(`${buildDueItemsSql(2)} alter table items drop constraint items_pkey, add unique (touched, id);
      update items set due_at = null where id = 2`);
    await (await createSweepApp(buildEntryYaml(`${ITEMS}, key: [id, touched]`))).run();
    expect(await listIds("items")).toEqual([2]);
  });

  test.each([
    ["other.order", "other.order", "end", '"end"'],
    ["Booking", '"Booking"', "startTime", '"startTime"'],
    [`'other."a.b c"'`, 'other."a.b c"', "due at", '"due at"'],
    ["user", '"user"', `'"key"'`, "key"],
  ])("the table %s is resolved by its exact name", async (table, quotedTable, due, quotedDue) => {
    await query(`create schema other;
      create table ${quotedTable} (id integer primary key, ${quotedDue} timestamptz, mark text, name text);
      insert into ${quotedTable} values (1, ${pastSql("1 day")}), (2, ${futureSql("1 day")})`);
    const set = "action: { set: { mark: taken } }";
    await (
      await createSweepApp(buildEntryYaml(`table: ${table}, due: ${due}, where: name is null, ${ONCE}`, set))
    ).run();
    expect(await listIds(quotedTable, "mark = 'taken'")).toEqual([1]);
  });

  test("a Prisma-style table, with an enum and a timestamp(3) without time zone", async () => {
    await query(`
      create type "Status" as enum ('OPEN', 'CLOSED');
      create table "Ticket" (id text primary key, status "Status" not null, "updatedAt" timestamp(3) not null);
      insert into "Ticket" values ('a', 'OPEN', ${pastSql("61 min")} ), ('b', 'OPEN', ${pastSql("59 min")})`);
    const rule = "table: Ticket, due: updatedAt, after: 1 hour, where: status = 'OPEN', column_zone: UTC";
    await (await createSweepApp(buildEntryYaml(rule, "action: { set: { status: CLOSED } }"))).run();
    expect(await listIds('"Ticket"', "status = 'CLOSED'")).toEqual(["a"]);
  });

  test("a Drizzle table with casing gives typed rows, and fromNow uses the database's clock", async () => {
    const notes = pgSchema("other").table("notes", {
      noteId: bigint({ mode: "bigint" }).primaryKey(),
      purgeAt: dueAt("purge_at"),
      tagList: text().array(),
      extraData: jsonb(),
    });
    await query(`create schema other;
      create table other.notes (note_id bigint primary key, purge_at timestamptz, tag_list text[], extra_data jsonb)`);
    const db = drizzle(fixture.database.createPool(), { casing: "snake_case" });
    await db.insert(notes).values([
      { noteId: 2n ** 60n + 1n, purgeAt: new Date(5), tagList: ["a"], extraData: { b: 1 } },
      { noteId: 2n, purgeAt: fromNow("30 days") },
    ]);
    const [due] = await db.select().from(notes).orderBy(notes.purgeAt);
    const handledValues: unknown[] = [];
    const purge = recordJob("purge", notes, async (note, { tx }) => {
      handledValues.push(note);
      await tx.delete(notes).where(eq(notes.noteId, note.noteId));
    });
    const yaml = buildEntryYaml("table: other.notes, due: purge_at", "job: purge");
    await expect((await createSweepApp(yaml, [purge])).run()).rejects.toThrow('"casing"');
    await (await createSweepApp(yaml, [purge], { database: db })).run();
    expect(handledValues).toEqual([due]);
    expect(
      await readColumn("select round(date_part('epoch', purge_at - now()) / 3600) from other.notes"),
    ).toEqual([720]);
    expect(() => fromNow("30")).toThrow("has no unit");
  });

  test("dueIndex orders by date, then by key", () => {
    const single = pgTable("single", { id: integer().primaryKey(), at: dueAt("at") }, (t) => [
      dueIndex(t.at),
    ]);
    const double = pgTable("double", { a: integer(), b: integer(), at: dueAt("at") }, (t) => [
      primaryKey({ columns: [t.a, t.b] }),
      dueIndex(t.at, t.a, t.b),
    ]);
    const indexes = [single, double].map((table) => getTableConfig(table).indexes[0]?.config);
    expect(indexes).toMatchObject([
      { name: "single_at_due", columns: [{ name: "at" }, { name: "id" }] },
      { name: "double_at_due", columns: [{ name: "at" }, { name: "a" }, { name: "b" }] },
    ]);
    expect(single.at.getSQLType()).toBe("timestamp with time zone");
  });

  test.each(["action: delete", "job: remove"])("a partitioned table (%s)", async (work) => {
    await query(`
      create table items (id integer, due_at timestamptz, primary key (id, due_at)) partition by range (due_at);
      create table old_items partition of items for values from (minvalue) to ('2021-01-01');
      create table new_items partition of items default;
      insert into items values (1, '2020-01-01'), (2, ${pastSql("1 day")}), (3, ${futureSql("1 day")})`);
    const remove = recordJob("remove", "items", ({ id }, { tx }) =>
      tx.execute(sql`delete from items where id = ${id}`),
    );
    await (await createSweepApp(buildEntryYaml(ITEMS, work), [remove])).run();
    expect(await listIds("items")).toEqual([3]);
  });

  test.each([
    ["date", "", "time_zone: Pacific/Kiritimati", "Pacific/Kiritimati", "1 day"],
    ["date", "", "time_zone: Pacific/Pago_Pago", "Pacific/Pago_Pago", "1 day"],
    ["timestamp", "column_zone: Asia/Tokyo", "", "Asia/Tokyo", "1 minute"],
    ["timestamp", "column_zone: Pacific/Honolulu", "time_zone: Asia/Tokyo", "Pacific/Honolulu", "1 minute"],
  ])("a %s column { %s } %s", async (type, keys, extraYaml, zone, step) => {
    await query(`
      create domain moment as ${type}; create table items (id integer primary key, due_at moment);
      insert into items values (1, now() at time zone '${zone}'), (2, now() at time zone '${zone}' + '${step}'),
        (3, 'infinity'), (4, '-infinity')`);
    await (await createSweepApp(buildEntryYaml(`${ITEMS}, ${keys}`, `action: delete\n${extraYaml}`))).run();
    expect(await listIds("items")).toEqual([2, 3]);
  });

  test.each(["every hour", "continuously"])(
    "no row with a timestamp column is deleted early when the server's time zone changes (%s)",
    async (schedule) => {
      const { name } = fixture.database;
      await query(
        `alter role ${name} set timezone = 'UTC'; create table items (id integer primary key, due_at timestamp)`,
      );
      onTestFinished(async () => void (await query(`alter role ${name} reset timezone`)));
      const sweeper = await createSweepApp(buildEntryYaml(`${ITEMS}, after: 1 hour`, undefined, schedule));
      await sweeper.start();
      await expect.poll(() => countRows("duesweep.passes")).toBeGreaterThan(0);
      await query(`alter role ${name} set timezone = 'America/Denver';
      insert into items values (1, now() at time zone 'America/Denver')`);
      await expect(sweeper.run()).resolves.toMatchObject({ ok: false });
      expect(await readColumn("select error from duesweep.jobs")).toContainEqual(
        expect.stringContaining("column_zone: America/Denver"),
      );
      expect(await listIds("items")).toEqual([1]);
    },
  );

  test.each([
    ["one due value", "id integer", "n", "timestamptz", "'2020-01-01'", ""],
    ["-infinity", "id integer", "n", "timestamptz", "'-infinity'", ""],
    [
      "a collated key",
      'id text collate "en-x-icu"',
      "(array['a', 'B', '_', 'é'])[n % 4 + 1] || n",
      "date",
      "'2020-01-01'",
      "",
    ],
    [
      "the repeated hour",
      "id integer",
      "n",
      "timestamptz",
      "timestamptz '2020-11-01 05:00Z' + n * interval '2.000001 s'",
      "",
    ],
    [
      "the repeated hour, without time zone",
      "id integer",
      "n",
      "timestamp",
      "timestamp '2020-11-01 00:30' + n * interval '2 s'",
      "column_zone: America/New_York",
    ],
  ])("paging over %s processes each row once", async (_, key, id, type, due, keys) => {
    await query(`
      create table items (${key} primary key, due_at ${type}, touched integer default 0);
      create index on items (due_at);
      insert into items select ${id}, ${due} from generate_series(1, 2500) n`);
    const database = `${fixture.database.url}?options=-ctimezone%3DAmerica/New_York`;
    const sweeper = await createSweepApp(
      buildEntryYaml(`${ITEMS}, repeat: every_pass, ${keys}`, INCREMENT_ACTION),
      [],
      {
        database,
      },
    );
    expect((await sweeper.run()).entries).toMatchObject([{ done: 2500 }]);
    expect(await countRows("items where touched = 1")).toBe(2500);
  });
});
