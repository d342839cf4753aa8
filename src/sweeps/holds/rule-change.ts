import { isDeepStrictEqual } from "node:util";
import type { EntryAction } from "../../config/entry.ts";
import { buildIntervalSql, type QueryExecutor, type Sql, sql } from "../../database/sql.ts";
import { toMilliseconds } from "../../schedule/duration.ts";
import { type DuePredicate, joinConditions } from "../rule/predicate.ts";
import type { Rule, SweepEntry } from "../rule/rule.ts";
import { exceedsThreshold } from "./hold-state.ts";
import { inheritMemory } from "./memory-conversion.ts";
import { isWiderDeletion } from "./wider-deletion.ts";

type RuleKeys = Rule["sweep"];

/** A rule, and its predicate. The predicate is undefined if the rule no longer fits the database. */
export interface RuleVersion {
  rule: RuleKeys;
  predicate: DuePredicate | undefined;
  work: EntryAction;
}

export interface NewlyDueCounts {
  total: number;
  /** Those whose period has changed by `ACCIDENTAL_FACTOR` or more. */
  shortened: number;
  /** Those that were due by the instant of the review. */
  reviewable: number;
}

const MIN_ACCIDENTAL_COUNT = 100;
const ACCIDENTAL_FACTOR = 10;
const MATCHING_KEYS = ["schemas", "table", "due", "where", "until", "repeat"] as const;
const ACCIDENTAL_SHARE = { percent: 50 };

/** False if no data could get the edit from `baseline` to `entry` held, so that an ordinary edit costs no scan. */
export function mayHoldEdit(baseline: Pick<Rule, "sweep" | "work">, entry: SweepEntry): boolean {
  const { onRuleChange = "auto" } = entry.sweep;
  if (onRuleChange !== "auto") return onRuleChange === "hold";
  if (changesMatching(baseline.sweep, entry.sweep) || isWiderDeletion(baseline.work, entry.work)) return true;
  const [before, after] = [baseline.sweep.offset, entry.sweep.offset];
  if (before?.period.kind !== "fixed" || after?.period.kind !== "fixed")
    return !isDeepStrictEqual(before, after);
  // The margin leaves the exact comparison to the SQL, where a year is longer than twelve months.
  const ratio = toMilliseconds(before.period.period) / toMilliseconds(after.period.period);
  return before.direction !== after.direction || Math.max(ratio, 1 / ratio) >= ACCIDENTAL_FACTOR - 1;
}

/** `exceedsShare` tells whether the newly due records are more than `share` of all rows. */
export async function requiresHold(
  baseline: Pick<Rule, "sweep">,
  { sweep }: SweepEntry,
  { total, shortened, reviewable }: NewlyDueCounts,
  exceedsShare: (share: { percent: number }) => Promise<boolean>,
): Promise<boolean> {
  // After an approval, a busy table always has a few records whose time has come since the review.
  if (sweep.onRuleChange === "hold") return reviewable > 0 || total >= MIN_ACCIDENTAL_COUNT;
  if (sweep.onRuleChange === "apply" || total < MIN_ACCIDENTAL_COUNT) return false;
  if (shortened >= MIN_ACCIDENTAL_COUNT) return true;
  return changesMatching(baseline.sweep, sweep) && exceedsShare(ACCIDENTAL_SHARE);
}

function changesMatching(before: RuleKeys, after: RuleKeys): boolean {
  return MATCHING_KEYS.some((key) => !isDeepStrictEqual(before[key], after[key]));
}

/** An edit of a sweep's rule, evaluated by `on_rule_change`. */
export class RuleChange {
  readonly #entry: SweepEntry;
  readonly #before: RuleVersion;
  readonly #after: RuleKeys;
  readonly #predicate: DuePredicate;
  /** The previous predicate, if it can be evaluated on the same rows. */
  readonly #comparable: DuePredicate | undefined;
  /** Whether the action now does more to a record. Every due record then counts as newly due, and as shortened. */
  readonly #widensDeletion: boolean;

  constructor(before: RuleVersion, entry: SweepEntry, predicate: DuePredicate) {
    const { sweep: after, work } = entry;
    this.#widensDeletion = isWiderDeletion(before.work, work);
    this.#entry = entry;
    this.#before = before;
    this.#after = after;
    this.#predicate = inheritMemory(predicate, before.predicate);
    this.#comparable =
      before.predicate?.rule.table.oid === predicate.rule.table.oid ? before.predicate : undefined;
  }

  get mayBeHeld(): boolean {
    return mayHoldEdit({ sweep: this.#before.rule, work: this.#before.work }, this.#entry);
  }

  /**
   * A query for the records that only the new rule makes due at `now`: `key`, and the booleans `shortened`
   * and `reviewable` of `NewlyDueCounts`.
   */
  buildNewlyDueSql(now: Sql, reviewedAt: Sql = now): Sql {
    const predicate = this.#predicate;
    const previous = this.#widensDeletion ? undefined : this.#comparable;
    return predicate.buildRowsSql({
      columns: sql`${predicate.rule.key.text} as key, ${this.#buildShortenedCondition()} as shortened,
        ${predicate.buildDueAtSql(reviewedAt)} <= ${reviewedAt} as reviewable`,
      dueBy: now,
      where: joinConditions([
        predicate.buildDueCondition(now),
        previous && sql`not ${previous.buildRecheckCondition(now)}`,
      ]),
    });
  }

  /** A query for `NewlyDueCounts`. `limit` is a LIMIT clause, or empty. `isShortened` replaces the column `shortened`. */
  buildNewlyDueCountsSql(now: Sql, limit: Sql, isShortened: Sql = sql`shortened`): Sql {
    return sql`
      select count(*)::float8 as total, count(*) filter (where ${isShortened})::float8 as shortened,
        count(*) filter (where reviewable)::float8 as reviewable
      from (select * from (${this.buildNewlyDueSql(now)}) due ${limit}) counted`;
  }

  requiresHold(session: QueryExecutor, counts: NewlyDueCounts): Promise<boolean> {
    return requiresHold({ sweep: this.#before.rule }, this.#entry, counts, (share) =>
      exceedsThreshold(session, this.#predicate.rule.table, counts.total, share),
    );
  }

  #buildShortenedCondition(): Sql {
    const [before, after] = [this.#before.rule.offset, this.#after.offset];
    if (this.#widensDeletion) return sql`true`;
    if (isDeepStrictEqual(before, after)) return sql`false`;
    if (!before) return after?.direction === "before" ? sql`true` : sql`false`;
    if (before.direction !== after?.direction) return before.direction === "after" ? sql`true` : sql`false`;
    const previous =
      before.period.kind === "fixed"
        ? buildIntervalSql(before.period.period)
        : this.#comparable?.rule.period?.interval;
    // A period from data that can no longer be evaluated may have been of any length.
    if (!previous) return sql`true`;
    const seconds = [previous, this.#predicate.rule.period?.interval].map(
      (interval) => sql`extract(epoch from ${interval})`,
    );
    // A longer "before" brings records forward as a shorter "after" does. A null period meant "never".
    const [longer, shorter] = before.direction === "after" ? seconds : seconds.toReversed();
    return sql`(${shorter} * ${ACCIDENTAL_FACTOR}::integer <= ${longer}) is not false`;
  }
}
