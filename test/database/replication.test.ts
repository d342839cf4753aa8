import { expect, test } from "vitest";
import { MIGRATION_FILES } from "../../src/database/migration-files.generated.ts";
import { buildMigrationSql } from "../../src/database/migrator.ts";
import { job } from "../../src/index.ts";
import { createApp } from "../support/app.ts";
import { createDatabase, type TestDatabase } from "../support/database.ts";
import { createCluster } from "../support/fixtures.ts";
import { collectEvents } from "../support/observe.ts";
import { queryOnce } from "../support/query.ts";
import { describeIfAvailable } from "../support/requirements.ts";

const CREATE_PUBLICATION = "create publication everything for all tables";
const CREATE_ITEMS = "create table items (id integer primary key, due_at timestamptz)";

/** Tables whose deletes a publisher would refuse, or a subscriber could not apply because json has no equality operator. */
async function listUnreplicableTables(database: TestDatabase): Promise<string[]> {
  const rows = await database.query(`
    select relname from pg_class c
    where relnamespace = 'duesweep'::regnamespace and relkind in ('r', 'p') and not case relreplident
      when 'd' then exists (select from pg_index where indrelid = c.oid and indisprimary)
      when 'i' then exists (select from pg_index where indrelid = c.oid and indisreplident)
      when 'f' then not exists (select from pg_attribute where attrelid = c.oid and atttypid = 'json'::regtype)
      else false end
    order by 1`);
  return rows.map(({ relname }) => relname);
}

async function createReleasedSchema(): Promise<TestDatabase> {
  const database = await createDatabase();
  await database.query(buildMigrationSql("duesweep", 0, MIGRATION_FILES.slice(0, 3)));
  return database;
}

async function migrate(database: TestDatabase): Promise<void> {
  await (await createApp({ database: database.url })).migrate();
}

describeIfAvailable("postgres", "replica identities", () => {
  test("exist on every table", async () => {
    const database = await createDatabase();
    await migrate(database);
    expect(await listUnreplicableTables(database)).toEqual([]);
  });

  test("are added to a published schema with duplicate log rows, without rewriting a table", async () => {
    const database = await createReleasedSchema();
    await queryOnce(database.adminUrl, CREATE_PUBLICATION);
    const insertDuplicateRows =
      "insert into duesweep.handled_pages select 'a', now(), '[]' from generate_series(1, 2)";
    const listFiles = `select relfilenode from pg_class where relname in ('handled_pages', 'finished_jobs') order by 1`;
    await database.query(insertDuplicateRows);
    const files = await database.query(listFiles);
    await migrate(database);
    await database.query(insertDuplicateRows);
    expect(await database.query("select from duesweep.handled_pages")).toHaveLength(4);
    expect(await database.query(listFiles)).toEqual(files);
    expect(await listUnreplicableTables(database)).toEqual([]);
  });

  test.each([
    ["select", "f"],
    [CREATE_PUBLICATION, "i"],
    [
      "create unique index concurrently finished_jobs_identity on duesweep.finished_jobs (finished_at, id)",
      "i",
    ],
  ])("of a large history, after %j, is %s", async (preparation, expected) => {
    const database = await createReleasedSchema();
    await queryOnce(
      database.adminUrl,
      preparation,
      "update pg_class set reltuples = 5e6 where relname = 'finished_jobs'",
    );
    await migrate(database);
    const identities = await database.query(
      "select relreplident from pg_class where relname = 'finished_jobs'",
    );
    expect(identities).toEqual([{ relreplident: expected }]);
  });
});

describeIfAvailable(["postgres", "initdb"], "a publication for all tables", () => {
  test("lets rates, pruning and run work, and its subscriber applies every change", async () => {
    const cluster = await createCluster({ wal_level: "logical" });
    const [publisher, subscriber] = [await createDatabase(cluster), await createDatabase(cluster)];
    for (const database of [publisher, subscriber])
      await database.query(`${CREATE_ITEMS}; ${buildMigrationSql("duesweep")}`);
    await queryOnce(
      publisher.adminUrl,
      CREATE_PUBLICATION,
      "select pg_create_logical_replication_slot('replica', 'pgoutput')",
    );
    await queryOnce(
      subscriber.adminUrl,
      `create subscription replica connection '${publisher.adminUrl}' publication everything
       with (create_slot = false, copy_data = false)`,
    );
    const limited = job("limited", () => {}, { rate: { limit: "5 per hour" } });
    const yaml = "purge: { schedule: every hour, action: delete, sweep: { table: items, due: due_at } }";
    const app = await createApp({ database: publisher.url, jobs: [limited], yaml });
    const errors = collectEvents("error", app);
    const runOnce = async (): Promise<void> => {
      await publisher.query("insert into items values (1, '2020-01-01')");
      await app.enqueue(limited);
      expect(await app.run()).toMatchObject({ ok: true, jobs: { done: 1 } });
    };

    await runOnce();
    await publisher.query(`
      update duesweep.finished_jobs set finished_at = finished_at - interval '1 year';
      update duesweep.rate_starts set started_at = '2020-01-01';
      update duesweep.handled_pages set handled_at = '2020-01-01';
      update duesweep.passes set ended_at = '2020-01-01'`);
    await runOnce();
    await publisher.query("insert into items values (2, null)");

    const countRows = `select array[
      (select count(*) from duesweep.finished_jobs where name = 'limited'), (select count(*) from duesweep.rate_starts),
      (select count(*) from duesweep.handled_pages), (select count(*) from duesweep.passes),
      (select count(*) from items where id = 2)]::integer[] as counts`;
    expect(await publisher.query(countRows)).toEqual([{ counts: [1, 1, 1, 1, 1] }]);
    await expect.poll(() => subscriber.query(countRows)).toEqual([{ counts: [1, 1, 1, 1, 1] }]);
    expect(errors).toEqual([]);
  });
});
