// The due and expired counts of `status` and `forecast`. Under `repeat: once` a processed record stays among the due
// rows, so an exact count would look up every record that the sweep has ever processed.

import { sql } from "../../database/sql.ts";
import type { DuePredicate, RowQuery } from "../rule/predicate.ts";
import { buildFirstRowsSql, type CountOptions, countDue, countRows } from "./counts.ts";
import { buildDueRowQuery } from "./unprocessed-rows.ts";

export interface BacklogOptions extends CountOptions {
  /** The number of rows that a count looks up in `sweep_memory`. */
  lookupLimit: number;
}

export interface BacklogCount {
  count: number;
  /** Whether `count` is only a lower bound. */
  isCapped: boolean;
}

export interface DueCount extends BacklogCount {
  /** The seconds since the oldest counted record became due. */
  lag: number;
  /** Whether an older record may be due. */
  isLagCapped: boolean;
}

interface RowRange extends Pick<RowQuery, "dueBy" | "where"> {
  limit: number;
  newestFirst: boolean;
}

interface RangeCount {
  count: number;
  lag: number;
  /** Whether there may be rows beyond the range's limit. */
  isPartial: boolean;
}

/** Enough to find the start of a backlog, or the failed and backdated records among the oldest. */
const OLDEST_ROW_COUNT = 1000;

/** Under `repeat: once` with more than `lookupLimit` rows, counts the oldest and the newest. */
export async function countDueBacklog(options: BacklogOptions, predicate: DuePredicate): Promise<DueCount> {
  const { now, countLimit, lookupLimit } = options;
  // With per-row periods, the row with the oldest due value is not necessarily the first to have fallen due.
  const hasRowPeriods = predicate.rule.period?.isFromData ?? false;
  if (predicate.rule.repeat !== "once") {
    const { count, lag } = await countDue(options, predicate);
    const isCapped = count >= countLimit;
    return { count, isCapped, lag, isLagCapped: isCapped && hasRowPeriods };
  }
  const query = buildDueRowQuery(predicate, now);
  const countRange = (limit: number, newestFirst: boolean): Promise<RangeCount> =>
    countUnprocessed(options, predicate, { ...query, limit, newestFirst });
  const oldest = await countRange(OLDEST_ROW_COUNT, false);
  let newest = oldest.isPartial ? await countRange(lookupLimit, true) : oldest;
  // The rows are mostly unprocessed, so more lookups raise the count.
  if (newest.isPartial && countLimit > lookupLimit && newest.count * 2 > lookupLimit)
    newest = await countRange(countLimit, true);
  // The two ranges may overlap.
  const count = Math.max(oldest.count, newest.count);
  return {
    ...capCount({ ...newest, count }, countLimit),
    lag: Math.max(oldest.lag, newest.lag),
    isLagCapped: newest.isPartial && (hasRowPeriods || oldest.count === 0),
  };
}

/** Counts the records that would be due, but whose `until` has passed. Past `lookupLimit`, counts the newest. */
export async function countExpired(options: BacklogOptions, predicate: DuePredicate): Promise<BacklogCount> {
  const { session, now, countLimit } = options;
  if (!predicate.rule.until) return { count: 0, isCapped: false };
  const query = predicate.buildExpiredRowQuery(now);
  if (predicate.rule.repeat === "once") {
    const range = { ...query, limit: options.lookupLimit, newestFirst: true };
    return capCount(await countUnprocessed(options, predicate, range), countLimit);
  }
  const rows = buildFirstRowsSql(predicate, { ...query, columns: sql`1`, limit: countLimit });
  const count = await countRows(session, rows);
  return { count, isCapped: count >= countLimit };
}

function capCount({ count, isPartial }: RangeCount, countLimit: number): BacklogCount {
  return { count: Math.min(count, countLimit), isCapped: isPartial || count >= countLimit };
}

/** Of the first `range.limit` rows, counts those that `sweep_memory` does not record as processed. */
async function countUnprocessed(
  { session, now }: CountOptions,
  predicate: DuePredicate,
  range: RowRange,
): Promise<RangeCount> {
  const columns = sql`${predicate.buildDueAtSql(now)} as duesweep_due_at,
    ${predicate.rule.key.text} as duesweep_row_key, ${predicate.mark} as duesweep_row_mark`;
  const operands = { key: sql`duesweep_row_key`, mark: sql`duesweep_row_mark`, rowVersion: sql`null` };
  const [row] = await session.query<{ rowCount: number; count: number; lag: number }>(sql`
    select count(*)::float8 as "rowCount", count(*) filter (where not is_processed)::float8 as count,
      coalesce(extract(epoch from ${now} - min(due_at) filter (where not is_processed and isfinite(due_at))), 0)::float8 as lag
    from (
      select duesweep_due_at as due_at, ${predicate.buildProcessedCondition(undefined, { operands })} as is_processed
      from ${buildFirstRowsSql(predicate, { columns, ...range })} candidates offset 0) checked`);
  const { rowCount = 0, count = 0, lag = 0 } = row ?? {};
  return { count, lag, isPartial: rowCount >= range.limit };
}
