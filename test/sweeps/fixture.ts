import { afterAll, beforeAll, beforeEach } from "vitest";
import { CLOCK_OFFSET_SETTING } from "../../src/database/now-sql.ts";
import type { DuesweepOptions } from "../../src/index.ts";
import { createApp, type TestApp } from "../support/app.ts";
import { createSharedServerDatabase, type TestDatabase } from "../support/database.ts";
import { waitUntil } from "../support/wait-until.ts";

export interface AppOptions extends Partial<DuesweepOptions> {
  /** The offset of the app's clock from the server's, as a duration. */
  clockOffset?: string;
}

export interface SweepFixture {
  readonly database: TestDatabase;
  query: TestDatabase["query"];
  /** The first column of each row. */
  readColumn(text: string): Promise<unknown[]>;
  listIds(table: string, where?: string): Promise<unknown[]>;
  countRows(from: string): Promise<number>;
  /** Waits until the role's other backends have left pg_stat_activity, and so have flushed their statistics. */
  waitForStatisticsFlush(): Promise<void>;
  /** The jobs of records that are waiting, running or failed. */
  listRecordJobs(): ReturnType<TestDatabase["query"]>;
  createSweepApp(yaml: string, jobs?: DuesweepOptions["jobs"], options?: AppOptions): Promise<TestApp>;
}

/** One database for the whole suite, with its schemas dropped before each test. */
export function useFixture(): SweepFixture {
  let database: TestDatabase;
  beforeAll(async () => {
    database = await createSharedServerDatabase();
  });
  afterAll(() => database.drop());
  beforeEach(async () => {
    await database.query("drop schema if exists public, duesweep, other cascade; create schema public");
  });

  const query: TestDatabase["query"] = (text, values) => database.query(text, values);
  const readColumn = async (text: string) => (await query(text)).map((row) => Object.values(row)[0]);
  const countRows = async (from: string) =>
    (await readColumn(`select count(*)::integer from ${from}`))[0] as number;
  return {
    get database() {
      return database;
    },
    query,
    readColumn,
    listIds: (table: string, where = "true") =>
      readColumn(`select id from ${table} where ${where} order by id`),
    countRows,
    async waitForStatisticsFlush() {
      await waitUntil(async () => (await countRows("pg_stat_activity where usename = current_user")) === 1);
    },
    listRecordJobs: () =>
      query(`select args ->> 'key' as key, state, attempts, error from duesweep.jobs
             where lane like 'record:%' and finished_at is null order by 1`),
    createSweepApp(
      yaml: string,
      jobs: DuesweepOptions["jobs"] = [],
      { clockOffset, ...options }: AppOptions = {},
    ): Promise<TestApp> {
      const connectionOptions = encodeURIComponent(
        `-c ${CLOCK_OFFSET_SETTING}=${clockOffset?.replaceAll(" ", "")}`,
      );
      return createApp({
        database: clockOffset ? `${database.url}?options=${connectionOptions}` : database.url,
        yaml,
        jobs,
        ...options,
      });
    },
  };
}

/** The YAML of an entry named `tidy`. `sweepKeys` is the content of the `sweep` flow mapping. */
export function buildEntryYaml(
  sweepKeys: string,
  otherLines = "action: delete",
  schedule = "every hour",
): string {
  return `tidy:\n  schedule: ${schedule}\n  sweep: { ${sweepKeys} }\n  ${otherLines.replaceAll("\n", "\n  ")}\n`;
}

/** SQL for a time in the past. */
export const pastSql = (duration: string): string => `now() - interval '${duration}'`;
export const futureSql = (duration: string): string => `now() + interval '${duration}'`;

/** SQL for a table `items` whose rows 1 to `rowCount` are all due, the oldest first. */
export function buildDueItemsSql(rowCount: number): string {
  return `
    create table items (id integer primary key, due_at timestamptz, tenant integer, touched integer not null default 0);
    insert into items (id, due_at)
    select id, ${pastSql("1 day")} + id * interval '1 second' from generate_series(1, ${rowCount}) id;`;
}

export const ITEMS = "table: items, due: due_at";

export function range(first: number, last: number): number[] {
  return Array.from({ length: last - first + 1 }, (_, index) => first + index);
}
