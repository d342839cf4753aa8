import type { Statement } from "../../database/sql.ts";
import type { RowCounts } from "../audit/audit-writer.ts";
import { CONFIGURE_SCAN } from "../locks/lock-timeout.ts";
import type { ActionRound } from "../record/round.ts";
import { SET_INPUT_FORMATS } from "./archive/archived-copies.ts";
import { buildSaveBatchProgressSql, type DeletionRef, startDeletion } from "./archive/deletion-store.ts";
import { BatchDeletion, type BatchState } from "./batch-deletion.ts";
import { buildFirstBlockingRowsSql } from "./blocking-rows.ts";
import {
  listCrossRowChecks,
  RestartError,
  type RoundDependencies,
  verifyBeforeCommit,
} from "./deletion-attempt.ts";
import type { PageDeletion } from "./page-deletion.ts";
import type { DeletionPlan } from "./plan.ts";
import { verifyCopies } from "./protected-copies.ts";
import { RowChanges } from "./row-changes.ts";
import { createRecordSelection, type Selection } from "./selection.ts";
import { createShardFilter } from "./shard-filter.ts";
import { lockTouchedRows, mergeTouchedRows, type TouchedRows } from "./touched-rows.ts";

/** The JSON in `deletions.progress`. */
export interface BatchProgress {
  batchCount: number;
  rowCounts: RowCounts;
  touchedRows: TouchedRows[];
  /** For the audit entry of a deletion that ends as `partial`. */
  dueMark: string | null;
  /** The conditions under which the batches ran. */
  protect?: Record<string, string> | undefined;
  /** The swept table on which the batches ran. */
  tableOid?: string;
}

/** One transaction's part in the deletion of a large record. It always stores copies, for a rollback. */
export class LargeRecord {
  readonly deletion: DeletionRef;
  readonly changes: RowChanges;
  /** The counts of all batches so far. */
  readonly rowCounts: RowCounts;
  changedSelections: Selection[] = [];
  readonly #action: ActionRound;
  readonly #plan: DeletionPlan;
  readonly #progress: BatchProgress;

  /** Starts or resumes the deletion of the locked record `key`. */
  static async open(
    dependencies: RoundDependencies,
    action: ActionRound,
    plan: DeletionPlan,
    key: string,
  ): Promise<LargeRecord> {
    const { transaction, round } = action;
    const { schema, name } = plan.predicate.rule;
    const { archiveId, progress } = await startDeletion<BatchProgress>(transaction, schema, name, key);
    const shard = createShardFilter(plan.predicate.rule.key, [key]);
    const touchedRows = await lockTouchedRows(transaction, plan.graph, progress?.touchedRows ?? [], shard);
    const { protect } = plan.action;
    const hasNewCondition = Object.entries(protect ?? {}).some(
      ([table, condition]) => progress && progress.protect?.[table] !== condition,
    );
    const tableOid = plan.graph.root.oid;
    const isOtherTable = (progress?.tableOid ?? tableOid) !== tableOid;
    if (!touchedRows || hasNewCondition || isOtherTable) throw new RestartError({ kind: "invalid_batches" });
    const dueMark = round.records[0]?.row.dueMark ?? null;
    const resumed = { batchCount: 0, rowCounts: {}, ...progress, touchedRows, dueMark, protect, tableOid };
    return new LargeRecord(dependencies, action, plan, { archiveId, key }, resumed);
  }

  private constructor(
    dependencies: RoundDependencies,
    action: ActionRound,
    plan: DeletionPlan,
    deletion: DeletionRef,
    progress: BatchProgress,
  ) {
    this.#action = action;
    this.#plan = plan;
    this.#progress = progress;
    this.deletion = deletion;
    this.rowCounts = progress.rowCounts;
    this.changes = new RowChanges(dependencies, {
      transaction: action.transaction,
      plan,
      keys: [deletion.key],
      archiveId: deletion.archiveId,
      rowCounts: [this.rowCounts],
    });
  }

  /** Returns whether the batch has used up its time. */
  async runBatch(state: BatchState): Promise<boolean> {
    const batch = new BatchDeletion(this.#action.transaction, this.#plan, this.changes, state);
    await batch.run(this.deletion.key);
    this.changedSelections = batch.changedSelections;
    // These rows were unprotected before the batch. If its changes protect one, each attempt would be rolled back.
    const record = createRecordSelection(this.#plan, [this.deletion.key]);
    const checks = listCrossRowChecks(this.#plan, [record, ...batch.changedSelections]);
    if (
      checks.length > 0 &&
      (await this.#action.transaction.execute(buildFirstBlockingRowsSql(checks))).length > 0
    )
      throw new RestartError({ kind: "self_dependent" });
    this.#progress.batchCount++;
    this.#progress.touchedRows = mergeTouchedRows([
      ...this.#progress.touchedRows,
      ...batch.listTouchedRows(),
    ]);
    return batch.isExpired;
  }

  /** Changes the remaining rows, which `deletion` has locked. Throws if a row of an earlier batch is now protected. */
  async applyLastChanges(deletion: PageDeletion): Promise<void> {
    const { transaction } = this.#action;
    const { isEmbedded, workerPool } = transaction.database;
    // The embedded database has no second connection that still sees the rows, and no concurrent transaction.
    if (isEmbedded) {
      await transaction.execute(SET_INPUT_FORMATS);
      await verifyCopies(transaction, this.#plan, this.deletion);
    }
    await deletion.applyChanges(this.changes);
    if (isEmbedded) return;
    const query = async <Result>(statement: Statement): Promise<Result[]> =>
      (await workerPool.runInTransaction([CONFIGURE_SCAN, SET_INPUT_FORMATS, statement])).at(-1) as Result[];
    await verifyCopies({ query }, this.#plan, this.deletion);
  }

  /** Ends a transaction after which the record's row remains. */
  async saveProgress(): Promise<void> {
    const { transaction, round } = this.#action;
    const [row] = await transaction.execute(
      round.batch.sweep.statements.single.readUnfinished(this.deletion.key),
    );
    // The next batch would take this for a cancellation, and the deletion would never end.
    if (!row?.isUnfinished) throw new RestartError({ kind: "self_dependent" });
    await transaction.execute(
      buildSaveBatchProgressSql(this.#plan.predicate.rule.schema, this.deletion, this.#progress),
    );
    await verifyBeforeCommit(transaction, this.#plan, this.changedSelections);
  }
}
