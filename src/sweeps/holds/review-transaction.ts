import { isDeepStrictEqual } from "node:util";
import type { Connection } from "../../database/connection.ts";
import type { Database } from "../../database/database.ts";
import { buildAdvisoryLockSql, fetchPages, type Sql, sql } from "../../database/sql.ts";
import { formatRecordLane } from "../../queue/lanes.ts";
import type { LaneStore } from "../../queue/store/lane-store.ts";
import type { SweepDefinition } from "../compiled-sweep.ts";
import { CONFIGURE_SCAN } from "../locks/lock-timeout.ts";
import type { Cutoff } from "../pass/due-key-scanner.ts";
import { isKeyDigest, toIndexKey } from "../rule/index-key.ts";
import type { Rule } from "../rule/rule.ts";
import { HeldRecords } from "./held-records.ts";
import {
  acceptRule,
  buildRowCondition,
  type Hold,
  type HoldReason,
  type HoldState,
  readHoldState,
  writeHold,
  writeMemoryKey,
} from "./hold-state.ts";
import {
  countDueRows,
  type DueRow,
  type DueRowPages,
  type ReviewedRecords,
  type ReviewTimes,
} from "./reviewed-records.ts";
import type { NewlyDueCounts } from "./rule-change.ts";

export interface ReviewInput {
  appDatabase: Database;
  laneStore: LaneStore;
  sweep: SweepDefinition;
  cutoff: Cutoff;
  state: HoldState;
  /** Null if the rule is accepted and none of its records is held for the edit. */
  baselineRule: Rule | null;
}

/** Which records a pass may take. */
export interface ReviewResult {
  /** `baselineRule` is given for a hold of a rule change. */
  hold: (Hold & { baselineRule?: Rule }) | undefined;
  /** An `int8multirange` as text. Null if nothing is approved. */
  approvedHoldIds: string | null;
  /** The number of records without an approval that may be taken. */
  maxUnapproved: number;
}

/** An approval or another review has changed the sweep's `HoldState` since it was read. */
export class StaleStateError extends Error {}

/**
 * After a second approval, records whose time has come since are not counted. On a busy table they would hold the
 * sweep again each time.
 */
export function getReviewTimes(state: HoldState, cutoff: Cutoff): ReviewTimes {
  const [now, reviewedAt] = [sql`${cutoff.timestamp}::timestamptz`, sql`${state.heldAt}::timestamptz`];
  if (state.isAccepted && state.holdReason === null) return [reviewedAt, reviewedAt];
  return [now, state.approvedHoldIds ? reviewedAt : now];
}

/** One review of a sweep. A hold, its keys and the acceptance of a rule commit together. */
export class ReviewTransaction {
  readonly #connection: Connection;
  readonly #input: ReviewInput;
  readonly #schema: Sql;
  readonly #sweep: SweepDefinition;
  readonly #state: HoldState;
  readonly #heldRecords: HeldRecords;
  readonly #records: ReviewedRecords;

  constructor(connection: Connection, input: ReviewInput, records: ReviewedRecords) {
    this.#records = records;
    this.#connection = connection;
    this.#input = input;
    this.#schema = input.appDatabase.schema;
    this.#sweep = input.sweep;
    this.#state = input.state;
    this.#heldRecords = new HeldRecords(
      connection,
      this.#schema,
      input.sweep.name,
      input.state.approvedHoldIds,
    );
  }

  /** Undefined if the review must be repeated, because this transaction has changed what is approved. */
  async run(): Promise<ReviewResult | undefined> {
    const { appDatabase, baselineRule, cutoff } = this.#input;
    const { approvedHoldIds, isAccepted, heldCount, hasHeldRecords } = this.#state;
    await this.#connection.batch([
      buildAdvisoryLockSql(appDatabase, `review ${this.#sweep.name}`),
      CONFIGURE_SCAN,
    ]);
    await this.#assertStateUnchanged();
    if (this.#state.approvedCount > 0) {
      await this.#convertCountApproval();
      return undefined;
    }

    // Under an accepted rule the memory is converted first, so that processed records do not count as due.
    if (isAccepted) await this.#records.convertMemory();
    const editHold = await this.#reviewEdit();
    // An approval accepts the rule even if further records are held, so that the approved ones are handled.
    const accepts = baselineRule !== null && (!editHold || approvedHoldIds !== null);
    if (accepts && !isAccepted) await this.#records.convertMemory();
    const { hold, maxUnapproved } = editHold
      ? { hold: editHold, maxUnapproved: 0 }
      : await this.#reviewDueCount();
    if (!hold && hasHeldRecords) await this.#heldRecords.deleteUnapproved();

    const memoryKey = isAccepted || accepts ? this.#records.outdatedMemoryKey : undefined;
    if (accepts || hold || heldCount !== null || memoryKey) {
      await this.#assertStateUnchanged(sql`for update`);
      if (memoryKey) await writeMemoryKey(this.#connection, this.#schema, this.#sweep, memoryKey);
      await writeHold(this.#connection, this.#schema, this.#sweep, hold, cutoff.timestamp);
      if (accepts) await acceptRule(this.#connection, this.#schema, this.#sweep, editHold?.baselineRule);
    }
    return { hold, approvedHoldIds, maxUnapproved };
  }

  async #reviewEdit(): Promise<ReviewResult["hold"]> {
    const { baselineRule, cutoff } = this.#input;
    const { holdReason, isAccepted } = this.#state;
    if (!baselineRule || this.#sweep.entry.sweep.onRuleChange === "apply") return undefined;
    // Under an accepted rule, records that have jobs have passed an earlier review.
    const scanNewlyDue = (): DueRowPages =>
      this.#records.scanNewlyDue(getReviewTimes(this.#state, cutoff), !isAccepted);
    // A held edit stays held when its count falls, or a typo would become the baseline without an approval.
    const isHeld =
      (holdReason === "rule_change" && !isAccepted) ||
      (await this.#records.requiresEditHold(() => this.#count(scanNewlyDue())));
    if (!isHeld) return undefined;
    return { ...(await this.#storeHold("rule_change", scanNewlyDue())), baselineRule };
  }

  async #reviewDueCount(): Promise<Pick<ReviewResult, "hold" | "maxUnapproved">> {
    const { holdAbove } = this.#sweep.entry.sweep;
    if (!holdAbove) return { hold: undefined, maxUnapproved: Number.POSITIVE_INFINITY };
    const scanDue = (): DueRowPages => this.#records.scanDue(this.#input.cutoff, false);
    const { total } = await this.#count(scanDue());
    // Taking no more than were counted keeps a surge in mid-pass from getting past `hold_above`.
    if (!(await this.#records.exceedsThreshold(total, holdAbove)))
      return { hold: undefined, maxUnapproved: total };
    return { hold: await this.#storeHold("hold_above", scanDue()), maxUnapproved: 0 };
  }

  async #storeHold(reason: HoldReason, pages: DueRowPages): Promise<Hold> {
    const { holdReason, lastHoldId, isAccepted, approvedHoldIds } = this.#state;
    const isNewHold = holdReason !== reason;
    const includesQueued = reason === "rule_change" && !isAccepted;
    if (isNewHold) await this.#heldRecords.deleteUnapproved();
    let [count, addedCount] = [0, 0];
    for await (const rows of this.#heldRecords.filterUnapproved(pages)) {
      const keys = rows.map(({ key }) => key);
      count += keys.length;
      addedCount += await this.#heldRecords.add(keys, lastHoldId + 1);
      // The approval is about to put the rule in force, and these records' jobs would then run.
      if (includesQueued && approvedHoldIds)
        await this.#input.laneStore.skipJobsByKey(formatRecordLane(this.#sweep.name), keys.map(toIndexKey));
    }
    if (!isNewHold && (await this.#heldRecords.countUnapproved()) > count) await this.#deleteNoLongerDue();
    return { reason, count, id: isNewHold || addedCount > 0 ? lastHoldId + 1 : lastHoldId };
  }

  /** Otherwise an approval would cover records that its review did not show, if they became due again. */
  async #deleteNoLongerDue(): Promise<void> {
    for await (const rows of fetchPages<DueRow>(
      this.#connection,
      this.#heldRecords.buildUnapprovedKeysSql(),
    )) {
      const keys = rows.map(({ key }) => key);
      // A digest identifies no row, so it is deleted too. The next review stores it again if its record is due.
      const dueKeys = await this.#records.findDueKeys(keys.filter((key) => !isKeyDigest(key)));
      await this.#heldRecords.delete([...new Set(keys).difference(dueKeys)]);
    }
  }

  #count(pages: DueRowPages): Promise<NewlyDueCounts> {
    return countDueRows(this.#heldRecords.filterUnapproved(pages));
  }

  /**
   * A hold that version 0.1.0 stored has no keys, so its approval is a count. It covers the records that were
   * due at the last held pass, unless they are more than that count.
   */
  async #convertCountApproval(): Promise<void> {
    const { approvedCount, lastHoldId } = this.#state;
    const holdId = lastHoldId + 1;
    const [pass] = await this.#connection.query<{ timestamp: string | null }>(sql`
      select to_json(max(started_at)) as timestamp from ${this.#schema}.passes
      where sweep = ${this.#sweep.name} and held`);
    const cutoff = pass?.timestamp && { ...this.#input.cutoff, timestamp: pass.timestamp };
    await this.#heldRecords.deleteUnapproved();
    if (
      cutoff &&
      (await this.#count(this.#records.scanDue(cutoff, !this.#state.isAccepted))).total <= approvedCount
    )
      await this.#storeHold("hold_above", this.#records.scanDue(cutoff, false));
    await this.#connection.query(sql`
      update ${this.#schema}.sweeps set approved = 0, held_due = null, last_hold_id = ${holdId},
        approved_hold_ids = approved_hold_ids + int8multirange(int8range(${holdId}, ${holdId}, '[]'))
      where ${buildRowCondition(this.#sweep)}`);
  }

  async #assertStateUnchanged(lockClause?: Sql): Promise<void> {
    const current = await readHoldState(this.#connection, this.#schema, this.#sweep, lockClause);
    // This transaction's own writes change `hasHeldRecords`.
    const { hasHeldRecords } = this.#state;
    if (!isDeepStrictEqual({ ...current, hasHeldRecords }, this.#state)) throw new StaleStateError();
  }
}
