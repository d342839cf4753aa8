import type { Database } from "../../database/database.ts";
import { join, json, NOW, raw, type Sql, sql } from "../../database/sql.ts";
import type { CompiledSweep } from "../compiled-sweep.ts";
import type { InvalidRowFilter } from "../invalid-rows/invalid-row-filter.ts";
import { CONFIGURE_SCAN } from "../locks/lock-timeout.ts";
import { joinConditions } from "../rule/predicate.ts";

/** When a pass began, by the database's clock. The pass selects the records that were due by then. */
export interface Cutoff {
  timestamp: string;
  /** Under `repeat: every_pass`, the epoch in seconds that identifies the pass. */
  pass: string | undefined;
  /** If it is set, a scan omits the records that became due before it. See full-scan-schedule.ts. */
  dueSince?: Sql | undefined;
}

export interface DueKeyPage {
  keys: string[];
  /** Under `per`, the tenant of each key. */
  tenants: string[] | null;
}

const INITIAL_SCAN_SIZE = 2000;
const MAX_SCAN_SIZE = 100_000;
const SCAN_GROWTH_FACTOR = 4;

/**
 * Yields the keys of all due records, oldest first. The scan size grows, because a scan without an index, or over
 * many rows with one due value, costs the same for few keys as for many. `getPageSize` replaces that growth.
 */
export async function* scanDueKeys(
  { longRunningPool: pool }: Database,
  invalidRows: InvalidRowFilter,
  cutoff: Cutoff,
  getExcludedTenants: () => string[],
  getPageSize?: () => number,
): AsyncGenerator<DueKeyPage> {
  const { limit, per } = invalidRows.sweep.entry.sweep;
  const scanPage = async (cursor: ScanCursor | undefined, size: number): Promise<ScannedPage> => {
    const excludedTenants = getExcludedTenants();
    const [, [page]] = await invalidRows.run((sweep) =>
      pool.runInTransaction<[unknown, [ScannedPage]]>([
        CONFIGURE_SCAN,
        buildScanSql(sweep, cutoff, cursor, excludedTenants, size),
      ]),
    );
    return { ...page, key: page.key ?? page.keys.at(-1) };
  };
  let size = getPageSize?.() ?? INITIAL_SCAN_SIZE;
  let page = await scanPage(undefined, size);
  while (page.rowCount === size) {
    const hasKeys = page.keys.length > 0;
    size = (hasKeys && getPageSize?.()) || Math.min(size * SCAN_GROWTH_FACTOR, MAX_SCAN_SIZE);
    // No prefetch under `limit` or `per`: the next scan depends on what is selected from this one, or is not
    // needed.
    const prefetch = limit === undefined && !per && !getPageSize ? scanPage(page, size) : undefined;
    prefetch?.catch(() => {});
    if (hasKeys) yield page;
    page = await (prefetch ?? scanPage(page, size));
  }
  if (page.keys.length > 0) yield page;
}

/** A query for the `key` of those of `keys` that are due at `cutoff`. */
export function buildDueKeysSql({ predicate }: CompiledSweep, cutoff: Cutoff, keys: string[]): Sql {
  const { table, key } = predicate.rule;
  const isDue = predicate.buildRecheckCondition(
    sql`${cutoff.timestamp}::timestamptz`,
    sql`${cutoff.pass}::numeric`,
    json(keys),
  );
  return sql`select ${key.text} as key from ${table.sql} where ${key.buildInCondition(json(keys))} and ${isDue}`;
}

/** Those of `keys` that are due at `cutoff`, in the order given. */
export async function filterDueKeys(
  { longRunningPool: pool }: Database,
  sweep: CompiledSweep,
  cutoff: Cutoff,
  keys: string[],
): Promise<string[]> {
  const [, rows] = await pool.runInTransaction<[unknown, { key: string }[]]>([
    CONFIGURE_SCAN,
    buildDueKeysSql(sweep, cutoff, keys),
  ]);
  const dueKeys = new Set(rows.map((row) => row.key));
  return keys.filter((key) => dueKeys.has(key));
}

/** The database's time, to the microsecond. */
export async function readDatabaseTimestamp({ longRunningPool: pool }: Database): Promise<string> {
  const [row] = await pool.query<{ timestamp: string }>(sql`select to_json(${NOW}) as timestamp`);
  return row?.timestamp as string;
}

/** The last row of the previous scan, for keyset pagination. */
interface ScanCursor {
  dueValue: string | null;
  key: string;
}

interface ScannedPage extends DueKeyPage, ScanCursor {
  /** The number of rows that were read. On Citus it includes processed records, which `keys` leaves out. */
  rowCount: number;
}

function buildDueAtCondition(
  { predicate }: CompiledSweep,
  { timestamp, pass }: Cutoff,
): { dueBy: Sql; where: Sql } {
  const dueBy = sql`${timestamp}::timestamptz`;
  return { dueBy, where: predicate.buildDueCondition(dueBy, sql`${pass}::numeric`) };
}

function buildScanSql(
  sweep: CompiledSweep,
  cutoff: Cutoff,
  cursor: ScanCursor | undefined,
  excludedTenants: string[],
  size: number,
): Sql {
  const { predicate } = sweep;
  const { table, key, dueColumn, repeat } = predicate.rule;
  const orderColumns = dueColumn ? [dueColumn.sql, ...key.columnRefs] : key.columnRefs;
  const aliases = orderColumns.map((_, index) => raw(`duesweep_${index}`));
  const tenant =
    sweep.tenant && sql`${key.buildPrefixedSql(sql`coalesce(${sweep.tenant}::text, '')`)} collate "C"`;
  const { dueBy, where } = buildDueAtCondition(sweep, cutoff);
  const keyText = key.buildTextSql(aliases.slice(-key.columnRefs.length));
  // The coordinator filters each page. Otherwise every shard would receive the sweep's whole memory for each page.
  const filtersPage = repeat !== undefined && table.distribution !== undefined;
  const operands = { key: keyText, mark: sql`duesweep_row_mark`, rowVersion: sql`null` };
  const filter = filtersPage
    ? sql`filter (where not ${predicate.buildProcessedCondition(sql`${cutoff.pass}::numeric`, { operands })})`
    : sql``;

  const lastDueValue = dueColumn && sql`${cursor?.dueValue}::${raw(dueColumn.type)}`;
  const lastRow = sql`${lastDueValue ? sql`${lastDueValue}, ` : sql``}${key.buildValuesSql(sql`${cursor?.key}`)}`;
  const rows = predicate.buildRowsSql({
    columns: join(
      [
        ...orderColumns.map((column, index) => sql`${column} as ${aliases[index]}`),
        sql`${tenant ?? sql`null::text`} as duesweep_per`,
        ...(filtersPage ? [sql`${predicate.mark} as duesweep_row_mark`] : []),
      ],
      ", ",
    ),
    dueBy,
    dueSince: cutoff.dueSince,
    where: joinConditions([
      ...(filtersPage
        ? [predicate.buildDueIgnoringUntilCondition(dueBy), predicate.buildUntilCondition(dueBy)]
        : [where]),
      // Redundant with the row comparison below, but usable with an index that lacks the key columns.
      cursor && dueColumn && sql`${dueColumn.sql} >= ${lastDueValue}`,
      cursor && sql`(${join(orderColumns, ", ")}) > (${lastRow})`,
      tenant && excludedTenants.length > 0
        ? sql`${tenant} not in (select json_array_elements_text(${json(excludedTenants)}))`
        : undefined,
    ]),
    tail: sql`order by ${join(aliases, ", ")} limit ${size}`,
  });
  return sql`
    select coalesce(json_agg(${keyText}) ${filter}, '[]') as keys, count(*)::integer as "rowCount",
      ${tenant ? sql`json_agg(duesweep_per) ${filter}` : sql`null`} as tenants,
      ${filtersPage ? sql`json_agg(${keyText}) ->> -1` : sql`null`} as key,
      ${dueColumn ? sql`to_json(max(duesweep_0))` : sql`null`} as "dueValue"
    from (select * from (${rows}) due order by ${join(aliases, ", ")} limit ${size}) page`;
}
