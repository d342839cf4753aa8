import type { Database } from "../../database/database.ts";
import { buildSkipScanSql } from "../../database/skip-scan.ts";
import { NOW, type Sql, sql, textArray } from "../../database/sql.ts";
import { buildReadyLanesSql } from "../../queue/store/job-sql.ts";
import type { LiveState } from "../types.ts";

/**
 * A range of one partial index on `live_jobs`. No index covers every live job by state, because each additional
 * index slows the queue, so reads of many jobs combine these ranges. A partition is the part of a range that has
 * one value of the index's leading columns. Its SQL alias is `line`.
 */
export interface IndexRange {
  /** The state of the range's unclaimed jobs. */
  state: LiveState;
  /** Implies the index's predicate. */
  condition: Sql;
  /** The index's sort order within a partition. */
  order: Sql;
  /** Selects one `(queue, lane)` row for each partition. Null matches any value. */
  buildPartitionsSql(database: Database): Sql;
  /** Matches the jobs of the partition `line`. */
  partitionCondition: Sql;
}

const MIN_PARTITION_LIMIT = 200;
const SINGLE_PARTITION = {
  buildPartitionsSql: () => sql`(select null::text as queue, null::text as lane)`,
  partitionCondition: sql`true`,
};

export const READY_RANGE: IndexRange = {
  state: "ready",
  condition: sql`stage = 'ready'`,
  order: sql`priority, id`,
  buildPartitionsSql: buildReadyLanesSql,
  partitionCondition: sql`queue = line.queue and lane = line.lane`,
};

export const INDEX_RANGES: IndexRange[] = [
  READY_RANGE,
  {
    state: "ready",
    condition: sql`stage = 'scheduled' and run_at <= ${NOW}`,
    order: sql`run_at`,
    ...SINGLE_PARTITION,
  },
  {
    state: "scheduled",
    condition: sql`stage = 'scheduled' and run_at > ${NOW}`,
    order: sql`run_at`,
    ...SINGLE_PARTITION,
  },
  {
    state: "blocked",
    condition: sql`stage = 'awaiting_slot' and slot_key is not null`,
    order: sql`slot_key`,
    ...SINGLE_PARTITION,
  },
  {
    state: "blocked",
    condition: sql`stage = 'awaiting_rate' and rate_key is not null`,
    order: sql`rate_key`,
    ...SINGLE_PARTITION,
  },
  createPerLaneRange("blocked", sql`stage = 'awaiting_batch'`),
  createPerLaneRange("failed", sql`stage = 'failed_for_now'`),
  createPerLaneRange("failed", sql`stage = 'failed'`),
];

/** The jobs in `lanes` that have a unique key, which includes every record job. */
export function createUniqueKeyRange(lanes: string[]): IndexRange {
  return {
    state: "ready",
    condition: sql`unique_key is not null and stage <> 'failed'`,
    order: sql`unique_key`,
    buildPartitionsSql: () => sql`(select null::text as queue, unnest(${textArray(lanes)}) as lane)`,
    partitionCondition: sql`lane = line.lane`,
  };
}

/**
 * Selects from the first jobs of each partition (`job`), with the partition (`line`) and its row limit
 * (`share.size`). Large partitions divide `countLimit` among them, so that small ones are always counted in full,
 * however many or large the others are.
 */
export function buildPartitionHeadsSql(
  database: Database,
  range: IndexRange,
  countLimit: number,
  columns: Sql,
  select: Sql,
): Sql {
  const minLimit = Math.min(MIN_PARTITION_LIMIT, countLimit);
  const orderedJobs = sql`from ${database.schema}.live_jobs where ${range.condition} and ${range.partitionCondition} order by ${range.order}`;
  return sql`
    with line as materialized (select * from ${range.buildPartitionsSql(database)} lines), share as materialized (
      select greatest(${countLimit}::bigint / greatest(count(*), 1), ${minLimit}) as size
      from line, lateral (select ${orderedJobs} offset ${minLimit - 1} limit 1) long
    )
    select ${select} from share, line, lateral (select ${columns} ${orderedJobs} limit share.size) job`;
}

function createPerLaneRange(state: LiveState, condition: Sql): IndexRange {
  const buildPartitionsSql = ({ schema }: Database): Sql =>
    sql`(${buildSkipScanSql(
      sql`select lane from ${schema}.live_jobs where ${condition} order by lane limit 1`,
      sql`select lane from ${schema}.live_jobs where ${condition} and lane > found.lane order by lane limit 1`,
    )} select null::text as queue, lane from found)`;
  return { state, condition, order: sql`id`, buildPartitionsSql, partitionCondition: sql`lane = line.lane` };
}
