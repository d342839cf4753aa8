// Holds are evaluated on the sum of all schemas. One transaction could not lock the tables of thousands of schemas, so
// each is read in a transaction of its own, and the keys are kept in memory for the one that stores the hold.

import type { SweepConfig } from "../../config/entry.ts";
import type { Connection } from "../../database/connection.ts";
import { ignoreConfigError } from "../../errors.ts";
import { HeldRecords } from "../holds/held-records.ts";
import { findOutdatedMemoryKey, type HoldState, readHoldState, writeMemoryKey } from "../holds/hold-state.ts";
import { convertMemory } from "../holds/memory-conversion.ts";
import { removesProtection } from "../holds/removed-protection.ts";
import {
  compileStoredRule,
  findMemoryPredicate,
  isFirstEditReview,
  type ReviewRequest,
  UNRESTRICTED,
} from "../holds/review.ts";
import {
  getReviewTimes,
  type ReviewInput,
  type ReviewResult,
  ReviewTransaction,
  StaleStateError,
} from "../holds/review-transaction.ts";
import { countDueRows, type DueRow, type ReviewedRecords, TableRecords } from "../holds/reviewed-records.ts";
import { mayHoldEdit, type NewlyDueCounts, RuleChange, requiresHold } from "../holds/rule-change.ts";
import { listChangedProtections } from "../holds/wider-deletion.ts";
import { isRowError } from "../invalid-rows/row-error.ts";
import { CONFIGURE_SCAN, createScanSession, isLockTimeout } from "../locks/lock-timeout.ts";
import { InactiveRuleError } from "../record/record-transactions.ts";
import { inspectTable, splitTableName } from "../rule/catalog.ts";
import { CatalogMismatchError } from "../rule/catalog-mismatch.ts";
import type { DuePredicate } from "../rule/predicate.ts";
import { listSchemas, type TenantSchema } from "./discovery.ts";
import type { PassMember, PassMembers } from "./pass-members.ts";
import { SchemaReader } from "./schema-reader.ts";

type SchemaReviewRequest = Pick<ReviewRequest, "queueDatabase" | "laneStore" | "otherLanes">;
type SchemaReviewInput = ReviewInput & SchemaReviewRequest & Pick<ReviewRequest, "throwIfAborted">;

/** An edit that may be an accident cannot be evaluated while a schema is locked. The review must be repeated. */
export class LockedSchemaError extends Error {}

/** `reviewSweep` for an entry with `schemas`. The pass may select records only in `members.dueSchemas`. */
export async function reviewSchemas(
  request: SchemaReviewRequest,
  members: PassMembers,
): Promise<ReviewResult> {
  const { appDatabase, schemaSweeps, cutoff, throwIfAborted } = members.options;
  const sweep = schemaSweeps.definition;
  for (;;) {
    const state = await readHoldState(appDatabase.longRunningPool, appDatabase.schema, sweep);
    if (await excludeChangedKeys(state, members)) continue;
    const baselineRule = state.baselineRule ?? (state.isAccepted ? null : state.acceptedRule);
    if (!baselineRule && !sweep.entry.sweep.holdAbove && !state.hasHeldRecords) return UNRESTRICTED;
    const input = { ...request, appDatabase, sweep, cutoff, state, baselineRule, throwIfAborted };
    const records = new SchemaRecords(input, members);
    await records.collect();
    try {
      const result = await appDatabase.longRunningPool.transaction(async (connection) =>
        appDatabase.runInTransactionContext(connection.client, () =>
          new ReviewTransaction(connection, input, records.bindTo(connection)).run(),
        ),
      );
      if (result) return result;
    } catch (error) {
      if (!(error instanceof StaleStateError)) throw error;
    }
  }
}

/**
 * Under `repeat: once`, excludes each schema whose primary key differs from the columns under which records are
 * remembered, since all of them would be handled again. Returns true if it has stored those columns first.
 */
async function excludeChangedKeys(state: HoldState, members: PassMembers): Promise<boolean> {
  const { appDatabase, schemaSweeps } = members.options;
  const { repeat, key } = schemaSweeps.definition.entry.sweep;
  // An edit that changes `key` converts the memory instead.
  if (repeat !== "once" || key || state.acceptedRule?.sweep.key) return false;
  for (const schema of members.dueSchemas) {
    const hasStoredKey = await members.runInSchema(schema, async ({ sweep }) => {
      const columnNames = findOutdatedMemoryKey(sweep, state);
      if (!columnNames) return false;
      if (state.memoryKey) {
        throw new CatalogMismatchError(
          `Its primary key is (${columnNames.join(", ")}), but "repeat: once" remembers records by ` +
            `(${state.memoryKey.join(", ")}). Name the columns to use in "key".`,
        );
      }
      await writeMemoryKey(appDatabase.longRunningPool, appDatabase.schema, sweep, columnNames);
      return true;
    });
    if (hasStoredKey) return true;
  }
  return false;
}

/** Whether `extrapolateCounts` includes `schema`. A review waits for a locked one instead. */
export function countsInEstimate({ hasSweptTable, problem }: TenantSchema): boolean {
  return hasSweptTable && problem?.kind !== "locked";
}

/** Scales `counts` from `reviewedCount` schemas to `schemaCount`, so that a rollout cannot hide an edit's effect. */
export function extrapolateCounts(
  counts: NewlyDueCounts,
  reviewedCount: number,
  schemaCount: number,
): NewlyDueCounts {
  const scale = (count: number): number => Math.ceil((count * schemaCount) / Math.max(reviewedCount, 1));
  return { ...counts, total: scale(counts.total), shortened: scale(counts.shortened) };
}

class SchemaRecords {
  readonly #input: SchemaReviewInput;
  readonly #members: PassMembers;
  readonly #duePages: DueRow[][] = [];
  readonly #newlyDuePages: DueRow[][] = [];
  readonly #conversions: { member: PassMember; previous: DuePredicate }[] = [];
  #requiresEditHold = false;
  #exceedsHoldAbove = false;

  constructor(input: SchemaReviewInput, members: PassMembers) {
    this.#input = input;
    this.#members = members;
  }

  /** Reads all that the review's transaction needs from the schemas. */
  async collect(): Promise<void> {
    const { appDatabase, sweep, state, baselineRule, throwIfAborted } = this.#input;
    const members = this.#members;
    const reader = new SchemaReader(appDatabase, { pool: "longRunningPool", throwIfAborted });
    const evaluatesEdit = baselineRule !== null && mayHoldEdit(baselineRule, sweep.entry);
    if (baselineRule && (evaluatesEdit || state.holdReason === "rule_change")) {
      const { schemas: source } = baselineRule.sweep;
      const baseline = source && (await ignoreConfigError(listSchemas(appDatabase, reader.session, source)));
      const baselineNames = new Set(baseline?.names);
      for (const schema of members.dueSchemas)
        await members.runInSchema(schema, (member) =>
          this.#collectNewlyDue(member, baselineNames.has(schema.name)),
        );
    }
    const convertsMemory = await this.#collectConversions();
    if (sweep.entry.sweep.holdAbove) {
      for (const schema of members.dueSchemas) {
        const pages = await members.runInSchema(schema, (member) =>
          this.#readPages(member, undefined, (records) => records.scanDue(this.#input.cutoff, false)),
        );
        this.#duePages.push(...(pages ?? []));
      }
    }
    await this.#evaluateCounts(reader, evaluatesEdit);
    this.#requiresEditHold ||= await this.#removesProtection();
    const needsAllSchemas = this.#requiresEditHold
      ? convertsMemory && state.approvedHoldIds !== null
      : evaluatesEdit || convertsMemory;
    if (needsAllSchemas && members.hasLockedSchema) throw new LockedSchemaError();
  }

  bindTo(connection: Connection): ReviewedRecords {
    const keys = new Set([...this.#duePages, ...this.#newlyDuePages].flat().map(({ key }) => key));
    return {
      outdatedMemoryKey: this.#conversions[0]?.member.sweep.predicate.rule.key.columns.map(
        ({ name }) => name,
      ),
      scanDue: () => this.#duePages,
      scanNewlyDue: () => this.#newlyDuePages,
      findDueKeys: async (candidates) => new Set(candidates.filter((key) => keys.has(key))),
      requiresEditHold: async () => this.#requiresEditHold,
      exceedsThreshold: async () => this.#exceedsHoldAbove,
      convertMemory: async () => {
        for (const { member, previous } of this.#conversions) {
          await connection.batch(member.database.scope ? [member.database.scope.setSearchPath] : []);
          await convertMemory(connection, member.sweep.predicate, previous);
        }
      },
    };
  }

  /** The percentages need the tables, which the review's transaction must not wait for a second connection to read. */
  async #evaluateCounts(reader: SchemaReader, evaluatesEdit: boolean): Promise<void> {
    const { appDatabase, sweep, state, baselineRule } = this.#input;
    const { schemas, problems } = this.#members;
    const reviewedSchemas = schemas.filter(({ name }) => !problems.has(name));
    const { table, holdAbove } = sweep.entry.sweep;
    const exceedsThreshold = (
      count: number,
      threshold: NonNullable<SweepConfig["holdAbove"]>,
    ): Promise<boolean> => reader.exceedsThreshold(reviewedSchemas, table, count, threshold);
    const heldRecords = new HeldRecords(
      appDatabase.longRunningPool,
      appDatabase.schema,
      sweep.name,
      state.approvedHoldIds,
    );
    if (baselineRule && evaluatesEdit) {
      const counts = await countDueRows(heldRecords.filterUnapproved(this.#newlyDuePages));
      // Those in which the rule does not compile, although they have the table.
      const unreviewedCount = schemas.filter(
        (schema) => countsInEstimate(schema) && problems.has(schema.name),
      ).length;
      const estimate = extrapolateCounts(
        counts,
        reviewedSchemas.length,
        reviewedSchemas.length + unreviewedCount,
      );
      this.#requiresEditHold = await requiresHold(baselineRule, sweep.entry, estimate, (share) =>
        exceedsThreshold(counts.total, share),
      );
    }
    if (!holdAbove) return;
    const { total } = await countDueRows(heldRecords.filterUnapproved(this.#duePages));
    this.#exceedsHoldAbove = await exceedsThreshold(total, holdAbove);
  }

  /** Includes the schemas that the new rule does not fit yet, since no review follows their migration. */
  async #removesProtection(): Promise<boolean> {
    const { sweep, state, baselineRule, throwIfAborted } = this.#input;
    if (!baselineRule || !isFirstEditReview(state)) return false;
    if (listChangedProtections(baselineRule.work, sweep.entry.work).length === 0) return false;
    const { schemas, options } = this.#members;
    for (const schema of schemas.filter(countsInEstimate)) {
      throwIfAborted();
      const session = createScanSession(options.schemaSweeps.getSweep(schema).database.longRunningPool);
      try {
        if (await removesProtection(session, baselineRule.work, sweep.entry)) return true;
      } catch (error) {
        throw isLockTimeout(error) ? new LockedSchemaError() : error;
      }
    }
    return false;
  }

  async #collectNewlyDue(member: PassMember, isInBaseline: boolean): Promise<void> {
    const { state, cutoff, baselineRule } = this.#input;
    if (!baselineRule) return;
    const readNewlyDue = (predicate: DuePredicate | undefined): Promise<DueRow[][]> =>
      this.#readPages(member, predicate, (records) =>
        records.scanNewlyDue(getReviewTimes(state, cutoff), !state.isAccepted),
      );
    const predicate = isInBaseline
      ? await compileStoredRule(member.database, member.sweep, baselineRule)
      : undefined;
    const pages = await readNewlyDue(predicate).catch((error: unknown) => {
      // The edit may be the fix for SQL that throws on some row. Every due record then counts as newly due.
      if (predicate && isRowError(error)) return readNewlyDue(undefined);
      throw error;
    });
    // A schema that the edit adds may be a small share of all rows, and still lose all of its own.
    for (const rows of pages)
      this.#newlyDuePages.push(isInBaseline ? rows : rows.map((row) => ({ ...row, shortened: true })));
  }

  /** Returns whether the edit changes the keys or marks of `sweep_memory`. */
  async #collectConversions(): Promise<boolean> {
    const { appDatabase, sweep, state, otherLanes, laneStore } = this.#input;
    const [before, after] = [state.acceptedRule?.sweep, sweep.entry.sweep];
    if (state.isAccepted || before?.repeat !== "once" || after.repeat !== "once") return false;
    if (before.schemas && String(before.key) === String(after.key) && before.oncePer === after.oncePer)
      return false;
    // If the edit adds `schemas`, only the schema of the previous table has processed records.
    const previousTable = before.schemas
      ? undefined
      : await ignoreConfigError(inspectTable(appDatabase.longRunningPool, splitTableName(before.table)));
    const schemas = this.#members.schemas.filter(
      ({ name }) => before.schemas || name === previousTable?.schema,
    );
    if (schemas.length === 0) return false;
    // A handler that is still running would write its key and mark after the conversion.
    if (await laneStore.hasRunningJobs(otherLanes)) throw new InactiveRuleError();
    for (const schema of schemas) {
      await this.#members.runInSchema(schema, async (member) => {
        const request = { ...this.#input, appDatabase: member.database, sweep: member.sweep };
        const previous = await findMemoryPredicate(
          request,
          before.key ? { ...state, memoryKey: null } : state,
        );
        if (previous) this.#conversions.push({ member, previous });
      });
    }
    return true;
  }

  #readPages(
    { database, invalidRows }: PassMember,
    baselinePredicate: DuePredicate | undefined,
    scan: (records: TableRecords) => AsyncIterable<DueRow[]>,
  ): Promise<DueRow[][]> {
    const { baselineRule } = this.#input;
    return invalidRows.run((sweep) => {
      const baseline = baselineRule && {
        rule: baselineRule.sweep,
        predicate: baselinePredicate,
        work: baselineRule.work,
      };
      const change = baseline ? new RuleChange(baseline, sweep.entry, sweep.predicate) : undefined;
      return database.longRunningPool.transaction(async (connection) =>
        database.runInTransactionContext(connection.client, async () => {
          await connection.query(CONFIGURE_SCAN);
          const input = { ...this.#input, sweep, change, memoryPredicate: undefined };
          return Array.fromAsync(scan(new TableRecords(connection, input)));
        }),
      );
    });
  }
}
