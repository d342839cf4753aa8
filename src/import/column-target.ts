import { validateSqlExpression } from "../config/sql-expression.ts";
import { identifier, join, literal, NOW, type QueryExecutor, raw, type Sql, sql } from "../database/sql.ts";
import { ConfigError } from "../errors.ts";
import { type Column, inspectTable, splitTableName, type Table } from "../sweeps/rule/catalog.ts";
import { inspectExpression, requireType, runProbeQuery } from "../sweeps/rule/expression.ts";
import { RecordKey } from "../sweeps/rule/record-key.ts";
import { inspectTimeColumn } from "../sweeps/rule/time-column.ts";
import { parseOption, throwInvalidOption } from "../util/validation.ts";
import { getArgumentAt, parseGlobalId, type SourceJob } from "./source-job.ts";
import {
  buildHasReceiptCondition,
  type ImportCounts,
  type ImportDependencies,
  type ImportTarget,
  MissingOptionError,
} from "./target.ts";

export interface ColumnOptions {
  /** `table.column` or `schema.table.column`. */
  column: string;
  /** The path of the argument that holds each of the key's columns. */
  key: string[];
  /** An SQL condition on the table. Rows that do not match are not updated. */
  where: string;
  /** Unique columns to use instead of the primary key. */
  keyColumn?: string[];
  columnZone?: string;
  /** The Rails model whose GlobalIDs refer to this table. */
  model?: string;
}

export interface ColumnCounts extends ImportCounts {
  gone: number;
  notMeant: number;
  alreadySet: number;
}

/** Sets the due column to the latest run time among a record's jobs, where it is null and `options.where` matches. */
export async function createColumnTarget(
  dependencies: ImportDependencies,
  options: ColumnOptions,
): Promise<ImportTarget> {
  const database = dependencies.appDatabase;
  const { table, column, buildStoredValueSql } = await inspectDueColumn(
    dependencies,
    options.column,
    options.columnZone,
  );
  const key = resolveKey(table, options);
  const matchesWhere = await compileWhereCondition(database.longRunningPool, table, options.where);

  const stagedColumns = key.columns.map((_, index) => raw(`duesweep_${index}`));
  const keys = join(stagedColumns, ", ");
  const columnDefinitions = key.columns.map(({ type }, index) => sql`${stagedColumns[index]} ${raw(type)}`);
  const keyCasts = key.columns.map(
    ({ type }, index) => sql`(staged_row ->> ${raw(String(index + 1))})::${raw(type)}`,
  );
  const latestPerKey = sql`(select ${keys}, max(duesweep_at) as duesweep_at from duesweep_import group by ${keys})`;
  const matchesKey = sql`(${join(key.columnRefs, ", ")}) = (${keys})`;
  const isNull = sql`${table.buildColumnSql(column)} is null`;
  // A column that was set to null after an import means cancelled or completed work. The receipt prevents a later
  // import from setting the same date again.
  const receipt = sql`
    encode(substr(sha256(convert_to(
      concat_ws(' ', ${literal(table.buildColumnSql(column).text)}, extract(epoch from duesweep_at), ${key.text}),
      'UTF8')), 1, 16), 'hex')::uuid`;
  const wasCleared = await buildHasReceiptCondition(database, sql`duesweep_receipt`);
  const updateSql = sql`update ${table.sql} set ${identifier(column.name)} = ${buildStoredValueSql(sql`duesweep_at`)}`;
  await runProbeQuery(
    database.longRunningPool,
    `Cannot fill "${column.name}"`,
    sql`explain ${updateSql} from (select now() as duesweep_at) duesweep_latest where ${matchesWhere}`,
  );
  // `offset 0` keeps each table of the coordinator in a subquery of its own, since Citus cannot join it with `table`.
  const buildMatchedRowsSql = (condition: Sql): Sql => sql`(
    select ${keys}, duesweep_at, ${receipt} as duesweep_receipt
    from ${latestPerKey} duesweep_latest join ${table.sql} on ${matchesKey} where ${condition} offset 0) duesweep_rows`;
  const lockedRows = sql`(select * from duesweep_locked offset 0) duesweep_rows`;
  // Citus cannot lock rows of several shards, except by updating them.
  const lockSql = table.distribution
    ? sql`update ${table.sql} set ${identifier(column.name)} = ${table.buildColumnSql(column)} from ${lockedRows} where ${matchesKey}`
    : sql`select count(*) from (
        select from ${lockedRows} join ${table.sql} on ${matchesKey} for no key update of ${identifier(table.name)}) locked`;

  return {
    database,
    createTableSql: sql`
      create temporary table duesweep_import (duesweep_at timestamptz, ${join(columnDefinitions, ", ")}) on commit drop`,
    toStagedRow: (job) => toStagedRow(job, options),
    buildStageSql: (rows) => sql`
      insert into duesweep_import
      select (staged_row ->> 0)::timestamptz, ${join(keyCasts, ", ")} from jsonb_array_elements(${rows}::jsonb) staged_row`,
    countSql: sql`
      with duesweep_latest as materialized ${latestPerKey}
      select
        ((select count(*) from duesweep_import) - (select count(*) from duesweep_latest))::integer as duplicates,
        ((select count(*) from duesweep_latest) - count(*))::integer as gone,
        count(*) filter (where outcome = 'excluded')::integer as "notMeant",
        count(*) filter (where outcome = 'set')::integer as "alreadySet",
        count(*) filter (where outcome = 'cleared')::integer as "alreadyImported",
        count(*) filter (where outcome = 'to write')::integer as "toWrite",
        count(*) filter (where outcome = 'to write' and duesweep_at <= ${NOW})::integer as "dueAtOnce"
      from (
        select duesweep_at, case
          when not is_meant then 'excluded'
          when not is_null then 'set'
          when ${wasCleared} then 'cleared'
          else 'to write' end as outcome
        from (
          select duesweep_at, ${matchesWhere} is true as is_meant, ${isNull} as is_null, ${receipt} as duesweep_receipt
          from duesweep_latest join ${table.sql} on ${matchesKey} offset 0) duesweep_rows
        offset 0
      ) records`,
    writeStatements: [
      // Serializes concurrent imports, which would not see each other's uncommitted receipts.
      sql`lock table ${database.schema}.import_receipts in share row exclusive mode`,
      sql`
        create temporary table duesweep_locked on commit drop as
        select ${keys} from ${buildMatchedRowsSql(sql`${isNull} and ${matchesWhere}`)} where not ${wasCleared}`,
      sql`analyze duesweep_locked`,
      // Locks the rows in a separate statement, so that the next ones evaluate `where` on a new snapshot, which
      // includes everything that a concurrent restore committed.
      lockSql,
      sql`create temporary table duesweep_matched on commit drop as select * from ${buildMatchedRowsSql(matchesWhere)}`,
      sql`analyze duesweep_matched`,
      sql`
        insert into ${database.schema}.import_receipts
        select duesweep_receipt from duesweep_matched order by 1 on conflict do nothing`,
      sql`
        with duesweep_filled as (
          ${updateSql} from (select * from duesweep_locked join duesweep_matched using (${keys}) offset 0) duesweep_rows
          where ${matchesKey} and ${isNull} and ${matchesWhere} returning 1
        ) select count(*)::integer from duesweep_filled`,
    ],
  };
}

function resolveKey(table: Table, options: ColumnOptions): RecordKey {
  const key = RecordKey.resolve(table, options.keyColumn);
  if (key.columns.length === options.key.length) return key;
  const names = key.columns.map(({ name }) => name).join(", ");
  throw new ConfigError(`The key of "${table.name}" is (${names}). Give one --key for each, in that order.`);
}

async function compileWhereCondition(session: QueryExecutor, table: Table, where: string): Promise<Sql> {
  const sourceText = parseOption("--where", () => validateSqlExpression(where));
  return requireType(await inspectExpression(session, table, sourceText, "--where"), "boolean", "--where")
    .sql;
}

function toStagedRow({ args, runAt }: SourceJob, { key, model }: ColumnOptions): unknown[] | undefined {
  const row: unknown[] = [runAt];
  for (const path of key) {
    const value = getArgumentAt(args, path);
    const globalId = parseGlobalId(value);
    // One job class often serves several models, whose ids overlap.
    if (globalId && model === undefined) {
      throw new MissingOptionError(
        `The keys are GlobalIDs, which require the table's Rails model, as in --model ${globalId.model}.`,
      );
    }
    if (globalId && globalId.model !== model) return undefined;
    if (typeof value !== "string" && !Number.isSafeInteger(value)) {
      throwInvalidOption(`Key argument "${path}"`, "a string or a safe integer", value);
    }
    row.push(globalId?.id ?? value);
  }
  return row;
}

/** A timestamp column that can store a job's run time. */
interface DueColumn {
  table: Table;
  column: Column;
  /** Converts a `timestamptz` expression to the column's type. */
  buildStoredValueSql(timestamp: Sql): Sql;
}

async function inspectDueColumn(
  dependencies: ImportDependencies,
  sourceText: string,
  columnZone?: string,
): Promise<DueColumn> {
  const { longRunningPool } = dependencies.appDatabase;
  const parts = splitTableName(sourceText);
  if (parts.length < 2) throw new ConfigError(`--column must be table.column, received "${sourceText}".`);
  const table = await inspectTable(longRunningPool, parts.slice(0, -1));
  const column = table.getColumn(parts.at(-1) as string, "--column");
  validateNoOffset(dependencies, table, column);

  if (column.type === "timestamp with time zone")
    return { table, column, buildStoredValueSql: (timestamp) => timestamp };
  if (column.type !== "timestamp without time zone") {
    throw new ConfigError(
      `--column must be a timestamptz or a timestamp, but "${column.name}" is ${column.type}.`,
    );
  }
  const expression = {
    sql: table.buildColumnSql(column),
    type: column.type,
    column,
    sourceText: column.name,
  };
  await inspectTimeColumn(longRunningPool, expression, "--column", { columnZone, timeZone: "UTC" }).catch(
    (error: Error) => {
      error.message = error.message.replaceAll("column_zone:", "--column-zone");
      throw error;
    },
  );
  return {
    table,
    column,
    buildStoredValueSql: (timestamp) => sql`${timestamp} at time zone ${literal(columnZone ?? "UTC")}`,
  };
}

/**
 * A job's run time is its record's due time. In a column to which a sweep adds `after` or `before`, the record
 * would fall due at a time that is off by that offset.
 */
function validateNoOffset(dependencies: ImportDependencies, table: Table, column: Column): void {
  const entry = dependencies
    .readRecurring()
    ?.entries.find(
      ({ sweep }) =>
        sweep?.offset &&
        splitTableName(sweep.table).at(-1) === table.name &&
        table.findColumn(sweep.due ?? "") === column,
    );
  if (!entry) return;
  throw new ConfigError(
    `--column cannot be "${column.name}": the sweep "${entry.name}" adds an offset to that column, so it must not ` +
      "hold a job's run time. Rows that have a value in it need no import.",
  );
}
