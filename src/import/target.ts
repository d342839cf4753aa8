import type { RecurringConfig } from "../config/recurring-config.ts";
import type { Database } from "../database/database.ts";
import { readSchemaVersion } from "../database/migrator.ts";
import { type Sql, sql } from "../database/sql.ts";
import type { JobsByName } from "../entries/compile-entries.ts";
import { ConfigError } from "../errors.ts";
import type { InsertStore } from "../queue/store/insert-store.ts";
import type { SourceJob } from "./source-job.ts";

export interface ImportDependencies {
  appDatabase: Database;
  queueDatabase: Database;
  insertStore: InsertStore;
  settings: { jobs: JobsByName; schema: string; lease: number };
  /** Loads recurring.yml from disk. Returns undefined under `recurring: false`. */
  readRecurring(): RecurringConfig | undefined;
  /** Migrates or validates the schema. */
  waitUntilReady(): Promise<void> | undefined;
}

/** The usable jobs, counted by outcome. */
export interface ImportCounts {
  /** Jobs superseded by another with the same identity and an equal or later run time. */
  duplicates: number;
  alreadyImported: number;
  toWrite: number;
  /** The subset of `toWrite` whose run time is in the past. */
  dueAtOnce: number;
}

/** The destination of an import. Jobs are staged in a temporary table, so that memory use is constant. */
export interface ImportTarget {
  database: Database;
  /** Creates the temporary table. */
  createTableSql: Sql;
  /**
   * Returns the JSON row for `buildStageSql`, or undefined if the job refers to another model. Throws if the job
   * is unusable.
   */
  toStagedRow(job: SourceJob): unknown;
  /** Inserts `rows`, a JSON array of staged rows, into the temporary table. */
  buildStageSql(rows: Sql): Sql;
  /** Returns one `ImportCounts` row. */
  countSql: Sql;
  /** The last statement returns the `count` of rows written. */
  writeStatements: Sql[];
}

/** A job requires an option that the command lacks. Aborts the import instead of counting the job as unusable. */
export class MissingOptionError extends ConfigError {}

/** The condition that an earlier import stored `receipt`. A preview does not migrate, so the table may be missing. */
export async function buildHasReceiptCondition(database: Database, receipt: Sql): Promise<Sql> {
  if ((await readSchemaVersion(database)) === 0) return sql`false`;
  return sql`exists (
    select from ${database.schema}.import_receipts as duesweep_receipts (duesweep_given)
    where duesweep_given = ${receipt})`;
}
