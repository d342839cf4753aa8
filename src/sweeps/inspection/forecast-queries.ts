import { literal, type QueryExecutor, type Sql, sql } from "../../database/sql.ts";
import type { Table } from "../rule/catalog.ts";
import { type CompiledRule, type DuePredicate, joinConditions, type RowQuery } from "../rule/predicate.ts";
import type { CountOptions } from "./counts.ts";
import { buildUnprocessedRowsSql } from "./unprocessed-rows.ts";

/**
 * Counts the records that become due in each bucket between consecutive `boundaries`, excluding those that are
 * already due. Stops at `countLimit` records in total.
 */
export function countUpcoming(
  { session, now, countLimit }: CountOptions,
  predicate: DuePredicate,
  boundaries: Date[],
): Promise<number[]> {
  return countByBucket(
    session,
    boundaries,
    buildUnprocessedRowsSql(predicate, {
      ...buildUpcomingQuery(predicate, now, boundaries),
      limit: countLimit,
    }),
  );
}

/** Estimates `countUpcoming` from a sample, so that the cost does not grow with the table. */
export async function estimateUpcoming(
  { session, now }: CountOptions,
  predicate: DuePredicate,
  boundaries: Date[],
): Promise<number[]> {
  const { table } = predicate.rule;
  const planSample = table.distribution ? planShardSample : planTableSample;
  const query = buildUpcomingQuery(predicate, now, boundaries);
  const where = joinConditions([query.where, sql`not ${predicate.buildProcessedCondition()}`]);
  const { rows, weight } = await planSample(session, predicate.rule, { ...query, where });
  return (await countByBucket(session, boundaries, rows)).map((count) => count * weight);
}

function buildUpcomingQuery(predicate: DuePredicate, now: Sql, boundaries: Date[]): RowQuery {
  const start = sql`greatest(${buildMicrosecondBeforeSql(boundaries[0] as Date)}, ${now})`;
  const end = buildMicrosecondBeforeSql(boundaries.at(-1) as Date);
  const dueAt = predicate.buildDueAtSql(now);
  const { until } = predicate.rule;
  const where = joinConditions([
    predicate.buildDueIgnoringUntilCondition(end),
    // Without COALESCE the planner expects few rows between the two bounds, and sorts the table instead.
    sql`coalesce(${dueAt} > ${start}, false)`,
    until && "deadline" in until ? predicate.buildUntilCondition(dueAt) : undefined,
  ]);
  return { columns: sql`${dueAt} as due_at`, dueBy: end, dueSince: start, where };
}

async function countByBucket(session: QueryExecutor, boundaries: Date[], rows: Sql): Promise<number[]> {
  const thresholds = `{${boundaries.map((boundary) => boundary.toISOString()).join(",")}}`;
  const bucketRows = await session.query<{ bucket: number; count: number }>(sql`
    select width_bucket(due_at, ${thresholds}::timestamptz[]) - 1 as bucket, count(*)::float8 as count
    from ${rows} upcoming group by 1`);
  const counts = boundaries.slice(1).map(() => 0);
  for (const { bucket, count } of bucketRows) counts[bucket] = count;
  return counts;
}

/**
 * A constant one microsecond before `boundary`, so that a record due exactly at `boundary` is in the later bucket.
 */
function buildMicrosecondBeforeSql(boundary: Date): Sql {
  return sql`${new Date(boundary.getTime() - 1).toISOString().replace("Z", "999Z")}::timestamptz`;
}

interface TableSample {
  rows: Sql;
  /** The number of table rows that each sampled row represents. */
  weight: number;
}

interface TableSize {
  pageCount: number;
  /** The page count of the table, or of its largest partition. */
  maxPageCount: number;
  rowsPerPage: number;
}

const MAX_SAMPLED_PAGES = 1500;
const SAMPLED_ROWS_PER_PAGE = 24;
/** Under a per-tenant period, each row costs several index lookups. */
const SAMPLED_TENANT_ROWS_PER_PAGE = 6;

/**
 * Builds a stratified sample: some rows of one heap page in every `pageStep` pages, filtered by `where`. Due
 * values tend to correlate with page order, so the uneven selection of `tablesample` would produce false peaks.
 */
async function planTableSample(
  session: QueryExecutor,
  { table, period }: CompiledRule,
  { columns, where }: Pick<RowQuery, "columns" | "where">,
): Promise<TableSample> {
  const { pageCount, maxPageCount, rowsPerPage } = await readTableSize(session, table);
  const pageStep = Math.max(Math.ceil(pageCount / MAX_SAMPLED_PAGES), 1);
  const sampledRowsPerPage = period?.tenantJoin ? SAMPLED_TENANT_ROWS_PER_PAGE : SAMPLED_ROWS_PER_PAGE;
  const rowStep = Math.max(Math.floor(rowsPerPage / sampledRowsPerPage), 1);
  const ctid = table.buildColumnSql({ name: "ctid" });
  const buildPageStartSql = (page: Sql): Sql => sql`format('(%s,0)', ${page})::tid`;
  // Hash the offset, since a fixed step could alias with a periodic pattern in the data.
  const sampledPages = sql`
    select first + abs(hashint8(first) % ${pageStep}) from generate_series(0::bigint, ${maxPageCount}, ${pageStep}) first`;
  // The `case` prevents the use of the table's indexes, and skips `where` for rows outside the sample.
  const rows = sql`(
    select duesweep_row.*
    from (${sampledPages}) duesweep_pages (duesweep_page), lateral (
      select ${columns} from ${table.sql}
      where ${ctid} > ${buildPageStartSql(sql`duesweep_page`)} and ${ctid} < ${buildPageStartSql(sql`duesweep_page + 1`)}
        and case when hashtid(${ctid}) % ${rowStep} = 0 then ${where} end
      offset 0) duesweep_row)`;
  return { rows, weight: pageStep * rowStep };
}

/** Citus cannot run the lateral join of `planTableSample`, so each shard samples its own pages. */
async function planShardSample(
  session: QueryExecutor,
  { table }: CompiledRule,
  { columns, where }: Pick<RowQuery, "columns" | "where">,
): Promise<TableSample> {
  const [size] = await session.query<{ pageCount: number }>(sql`
    select (sum(citus_relation_size(relid)) / current_setting('block_size')::integer)::float8 as "pageCount"
    from (select ${table.oid}::oid::regclass union select relid from pg_partition_tree(${table.oid}::oid)) family (relid)`);
  const weight = Math.max(Math.ceil((size?.pageCount as number) / MAX_SAMPLED_PAGES), 1);
  const sample = sql`tablesample system (${literal(String(100 / weight))}) repeatable (0)`;
  return { rows: sql`(select ${columns} from ${table.sql} ${sample} where ${where})`, weight };
}

async function readTableSize(session: QueryExecutor, { oid }: Table): Promise<TableSize> {
  const [size] = await session.query<TableSize>(sql`
    with recursive family (oid) as (
      select ${oid}::oid union all select inhrelid from pg_inherits join family on inhparent = family.oid
    )
    select sum(pages)::float8 as "pageCount", max(pages)::float8 as "maxPageCount",
      coalesce(max(reltuples / nullif(greatest(relpages, 0), 0)), 0)::float8 as "rowsPerPage"
    from family join pg_class using (oid),
      lateral (select pg_relation_size(oid) / current_setting('block_size')::integer as pages) measured`);
  return size as TableSize;
}
