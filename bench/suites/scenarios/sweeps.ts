import assert from "node:assert/strict";
import { and, eq, inArray, type SQL, sql } from "drizzle-orm";
import { integer, pgTable, text } from "drizzle-orm/pg-core";
import { bulkJob, type DuesweepOptions, dueAt, job, recordJob } from "../../../dist/index.js";
import { createApp, writeTemporaryFile } from "../../fixture/app.ts";
import { countRows, getElapsedMs, getSum, measureRate } from "../../fixture/measurement.ts";
import type { BenchmarkCase, CaseContext, Topology } from "../../suite.ts";

interface KeyOptions {
  /** An expression of the row number `n`. */
  idSql?: string;
  primaryKey?: string;
}

interface SweepOptions extends KeyOptions {
  jobs?: DuesweepOptions["jobs"];
  topology?: Topology;
  dueCount?: number;
}

const ENTRY_COUNT = 1000;

// Keys are read as text, so one Drizzle table serves every key type.
const records = pgTable("records", { id: text(), parent: integer(), dueAt: dueAt("due_at") });
const parents = pgTable("parents", { id: integer(), removed: integer() });
const children = pgTable("children", { recordId: text("record_id") });
const receipts = pgTable("receipts", { recordId: text("record_id") });

function buildKeyCondition({ id, parent }: typeof records.$inferSelect): SQL | undefined {
  return and(eq(records.id, id ?? ""), eq(records.parent, parent ?? 0));
}

const deleteJob = recordJob("purge", records, (record, { tx }) =>
  tx.delete(records).where(buildKeyCondition(record)),
);

const cascadeJob = recordJob("purge", records, async (record, { tx }) => {
  await tx
    .select()
    .from(parents)
    .where(eq(parents.id, record.parent ?? 0));
  await tx.delete(children).where(eq(children.recordId, record.id ?? ""));
  await tx.insert(receipts).values({ recordId: record.id });
  await tx.delete(records).where(buildKeyCondition(record));
});

const updateParentJob = recordJob("purge", records, async (record, { tx }) => {
  await tx.delete(records).where(buildKeyCondition(record));
  await tx
    .update(parents)
    .set({ removed: sql`removed + 1` })
    .where(eq(parents.id, record.parent ?? 0));
});

const bulkDeleteJob = bulkJob("purge", records, (page, { tx }) => {
  const ids = page.map(({ id }) => id ?? "");
  return tx.delete(records).where(inArray(records.id, ids));
});

/** Every tenth record is due. */
async function createTables(
  { pool }: CaseContext,
  dueCount: number,
  { idSql = "n::bigint", primaryKey = "id" }: KeyOptions = {},
): Promise<void> {
  await pool.query(`
    create table records as
      select ${idSql} as id, n % 3 as parent,
        now() + interval '1 year' * case when n % 10 = 0 then -1 else 1 end + n * interval '1 second' as due_at
      from generate_series(1, ${dueCount * 10}) n;
    alter table records add primary key (${primaryKey});
    create index on records (due_at);
    create table parents as select id, 0 as removed from generate_series(0, 2) id;
    alter table parents add primary key (id);
    create table children as select id as record_id from records where due_at < now();
    create index on children (record_id);
    create table receipts (record_id text)`);
  await pool.query("vacuum (freeze, analyze)");
}

/** Times one `run()`, including its start and stop. */
function createSweepCase(name: string, title: string, options: SweepOptions = {}): BenchmarkCase {
  return {
    name,
    title,
    topology: options.topology,
    async measure(context) {
      const yaml = "purge: { schedule: every day, sweep: { table: records, due: due_at }, job: purge }";
      const recurring = await writeTemporaryFile(context, "recurring.yml", yaml);
      const dueCount = context.scaleCount(options.dueCount ?? 30_000);
      await createTables(context, dueCount, options);
      const app = await createApp(context, { jobs: options.jobs ?? [deleteJob], recurring });
      const startedAt = performance.now();
      const { ok } = await app.run();
      const rate = measureRate(dueCount, startedAt);
      assert(ok, "run() returned ok=false.");
      assert.equal(await countRows(context.pool, "records"), dueCount * 9);
      return [rate];
    },
  };
}

function createManyEntriesCase(
  name: string,
  title: string,
  buildEntry: (index: number) => string,
): BenchmarkCase {
  return {
    name,
    title,
    async measure(context) {
      const entryCount = context.scaleCount(ENTRY_COUNT);
      const entryNames = Array.from({ length: entryCount }, (_, index) => `entry_${index}`);
      const yaml = entryNames.map((entryName, index) => `${entryName}: ${buildEntry(index)}`).join("\n");
      const recurring = await writeTemporaryFile(context, "recurring.yml", yaml);
      await createTables(context, entryCount);
      const app = await createApp(context, { jobs: [job("task", () => {})], recurring });
      const startedAt = performance.now();
      const { ok, entries } = await app.run(entryNames);
      assert(ok, "run() returned ok=false.");
      assert.equal(entries.length, entryCount);
      assert.equal(getSum(entries.map(({ done }) => done)), entryCount);
      return [{ value: getElapsedMs(startedAt) / 1000, unit: "s" }];
    },
  };
}

export const SWEEP_CASES: BenchmarkCase[] = [
  createSweepCase("sweep", "a handler per record"),
  createSweepCase("sweep-delay", "a handler per record, 1 ms of delay each way", {
    topology: "network-delay",
    dueCount: 10_000,
  }),
  createSweepCase("sweep-pgbouncer", "a handler per record, through PgBouncer", { topology: "pgbouncer" }),
  createSweepCase("sweep-queue-database", "a handler per record, separate queue database", {
    topology: "queue-database",
  }),
  createSweepCase("sweep-stock", "a handler per record, stock server settings", {
    topology: "stock-settings",
  }),
  createSweepCase("uuid", "a handler per record, uuid keys", { idSql: "gen_random_uuid()" }),
  createSweepCase("composite", "a handler per record, composite keys", { primaryKey: "parent, id" }),
  createSweepCase("statements", "handlers with four Drizzle statements", { jobs: [cascadeJob] }),
  createSweepCase("parents", "handlers that all update three parent rows", { jobs: [updateParentJob] }),
  createSweepCase("bulk-job", "bulkJob", { jobs: [bulkDeleteJob], dueCount: 100_000 }),
  createManyEntriesCase(
    "tasks",
    "load and run 1,000 plain entries",
    () => "{ schedule: every day, job: task }",
  ),
  createManyEntriesCase(
    "entries",
    "load and run 1,000 sweeps",
    (index) =>
      `{ schedule: every day, action: delete, sweep: { table: records, due: due_at, where: id = ${index * 10 + 10} } }`,
  ),
];
