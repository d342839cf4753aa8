import type { RowJobConfig } from "../../config/entry.ts";
import type { HandlerTransaction } from "../../database/handler-transaction.ts";
import { identifier, join, literal, type Sql, sql } from "../../database/sql.ts";
import type { ExternalTransaction } from "../../database/transaction-adapters.ts";
import { ConfigError } from "../../errors.ts";
import { decodeArguments, encodeArguments } from "../../queue/args-codec.ts";
import type { Enqueuer } from "../../queue/enqueue/enqueuer.ts";
import type { Job } from "../../queue/job.ts";
import { parseJsonKeepingLargeNumbers } from "../../util/exact-json.ts";
import type { Table } from "../rule/catalog.ts";

/** The job that `enqueue` adds for each row of one table. */
export interface RowJob {
  jobName: string;
  /** The current row's arguments, as text for `decodeRowArguments`. */
  args: Sql;
}

export interface RowJobDependencies {
  enqueuer: Pick<Enqueuer, "enqueueMany">;
  /** The app's jobs by name. Compiling the entries has checked that each name of `enqueue` is a plain job. */
  jobs: ReadonlyMap<string, unknown>;
}

// A JSON column is passed as text under this key, since it may have keys such as `$date`, which `decodeArguments`
// would interpret.
const JSON_TEXT_KEY = "$json";

/** `tableName` is the name under which queries select from `table`. `schemaName` becomes the argument `schema`. */
export function compileRowJob(
  table: Table,
  tableName: string,
  { job, columns }: RowJobConfig,
  schemaName: string | undefined,
): RowJob {
  const fields = columns.map((columnName) => {
    const { name, type } = table.getColumn(columnName, '"enqueue"');
    return sql`${literal(name)}, ${buildArgumentSql(identifier(tableName, name), type)}`;
  });
  if (schemaName !== undefined) {
    if (columns.some((columnName) => table.findColumn(columnName)?.name === "schema"))
      throw new ConfigError(
        'With "schemas", the argument "schema" of "enqueue" is the record\'s schema. Remove that column.',
      );
    fields.push(sql`'schema', ${literal(schemaName)}`);
  }
  return { jobName: job, args: sql`json_build_object(${join(fields, ", ")})::text` };
}

/** Enqueues one job for each of `argsTexts`, which are values of `RowJob.args`. */
export async function enqueueRowJobs(
  { enqueuer, jobs }: RowJobDependencies,
  transaction: HandlerTransaction,
  { jobName }: RowJob,
  argsTexts: string[],
): Promise<void> {
  if (argsTexts.length === 0) return;
  await enqueuer.enqueueMany(jobs.get(jobName) as Job<unknown>, argsTexts.map(decodeRowArguments), {
    tx: transaction as unknown as ExternalTransaction,
  });
}

/** Converts a value of `RowJob.args` to the format of `encodeArguments`. It does not throw, so no job is lost. */
export function toStoredArguments(jobName: string, argsText: string): string {
  if (!argsText.includes(JSON_TEXT_KEY)) return argsText;
  const args = decodeRowArguments(argsText);
  try {
    return encodeArguments(jobName, args);
  } catch {
    // The value exceeds a limit of `encodeArguments`, and its row is already deleted.
    return JSON.stringify(args);
  }
}

function decodeRowArguments(argsText: string): Record<string, unknown> {
  const args = decodeArguments(argsText) as Record<string, unknown>;
  for (const [name, value] of Object.entries(args)) {
    const jsonText = (value as { [JSON_TEXT_KEY]?: string | null } | null)?.[JSON_TEXT_KEY];
    if (jsonText !== undefined) args[name] = parseJsonKeepingLargeNumbers(jsonText ?? "null");
  }
  return args;
}

// As pg does, pass a number that a double cannot hold as a string, and an instant as a Date.
function buildArgumentSql(column: Sql, type: string): Sql {
  if (type === "bigint" || type === "numeric") return sql`${column}::text`;
  if (type === "bigint[]" || type === "numeric[]") return sql`${column}::text[]`;
  if (/^jsonb?(\[\])?$/.test(type))
    return sql`json_build_object(${literal(JSON_TEXT_KEY)}, to_json(${column})::text)`;
  if (type !== "timestamp with time zone") return column;
  return sql`case when extract(year from ${column} at time zone 'UTC') between 1 and 9999
    then json_build_object('$date', to_char(${column} at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.MS"Z"'))
    else to_json(${column}) end`;
}
