// The fast path of `action: delete`. It has no check and no inspection phase (see record-processor.ts): the DELETE's
// own condition is the check, and a deleted row cannot be left due.

import { markPrepared, type Sql, type Statement } from "../../database/sql.ts";
import type { CompiledSweep } from "../compiled-sweep.ts";
import { isLockTimeout } from "../locks/lock-timeout.ts";
import { buildLogPageSql } from "../pass-history.ts";
import { createBatchResult, encodeKeys, type RecordBatch, type RecordBatchResult } from "./record-batch.ts";
import { LockConflictError, type RecordTransactions } from "./record-transactions.ts";

/** After a page's DELETE has waited for a lock, the sweep's pages skip locked rows first for this long. */
const CONTENTION_PERIOD_MS = 10_000;

/** Deletes a page of records with one statement. */
export class DirectDeleter {
  readonly #schema: Sql;
  readonly #transactions: RecordTransactions;
  /** By sweep name, until when `canDelete` is false. */
  readonly #contendedUntilMs = new Map<string, number>();

  constructor(schema: Sql, transactions: RecordTransactions) {
    this.#schema = schema;
    this.#transactions = transactions;
  }

  canDelete({ sweep, size }: RecordBatch): boolean {
    const { name, entry, predicate } = sweep;
    return (
      size === "page" &&
      entry.work.kind === "delete" &&
      !entry.sweep.repeat &&
      !entry.auditFor &&
      !predicate.rule.table.hasRules &&
      !predicate.mayUseCitus &&
      performance.now() >= (this.#contendedUntilMs.get(name) ?? 0)
    );
  }

  /**
   * Rolls back and returns undefined if any row remains, is locked or has stored progress. Throws a
   * `StaleRecordsError` if the re-check fails.
   */
  async deletePage(batch: RecordBatch): Promise<RecordBatchResult | undefined> {
    const { sweep, keys } = batch;
    const locksFirst = hasComputedCondition(sweep);
    const locked = await this.#transactions.lock(batch, encodeKeys(batch, locksFirst ? keys : []), []);
    const { transaction } = locked;
    const statement = sweep.statements.page.action?.runAndCount(
      encodeKeys(batch, locksFirst ? locked.keys : keys),
    ) as Statement;
    try {
      return await this.#transactions.monitorLocks(batch, transaction, async () => {
        const [deleted] = await this.#transactions.runWork(batch, transaction, () =>
          transaction.execute(statement),
        );
        if (deleted?.count !== keys.length || locked.progress.length > 0)
          return void (await transaction.connection.rollBack());
        if (this.#transactions.needsRecheck(sweep)) {
          await this.#transactions.execute(transaction, []);
          await this.#transactions.recheckBeforeCommit(sweep, locked, keys);
        }
        const logStatement = buildLogPageSql(this.#schema, sweep.name, keys);
        await this.#transactions.commit(transaction, [markPrepared(logStatement)]);
        return { ...createBatchResult(locked.serverStart), handled: keys };
      });
    } catch (error) {
      const hasWaitedForLock = isLockTimeout(error) || error instanceof LockConflictError;
      if (locksFirst || !hasWaitedForLock || batch.controller.abortError) throw error;
      this.#contendedUntilMs.set(sweep.name, performance.now() + CONTENTION_PERIOD_MS);
      return undefined;
    }
  }
}

/**
 * Whether the rule is more than a comparison of columns. If so, rows must be locked in an earlier statement: a
 * statement that waits for a row lock reads that row again, but all other rows from its old snapshot.
 */
function hasComputedCondition({ predicate }: CompiledSweep): boolean {
  const { dueColumn, period, where, until } = predicate.rule;
  const timeColumns = [dueColumn, until && "deadline" in until ? until.deadline : undefined];
  return (
    where !== undefined ||
    period?.isFromData === true ||
    timeColumns.some((timeColumn) => timeColumn && !timeColumn.column)
  );
}
