import { createReadStream, existsSync } from "node:fs";
import type { Connection } from "../database/connection.ts";
import { Database } from "../database/database.ts";
import { ConnectionName } from "../database/pg-pool.ts";
import { sql } from "../database/sql.ts";
import { ConfigError } from "../errors.ts";
import { type ColumnCounts, type ColumnOptions, createColumnTarget } from "./column-target.ts";
import { createJsonLinesSource } from "./json-lines.ts";
import { createQueueTarget, type QueueOptions } from "./queue-target.ts";
import type { ImportSource } from "./source-job.ts";
import { createSqlSource, isSourceQueueKind } from "./sql-sources.ts";
import { type StagingCounts, StagingLoader, type StagingOptions } from "./staging-loader.ts";
import type { ImportCounts, ImportDependencies } from "./target.ts";

export interface SourceOptions {
  /** The URL of the database that holds the other queue's tables. Default: the app's. */
  from?: string;
  schema?: string;
}

export interface ApplyOptions {
  /** Writes the changes. The default is a preview. */
  apply?: boolean;
  /** Applies the import despite unusable rows. By default, one unusable row prevents all writes. */
  skipUnusable?: boolean;
}

export type ImportOptions = ApplyOptions & StagingOptions & SourceOptions & (ColumnOptions | QueueOptions);

/** `written` is null if the import was not applied. */
export type ImportResult = StagingCounts & (ImportCounts | ColumnCounts) & { written: number | null };

const IDLE_TIMEOUT_SETTING = "idle_in_transaction_session_timeout";

/** Imports the pending jobs of another queue into a due column or into duesweep's queue, in one transaction. */
export async function importJobs(
  dependencies: ImportDependencies,
  sourceName: string,
  options: ImportOptions,
): Promise<ImportResult> {
  if (options.apply) await dependencies.waitUntilReady();
  const target =
    "column" in options
      ? await createColumnTarget(dependencies, options)
      : await createQueueTarget(dependencies, options);
  return target.database.longRunningPool.transaction(async (connection) => {
    await connection.batch([
      target.createTableSql,
      sql`set local work_mem = '64MB'`,
      sql`set local jit = off`,
    ]);
    const source = openSource(dependencies, sourceName, options);
    const stagingCounts = await runWithoutIdleTimeout(connection, () =>
      new StagingLoader(connection, target, options).load(source),
    );
    await connection.query(sql`analyze duesweep_import`);
    const [counts] = await connection.query<ImportCounts>(target.countSql);
    // An unusable row may have a record's latest date, and a second import would not overwrite the earlier date.
    const shouldApply = options.apply && (stagingCounts.unusable === 0 || options.skipUnusable);
    const written = shouldApply
      ? ((await connection.batch(target.writeStatements)).at(-1)?.[0]?.count as number)
      : null;
    return { ...stagingCounts, ...(counts as ImportCounts), written };
  });
}

/** Disables the idle-in-transaction timeout during `callback`: standard input may stall, and no row is locked yet. */
async function runWithoutIdleTimeout<Result>(
  connection: Connection,
  callback: () => Promise<Result>,
): Promise<Result> {
  const [previous] = await connection.query(sql`select current_setting(${IDLE_TIMEOUT_SETTING}) as value`);
  await connection.query(sql`select set_config(${IDLE_TIMEOUT_SETTING}, '0', true)`);
  const result = await callback();
  await connection.query(sql`select set_config(${IDLE_TIMEOUT_SETTING}, ${previous?.value as string}, true)`);
  return result;
}

/** `name` is a `SourceQueueKind`, a file path, or `-` for standard input. */
async function* openSource(
  { appDatabase, settings }: ImportDependencies,
  name: string,
  { from, schema }: SourceOptions,
): ImportSource {
  if (!isSourceQueueKind(name)) {
    if (name !== "-" && !existsSync(name)) {
      throw new ConfigError(
        `The source must be pg-boss, graphile-worker, solid-queue or an existing file, received "${name}".`,
      );
    }
    if (from !== undefined || schema !== undefined)
      throw new ConfigError(`--from and --schema do not apply to the file source "${name}".`);
    return yield* createJsonLinesSource(name === "-" ? process.stdin : createReadStream(name));
  }
  if (from === undefined) {
    if (appDatabase.isEmbedded)
      throw new ConfigError(
        `--from is required to import from ${name}, because the app's database is embedded.`,
      );
    return yield* createSqlSource(appDatabase, name, schema);
  }
  const database = new Database(from, {
    ...settings,
    optionName: "--from",
    connectionName: new ConnectionName(),
  });
  try {
    yield* createSqlSource(database, name, schema);
  } finally {
    await database.disconnect();
  }
}
