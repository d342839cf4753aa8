import { isDeepStrictEqual } from "node:util";
import type { SweepConfig } from "../../config/entry.ts";
import { json, type QueryExecutor, type Sql, sql } from "../../database/sql.ts";
import type { CompiledSweep, SweepDefinition } from "../compiled-sweep.ts";
import { InactiveRuleError } from "../record/record-transactions.ts";
import type { Table } from "../rule/catalog.ts";
import { type Rule, toFingerprintedRule } from "../rule/rule.ts";

export type HoldReason = "hold_above" | "rule_change";

/** A sweep's row in `sweeps`, as far as it concerns holds. */
export interface HoldState {
  inForce: boolean;
  /** Whether the agreed rule is `acceptedRule`. */
  isAccepted: boolean;
  acceptedRule: Rule | null;
  /** The rule before an approved edit, while records outside that approval are held. */
  baselineRule: Rule | null;
  /** The names of the key columns under which the memory was written. Null before the first review. */
  memoryKey: string[] | null;
  /** The number of held records. Null if the sweep is not held. */
  heldCount: number | null;
  /** Null also for a hold that version 0.1.0 stored, which has a count and no keys. */
  holdReason: HoldReason | null;
  /** When the latest hold began. */
  heldAt: string | null;
  lastHoldId: number;
  /** An `int8multirange` as text. Null if nothing is approved. */
  approvedHoldIds: string | null;
  /** The number of approved records, for an approval of a hold that has no keys. */
  approvedCount: number;
  /** Whether any keys are stored, including those of a hold that was lifted. */
  hasHeldRecords: boolean;
}

export interface Hold {
  reason: HoldReason;
  count: number;
  /** The id that covers the records counted. */
  id: number;
}

/** Throws `InactiveRuleError` unless the processes last agreed on the rule of `sweep`. */
export async function readHoldState(
  session: QueryExecutor,
  schema: Sql,
  sweep: SweepDefinition,
  lockClause: Sql = sql``,
): Promise<HoldState> {
  const [state] = await session.query<HoldState>(sql`
    select in_force as "inForce", (fingerprint = accepted_fingerprint) is true as "isAccepted",
      accepted_rule as "acceptedRule", baseline_rule as "baselineRule", memory_key as "memoryKey",
      held_due::float8 as "heldCount",
      hold_reason as "holdReason", to_json(held_at) as "heldAt", last_hold_id::float8 as "lastHoldId",
      nullif(approved_hold_ids, '{}')::text as "approvedHoldIds", approved::float8 as "approvedCount",
      (select min(key) from ${schema}.held_records where sweep = ${sweep.name}) is not null as "hasHeldRecords"
    from ${schema}.sweeps where ${buildRowCondition(sweep)} ${lockClause}`);
  if (!state) throw new InactiveRuleError();
  return state;
}

/** Opens a hold, updates the open one or, if `hold` is undefined, lifts it. */
export async function writeHold(
  session: QueryExecutor,
  schema: Sql,
  sweep: SweepDefinition,
  hold: Hold | undefined,
  timestamp: string,
): Promise<void> {
  const isOpen = sql`hold_reason = ${hold?.reason}`;
  const assignments = hold
    ? sql`held_due = ${hold.count}, hold_reason = ${hold.reason}, last_hold_id = ${hold.id},
        held_at = case when ${isOpen} then held_at else ${timestamp} end,
        first_hold_id = case when ${isOpen} then first_hold_id else ${hold.id} end,
        first_held_due = case when ${isOpen} then first_held_due else ${hold.count} end`
    : sql`held_due = null`;
  await session.query(sql`update ${schema}.sweeps set ${assignments} where ${buildRowCondition(sweep)}`);
}

/** Makes the rule of `sweep` the accepted one. The next reconciliation puts it in force. */
export async function acceptRule(
  session: QueryExecutor,
  schema: Sql,
  sweep: SweepDefinition,
  baselineRule: Rule | undefined,
): Promise<void> {
  await session.query(sql`
    update ${schema}.sweeps set
      accepted_fingerprint = fingerprint, accepted_rule = ${json(toFingerprintedRule(sweep.entry).rule)},
      baseline_rule = ${baselineRule ? json(baselineRule) : null}
    where ${buildRowCondition(sweep)}`);
}

export async function writeMemoryKey(
  session: QueryExecutor,
  schema: Sql,
  sweep: SweepDefinition,
  columnNames: string[],
): Promise<void> {
  await session.query(
    sql`update ${schema}.sweeps set memory_key = ${json(columnNames)} where ${buildRowCondition(sweep)}`,
  );
}

/** The key's column names, if they must replace `memoryKey`. A migration can change the key under an unchanged rule. */
export function findOutdatedMemoryKey(
  { entry, predicate }: CompiledSweep,
  { memoryKey }: HoldState,
): string[] | undefined {
  const columnNames = predicate.rule.key.columns.map(({ name }) => name);
  return entry.sweep.repeat === "once" && !isDeepStrictEqual(memoryKey, columnNames)
    ? columnNames
    : undefined;
}

/** Includes the fingerprint, so that a process with an outdated rule cannot write to the current one's hold. */
export function buildRowCondition({ name, fingerprint }: SweepDefinition): Sql {
  return sql`name = ${name} and fingerprint = ${fingerprint}`;
}

/** Whether `count` rows of `table` are more than `threshold`. */
export async function exceedsThreshold(
  session: QueryExecutor,
  table: Table,
  count: number,
  threshold: NonNullable<SweepConfig["holdAbove"]>,
): Promise<boolean> {
  if ("count" in threshold) return count > threshold.count;
  if (count <= 0) return false;
  // The table is counted only up to the size at which `count` would be within the percentage.
  const minRowCount = Math.ceil((count * 100) / threshold.percent);
  const [row] = await session.query<{ exceeds: boolean }>(sql`
    select count(*) < ${minRowCount} as exceeds from (select 1 from ${table.sql} limit ${minRowCount}) counted`);
  return row?.exceeds as boolean;
}
