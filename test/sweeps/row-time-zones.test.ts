import { sql } from "drizzle-orm";
import pg from "pg";
import { expect, onTestFinished, test, vi } from "vitest";
import { recordJob } from "../../src/index.ts";
import { createApp } from "../support/app.ts";
import { createDatabase } from "../support/database.ts";
import { describeIfAvailable } from "../support/requirements.ts";

/** Sweeps one row of `columns` in a process whose zone is New York, and returns it with its `dueAt`. */
async function readRow(columns: string, sweepKeys = "", timeZone = "UTC"): Promise<Record<string, unknown>> {
  vi.stubEnv("TZ", "America/New_York");
  onTestFinished(() => void vi.unstubAllEnvs());
  expect(new Date("2020-01-15T12:00Z").getHours()).toBe(7);
  const database = await createDatabase();
  await database.query(
    `create table items as select 1 as id, ${columns}; alter table items add primary key (id)`,
  );
  let result = {};
  const read = recordJob("read", "items", (row, { dueAt }) => {
    result = { ...row, dueAt };
  });
  const yaml = `read: { schedule: every hour, job: read, time_zone: ${timeZone},
    sweep: { table: items, due: due, repeat: once, until: forever, ${sweepKeys} } }`;
  await (await createApp({ database: database.url, yaml, jobs: [read] })).run();
  return result;
}

describeIfAvailable("postgres", "timestamp and date columns of a table specified by name", () => {
  test.each(["UTC", "Asia/Kolkata"])("round-trip as query parameters, in the time zone %s", async (zone) => {
    vi.stubEnv("TZ", "America/New_York");
    onTestFinished(() => void vi.unstubAllEnvs());
    const database = await createDatabase();
    await database.query(`
      create table days (day date primary key, at timestamp, keep boolean);
      insert into days values ('2020-03-09', '2020-03-09 12:00', true), ('2020-03-10', '2020-03-10 12:00', false);
      create table archive (day date, at timestamp, instant timestamptz)`);
    const archive = recordJob("archive", "days", async ({ day, at }, { tx }) => {
      await database.query("insert into archive values ($1, $2, $3)", [day, at, at]);
      await tx.execute(sql`delete from days where day = ${day}`);
    });
    const yaml = `archive: { schedule: every hour, job: archive, time_zone: ${zone},
      sweep: { table: days, due: at, column_zone: ${zone}, where: not keep } }`;
    await (await createApp({ database: database.url, yaml, jobs: [archive] })).run();
    expect(await database.query("select day::text from days")).toEqual([{ day: "2020-03-09" }]);
    expect(
      await database.query("select day::text, at::text, instant = at at time zone $1 as same from archive", [
        zone,
      ]),
    ).toEqual([{ day: "2020-03-10", at: "2020-03-10 12:00:00", same: true }]);
  });

  test.each([
    ["2020-01-15 12:00", "column_zone: UTC", "2020-01-15T12:00Z"],
    ["2020-01-15 12:00", "", "2020-01-15T12:00Z"],
    ["2020-01-15 12:00", "column_zone: Asia/Tokyo", "2020-01-15T03:00Z"],
    // Skipped in the process's zone.
    ["2020-03-08 02:30", "column_zone: UTC", "2020-03-08T02:30Z"],
    // Skipped, then repeated, in the column's zone.
    ["2020-03-29 02:30", "column_zone: Europe/Berlin", "2020-03-29T01:30Z"],
    ["2020-10-25 02:30", "column_zone: Europe/Berlin", "2020-10-25T01:30Z"],
  ])("map the timestamp %s under %j to %s, like dueAt", async (value, sweepKeys, instant) => {
    const expected = new Date(instant);
    expect(await readRow(`timestamp '${value}' as due`, sweepKeys)).toEqual({
      id: 1,
      due: expected,
      dueAt: expected,
    });
  });

  test("map a date to the start of that day in the entry's time zone", async () => {
    const expected = new Date("2020-01-14T15:00Z");
    expect(await readRow("date '2020-01-15' as due", "", "Asia/Tokyo")).toEqual({
      id: 1,
      due: expected,
      dueAt: expected,
    });
  });

  test("use the same time zones in other columns and in arrays", async () => {
    const columns = `timestamptz '2020-01-15 12:00Z' as due, timestamp '2020-01-15 12:00:00.123999' as created,
      null::timestamp as missing, 'infinity'::timestamp as never, date '300000-01-01' as distant,
      '{{2020-01-15 12:00, NULL}, {-infinity, 2020-07-15 12:00}}'::timestamp[] as grid,
      '{2020-01-15}'::date[] as days, '{}'::date[] as empty, null::date[] as unset`;
    expect(await readRow(columns, "column_zone: Europe/Berlin", "Asia/Tokyo")).toMatchObject({
      due: new Date("2020-01-15T12:00Z"),
      created: new Date("2020-01-15T11:00:00.123Z"),
      missing: null,
      never: Number.POSITIVE_INFINITY,
      grid: [
        [new Date("2020-01-15T11:00Z"), null],
        [Number.NEGATIVE_INFINITY, new Date("2020-07-15T10:00Z")],
      ],
      days: [new Date("2020-01-14T15:00Z")],
      empty: [],
      unset: null,
    });
  });

  test("keep the text that the application's own type parser returns", async () => {
    const { DATE } = pg.types.builtins;
    const defaultParser = pg.types.getTypeParser(DATE);
    pg.types.setTypeParser(DATE, (text) => text);
    onTestFinished(() => pg.types.setTypeParser(DATE, defaultParser));
    expect(await readRow("date '2020-01-15' as due")).toMatchObject({ due: "2020-01-15" });
  });
});
