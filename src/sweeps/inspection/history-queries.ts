import { buildSkipScanSql } from "../../database/skip-scan.ts";
import { NOW, type QueryExecutor, type Sql, sql, textArray } from "../../database/sql.ts";
import type { HoldReason } from "../holds/hold-state.ts";
import { buildMayContainCondition } from "../key-filter.ts";
import type { Rule } from "../rule/rule.ts";

/** A session on the application's database, and the schema of duesweep's tables in it. */
export interface HistorySession {
  session: QueryExecutor;
  schema: Sql;
}

export interface PassRow {
  startedAt: Date;
  endedAt: Date;
  held: boolean;
  enqueued: number;
  handled: number;
}

export interface AcceptedRule {
  name: string;
  rule: Rule;
  isRemoved: boolean;
  /** The fingerprint of the rule that the processes last agreed on. `holdReason` and `approvedCount` refer to it. */
  agreedFingerprint: string | null;
  holdReason: HoldReason | null;
  approvedCount: number;
}

export interface SweepStatsRow {
  name: string;
  /** The number of held records, or null if the sweep is not held. */
  held: number | null;
  /** Null for a hold that version 0.1.0 stored. */
  holdId: number | null;
  /** The rule that the processes last agreed on. */
  rule: Rule | null;
  /** For a hold of a rule change, the rule that the held records are newly due against. */
  baselineRule: Rule | null;
  handled: number;
  skipped: number;
}

const CURRENT_HOUR = sql`date_trunc('hour', ${NOW}, 'UTC')`;

/** The rule that each sweep last ran under, which a held edit does not replace. */
export function readAcceptedRules({ session, schema }: HistorySession): Promise<AcceptedRule[]> {
  return session.query(sql`
    select name, coalesce(baseline_rule, accepted_rule) as rule, sweeps.rule is null as "isRemoved", fingerprint as "agreedFingerprint",
      hold_reason as "holdReason",
      (approved + case when approved_hold_ids = '{}' then 0 else (
        select count(*) from ${schema}.held_records where sweep = name and hold_id <@ approved_hold_ids
      ) end)::float8 as "approvedCount"
    from ${schema}.sweeps where accepted_rule is not null order by name`);
}

/** Reads each sweep's hold, and its counts for the current hour and the previous 23. */
export function readSweepStats(
  { session, schema }: HistorySession,
  names: string[],
): Promise<SweepStatsRow[]> {
  return session.query(sql`
    select name, held_due::float8 as held, rule, work.*,
      case when first_hold_id is not null then last_hold_id::float8 end as "holdId",
      case when hold_reason = 'rule_change' then coalesce(baseline_rule, accepted_rule) end as "baselineRule"
    from ${schema}.sweeps, lateral (
      select coalesce(sum(handled), 0)::float8 as handled, coalesce(sum(skipped), 0)::float8 as skipped
      from ${schema}.sweep_tallies where sweep = name and hour > ${CURRENT_HOUR} - interval '24 hours'
    ) work where name = any(${textArray(names)})`);
}

/** Returns up to `limit` passes for each sweep, newest first. */
export function listLastPasses(
  { session, schema }: HistorySession,
  names: string[],
  limit: number,
): Promise<(PassRow & { name: string })[]> {
  return session.query(sql`
    select name, pass.* from unnest(${textArray(names)}) input (name), lateral (
      select started_at as "startedAt", ended_at as "endedAt", held, enqueued::float8, handled::float8
      from ${schema}.passes where sweep = name order by ended_at desc limit ${limit}
    ) pass`);
}

export function listHourlyStats(
  { session, schema }: HistorySession,
  name: string,
  hourCount: number,
): Promise<{ hour: Date; handled: number; skipped: number }[]> {
  return session.query(sql`
    select hours.hour, coalesce(sum(handled), 0)::float8 as handled, coalesce(sum(skipped), 0)::float8 as skipped
    from generate_series(${CURRENT_HOUR} - ${hourCount - 1}::integer * interval '1 hour', ${CURRENT_HOUR}, '1 hour') hours (hour)
    left join ${schema}.sweep_tallies tally on tally.sweep = ${name} and tally.hour = hours.hour
    group by 1 order by 1`);
}

/** Newest first. */
export function readRuleChanges(
  { session, schema }: HistorySession,
  name: string | undefined,
  limit: number,
): Promise<{ name: string; at: Date; rule: Rule | null; before: Rule | null }[]> {
  return session.query(sql`
    select sweep as name, changed_at as at, rule, lag(rule) over (partition by sweep order by id) as before
    from ${schema}.rule_changes where ${name === undefined ? sql`true` : sql`sweep = ${name}`}
    order by id desc limit ${limit}`);
}

/** Returns the times at which pages containing `key` were handled, newest first. */
export async function findPagesWithKey(
  { session, schema }: HistorySession,
  name: string,
  key: string,
  limit: number,
): Promise<Date[]> {
  // CASE fixes the order of the tests. The filter avoids reading the keys, and the substring test parsing them.
  const pages = await session.query<{ at: Date }>(sql`
    select handled_at as at from ${schema}.handled_pages
    where sweep = ${name} and case
      when not ${buildMayContainCondition(sql`key_filter`, key)} then false
      when strpos(keys::text, ${JSON.stringify(key)}) > 0 then keys::jsonb ? ${key} end
    order by handled_at desc limit ${limit}`);
  return pages.map(({ at }) => at);
}

/** Returns the distinct sweep names in `sweep_memory`, by a skip scan of its index. */
export async function listSweepsWithMemory({ session, schema }: HistorySession): Promise<string[]> {
  const skipScan = buildSkipScanSql(
    sql`select sweep from ${schema}.sweep_memory order by sweep limit 1`,
    sql`select sweep from ${schema}.sweep_memory where sweep > found.sweep order by sweep limit 1`,
  );
  const rows = await session.query<{ name: string }>(sql`${skipScan} select sweep as name from found`);
  return rows.map(({ name }) => name);
}
