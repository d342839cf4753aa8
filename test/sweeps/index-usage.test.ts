import { expect, test } from "vitest";
import { recordJob } from "../../src/index.ts";
import { distributeSweptTables } from "../support/citus-database.ts";
import { listWorkerNodeUrls } from "../support/database.ts";
import { queryOnce } from "../support/query.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { buildEntryYaml, futureSql, ITEMS, pastSql, useFixture } from "./fixture.ts";

const ROW_COUNT = 20_000;
const DUE_COUNT = 20;
const FEW_DUE_SQL = `case when n <= ${DUE_COUNT} then ${pastSql("1 year")} else ${futureSql("1 day")} end`;
const BY_TENANT = `${ITEMS}, after: { from: tenants, via: tenant, period: keep }`;

const SHOW_SHARDS = "set citus.override_table_visibility = off";
/** Citus appends a shard's ID to the table's name. */
const SELECT_READ_COUNT = `
  select (select sum(seq_tup_read) from pg_stat_user_tables where relname ~ '^items(_\\d+)?$')
    + (select sum(idx_tup_read) from pg_stat_user_indexes where relname ~ '^items(_\\d+)?$') as count`;

const CASES = [
  { name: "a period in months", sweep: `${ITEMS}, after: 1 month` },
  { name: "a period from a subquery", sweep: `${ITEMS}, after: { sql: (select max(keep) from tenants) }` },
  { name: "a period for each tenant", sweep: BY_TENANT, index: "tenant, due_at" },
  {
    name: "a timestamp column without time zone",
    sweep: `${ITEMS}, column_zone: Asia/Tokyo`,
    type: "timestamp",
  },
  { name: "a composite key", sweep: ITEMS, key: "tenant, id" },
  { name: "memory of a collated key", sweep: `${ITEMS}, repeat: once, until: forever`, work: "job: noop" },
  {
    name: "many rows past until",
    sweep: `${ITEMS}, until: 2 years`,
    due: `case when n <= ${DUE_COUNT} then ${pastSql("1 year")} else ${pastSql("3 years")} end`,
  },
  {
    name: "per, when one tenant has all rows",
    sweep: `${BY_TENANT}, per: { key: tenant, limit: ${DUE_COUNT} }`,
    index: "tenant, due_at, id",
    due: pastSql("1 year"),
    tenant: "1",
  },
];

describeIfAvailable("postgres", "a pass reads few rows of an indexed table", () => {
  const fixture = useFixture();
  const { createSweepApp, query, readColumn } = fixture;

  async function countRowsRead() {
    await fixture.waitForStatisticsFlush();
    const queryReadCount = async (url: string) =>
      (await queryOnce(url, SHOW_SHARDS, SELECT_READ_COUNT))[0]?.count;
    let shardReadCount: number | undefined;
    for (const url of listWorkerNodeUrls(fixture.database)) {
      await waitForWorkerBackends(url);
      const nodeReadCount = await queryReadCount(url);
      if (nodeReadCount !== null) shardReadCount = (shardReadCount ?? 0) + Number(nodeReadCount);
    }
    // If the table has shards, the coordinator's own table is empty, and its statistics count the copy to them.
    return shardReadCount ?? Number(await queryReadCount(fixture.database.url));
  }

  /** Waits until a Citus worker node serves only the fixture's own connection to the coordinator. */
  async function waitForWorkerBackends(url: string) {
    const [globalPid] = await readColumn("select citus_backend_gpid()");
    const selectBackends = `
      select from pg_stat_activity where usename = '${fixture.database.name}'
        and application_name <> 'citus_internal gpid=${globalPid}'`;
    await waitUntil(async () => (await queryOnce(url, selectBackends)).length === 0);
  }

  test.each(CASES)("with $name", async (testCase) => {
    const {
      sweep,
      work,
      type = "timestamptz",
      key = "id",
      index = "due_at",
      due = FEW_DUE_SQL,
      tenant = "n % 10",
    } = testCase;
    await query("create table tenants as select generate_series(0, 9) as id, interval '1 day' as keep");
    await queryOnce(
      fixture.database.url,
      `create table items (id text collate "POSIX", due_at ${type}, tenant integer) with (autovacuum_enabled = off);
       insert into items select n, ${due}, ${tenant} from generate_series(1, ${ROW_COUNT}) n;
       alter table tenants add primary key (id); alter table items add primary key (${key});
       create index on items (${index})`,
    );
    const yaml = buildEntryYaml(sweep, work);
    await distributeSweptTables(fixture.database.url, yaml);
    await queryOnce(fixture.database.url, "analyze items, tenants");
    const initialReadCount = await countRowsRead();
    const sweepApp = await createSweepApp(yaml, [recordJob("noop", "items", () => {})]);
    expect((await sweepApp.run()).entries).toMatchObject([{ done: DUE_COUNT }]);
    if (work) await sweepApp.run();
    await sweepApp.stop();
    const readCount = (await countRowsRead()) - initialReadCount;
    expect(readCount).toBeGreaterThanOrEqual(DUE_COUNT);
    expect(readCount).toBeLessThan(ROW_COUNT / 4);
  });
});
