import pg from "pg";
import { type Duration, formatDuration } from "../schedule/duration.ts";
import { NOW_SQL } from "./now-sql.ts";

export type Row = Record<string, unknown>;
export type TypeParser = (text: string) => unknown;

export interface Statement {
  readonly text: string;
  readonly values: readonly (string | null)[];
  /** Whether to use a named prepared statement, where the connection allows it. */
  readonly shouldPrepare?: boolean;
  /** Selects a column's parser by its type OID and name, instead of the default parser. */
  readonly selectParser?: ((type: number, column: string) => TypeParser) | undefined;
  /**
   * How the statement uses the session's settings, for TransactionSettings. "read": it must not see the
   * transaction-local overrides. "reset": it runs RESET ALL, which discards them. "propagate": see `markPropagated`.
   */
  readonly settingsAccess?: "read" | "reset" | "propagate";
}

/** Executes statements: a pool, a connection, or the caller's transaction. */
export interface QueryExecutor {
  query<Result = Row>(statement: Sql): Promise<Result[]>;
}

type ParameterValue = string | number | bigint | boolean | Date | null | undefined;

/** SQL with its parameters. `parts` surround `values`, as in a template literal. */
export class Sql implements Statement {
  readonly parts: readonly string[];
  readonly values: readonly (string | null)[];
  shouldPrepare = false;
  declare settingsAccess?: "propagate";
  /** The columns that the caller reads, if the statement may run in an application's transaction. */
  declare resultColumns?: readonly string[];

  constructor(parts: readonly string[], values: readonly (string | null)[]) {
    this.parts = parts;
    this.values = values;
  }

  get text(): string {
    return this.parts.reduce((text, part, index) => `${text}$${index}${part}`);
  }
}

/** Each interpolated value becomes a text parameter. An interpolated `Sql` is inlined as a fragment. */
export function sql(strings: readonly string[], ...interpolations: (Sql | ParameterValue)[]): Sql {
  const parts: string[] = [];
  const values: (string | null)[] = [];
  let currentPart = strings[0] ?? "";
  interpolations.forEach((interpolation, index) => {
    const fragment =
      interpolation instanceof Sql ? interpolation : new Sql(["", ""], [serializeValue(interpolation)]);
    currentPart += fragment.parts[0];
    fragment.values.forEach((value, valueIndex) => {
      parts.push(currentPart);
      values.push(value);
      currentPart = fragment.parts[valueIndex + 1] ?? "";
    });
    currentPart += strings[index + 1] ?? "";
  });
  return new Sql([...parts, currentPart], values);
}

export function raw(text: string): Sql {
  return new Sql([text], []);
}

export function identifier(...names: string[]): Sql {
  return raw(names.map(pg.escapeIdentifier).join("."));
}

export function literal(text: string): Sql {
  return raw(pg.escapeLiteral(text));
}

export function join(fragments: Sql[], separator: string): Sql {
  return sql(
    fragments.map((_, index) => (index === 0 ? "" : separator)),
    ...fragments,
  );
}

/** Replaces each occurrence of `fragment` in `source`. Neither `fragment` nor `replacement` may have parameters. */
export function replaceFragment(source: Sql, fragment: Sql, replacement: Sql): Sql {
  return new Sql(
    source.parts.map((part) => part.replaceAll(fragment.text, () => replacement.text)),
    source.values,
  );
}

export function markPrepared(statement: Sql): Sql {
  statement.shouldPrepare = true;
  return statement;
}

export function declareColumns(statement: Sql, resultColumns: readonly string[]): Sql {
  statement.resultColumns = resultColumns;
  return statement;
}

/** Cast through text, since some drivers would encode a `json` parameter a second time. */
export function json(value: unknown): Sql {
  return sql`${JSON.stringify(value)}::text::json`;
}

export function textArray(values: readonly string[]): Sql {
  return sql`array(select json_array_elements_text(${json(values)}))`;
}

export function bigintArray(ids: readonly string[]): Sql {
  return sql`${`{${ids.join(",")}}`}::bigint[]`;
}

export function millisecondsInterval(durationMs: number): Sql {
  return sql`(${durationMs}::float8 * interval '1 millisecond')`;
}

export const NOW: Sql = raw(NOW_SQL);

/** Adds `interval` to `timestamp` in UTC, independent of the session's time zone and daylight saving time. */
export function buildAddIntervalSql(timestamp: Sql, interval: Sql): Sql {
  return sql`(((${timestamp} at time zone 'UTC') + ${interval}) at time zone 'UTC')`;
}

export function buildIntervalSql(period: Duration): Sql {
  return sql`interval ${literal(formatDuration(period))}`;
}

function serializeValue(value: ParameterValue): string | null {
  if (value === null || value === undefined) return null;
  return value instanceof Date ? value.toISOString() : String(value);
}

/** Acquires the advisory lock `lockName` of the schema, which is held until the transaction ends. */
export function buildAdvisoryLockSql({ schemaName }: { schemaName: string }, lockName: string): Sql {
  return markPrepared(sql`select pg_advisory_xact_lock(hashtext(${schemaName}), hashtext(${lockName}))`);
}

/** Tries to acquire the same advisory lock without waiting. Selects the column `isLocked`. */
export function buildTryAdvisoryLockSql({ schemaName }: { schemaName: string }, lockName: string): Sql {
  return sql`select pg_try_advisory_xact_lock(hashtext(${schemaName}), hashtext(${lockName})) as "isLocked"`;
}

const CURSOR_PAGE_SIZE = 10_000;

/** Reads a query's rows a page at a time, from one snapshot. `transaction` may run statements between pages. */
export async function* fetchPages<Result>(transaction: QueryExecutor, query: Sql): AsyncGenerator<Result[]> {
  // Every row is fetched, but by default the planner optimizes a cursor for the first 10% of its rows.
  await transaction.query(sql`set local cursor_tuple_fraction = 1`);
  await transaction.query(sql`declare duesweep_pages no scroll cursor for ${query}`);
  for (let rowCount = CURSOR_PAGE_SIZE; rowCount === CURSOR_PAGE_SIZE;) {
    const rows = await transaction.query<Result>(
      sql`fetch ${raw(String(CURSOR_PAGE_SIZE))} from duesweep_pages`,
    );
    rowCount = rows.length;
    if (rowCount > 0) yield rows;
  }
  await transaction.query(sql`close duesweep_pages`);
}
