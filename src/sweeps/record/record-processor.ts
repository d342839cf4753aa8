// The phases of a record's transaction. A page of records goes through them together.
//
//   1. Lock      `#lockAndCheck`: SELECT ... FOR UPDATE SKIP LOCKED, and a test that the rule is the active one.
//                A due row that another transaction has locked is returned as `untouched`.
//   2. Check     `#lockAndCheck`: evaluates the rule on the locked rows, in the same round trip. `planRound`
//                selects those that are still due. For one record and a rule on its own columns, one statement is
//                both phases.
//   3. Work      `#runWork`: calls the handler, or runs the action. deletion/ supplies an action of several statements.
//   4. Inspect   `#commitRound`: reads what the work left due or unfinished, and writes `sweep_memory`.
//   5. Re-check  `#commitRound`, through rechecker.ts: if the rule reads other rows, evaluates it on a second
//                connection. If it has become false, the transaction rolls back and restarts without those records.
//   6. Commit    `#commitRound`: writes progress and outcomes, and commits with `synchronous_commit = off`.
//   7. Flush     `processRecords`, through group-commit.ts: waits until the commit is durable.
//
// Under `transaction: false` the lock is released after phase 2, phase 4 begins a new transaction, and phase 5 is
// omitted. direct-deleter.ts is a fast path for `action: delete`. The SQL is in record-statements.ts, and
// record-transactions.ts sends it.
//
// On Citus a batch has one distribution value. Its commit has two phases and is synchronous: see database/citus.ts.

import { setTimeout as sleep } from "node:timers/promises";
import type { Database } from "../../database/database.ts";
import type { HandlerTransaction } from "../../database/handler-transaction.ts";
import { markPrepared, type Statement, sql } from "../../database/sql.ts";
import type { ErrorReporter } from "../../errors.ts";
import { DuesweepError } from "../../errors.ts";
import { Snooze } from "../../queue/attempt-result.ts";
import type { Enqueuer } from "../../queue/enqueue/enqueuer.ts";
import type { Logger } from "../../util/logger.ts";
import type { LockMonitor } from "../locks/lock-monitor.ts";
import { createScanSession, isLockTimeout } from "../locks/lock-timeout.ts";
import { AGAIN } from "../record-job.ts";
import { runActionStatement } from "./action-statement.ts";
import { DirectDeleter } from "./direct-deleter.ts";
import { GroupCommitter, type PendingCommit } from "./group-commit.ts";
import { buildSaveProgressSql } from "./progress.ts";
import {
  countSkipped,
  createBatchResult,
  encodeKeys,
  type RecordBatch,
  type RecordBatchResult,
} from "./record-batch.ts";
import { RecordHandlerContext } from "./record-context.ts";
import { MAX_LOGGED_KEYS, type RecordOutcome } from "./record-outcomes.ts";
import type { CheckRow } from "./record-statements.ts";
import {
  type LockResult,
  RecordTransactions,
  StaleRecordsError,
  TransientError,
} from "./record-transactions.ts";
import {
  type ActionRound,
  type ActionRunner,
  buildInspectionStatements,
  buildWriteStatements,
  classifyRecords,
  type DueRecord,
  needsNoWrites,
  planRound,
  type Round,
} from "./round.ts";

const COMMIT_ASYNCHRONOUSLY = markPrepared(sql`select set_config('synchronous_commit', 'off', true)`);
const COMMIT_RETRY_DELAY_MS = 1000;

interface BatchSummary {
  skipped: number;
  /** Milliseconds until the commit, excluding the flush. */
  durationMs: number;
}

/** Runs the transaction of a record or a page, in the phases listed above. */
export class RecordProcessor {
  readonly #database: Database;
  readonly #enqueuer: Enqueuer;
  readonly #logger: Logger;
  readonly #reportError: ErrorReporter;
  readonly #transactions: RecordTransactions;
  readonly #groupCommitter: GroupCommitter;
  readonly #directDeleter: DirectDeleter;

  constructor(
    database: Database,
    enqueuer: Enqueuer,
    logger: Logger,
    reportError: ErrorReporter,
    lockMonitor: LockMonitor,
  ) {
    this.#logger = logger;
    this.#reportError = reportError;
    this.#database = database;
    this.#enqueuer = enqueuer;
    this.#transactions = new RecordTransactions(database, lockMonitor);
    this.#groupCommitter = new GroupCommitter(database);
    this.#directDeleter = new DirectDeleter(database.schema, this.#transactions);
  }

  /** Runs all phases, and resolves once the commit is durable. `runAction` replaces an action's one statement. */
  async processRecords(
    batch: RecordBatch,
    runAction?: ActionRunner,
  ): Promise<RecordBatchResult & BatchSummary> {
    const { sweep } = batch;
    const confirmDurable = (commit: Omit<PendingCommit, "sweep">): Promise<boolean> =>
      this.#groupCommitter.confirmDurable({ sweep: sweep.name, ...commit }).catch((error: unknown) => {
        throw new TransientError(error);
      });
    if (this.#groupCommitter.serverEpoch === undefined)
      await confirmDurable({ serverEpoch: undefined, serverStart: undefined, handled: 0, skipped: 0 });
    const { serverEpoch } = this.#groupCommitter;

    const startedAt = performance.now();
    const runTransaction = (): Promise<RecordBatchResult> =>
      !runAction && this.#directDeleter.canDelete(batch)
        ? this.#deletePage(batch)
        : this.#runRound(batch, [], runAction);
    let batchResult: RecordBatchResult;
    this.#groupCommitter.beginTransaction();
    try {
      batchResult = await (this.#transactions.needsRecheck(sweep)
        ? this.#transactions.withRecheckConnection(runTransaction)
        : runTransaction());
    } finally {
      this.#groupCommitter.endTransaction();
    }

    const durationMs = performance.now() - startedAt;
    const skipped = countSkipped(batch, batchResult);
    const summary: BatchSummary = { skipped, durationMs };
    const { serverStart, handled } = batchResult;
    if (await confirmDurable({ serverEpoch, serverStart, handled: handled.length, skipped }))
      return Object.assign(batchResult, summary);
    throw new TransientError(
      "The database server restarted or failed over, and may have lost a record's commit.",
    );
  }

  /** Runs phases 1 to 6. `staleKeys` failed an earlier re-check, and count as not due. */
  async #runRound(
    batch: RecordBatch,
    staleKeys: string[],
    runAction?: ActionRunner,
  ): Promise<RecordBatchResult> {
    const locked = await this.#lockAndCheck(batch);
    const batchResult = createBatchResult(locked.serverStart);
    const round = planRound(batch, locked, new Set(staleKeys), batchResult);
    const { transaction } = locked;
    const workAndCommit = async (handlerTransaction: HandlerTransaction | undefined): Promise<void> => {
      if (round.records.length > 0) await this.#runWork(round, handlerTransaction, batchResult, runAction);
      await (round.holdsLock
        ? this.#commitRound(round, locked, batchResult)
        : this.#commitUnlockedRound(round, locked, batchResult));
    };
    try {
      if (round.holdsLock)
        await this.#transactions.monitorLocks(batch, transaction, () => workAndCommit(transaction));
      else {
        await (round.audit
          ? round.audit.commitStartedEntries((statements) =>
              this.#transactions.commit(transaction, statements),
            )
          : this.#transactions.commit(transaction, []));
        await workAndCommit(undefined);
      }
      return batchResult;
    } catch (error) {
      if (error instanceof StaleRecordsError) {
        if (batch.sweep.job) logRecheckRollback(this.#logger, batch, error.keys);
        return this.#runRound(batch, [...staleKeys, ...error.keys], runAction);
      }
      await this.#saveFailedAttempt(round);
      throw error;
    }
  }

  /** Phases 4 to 6: inspects the rows, re-checks the rule, and commits. */
  async #commitRound(round: Round, locked: LockResult, batchResult: RecordBatchResult): Promise<void> {
    const { batch, records, holdsLock, next } = round;
    const transaction = holdsLock ? locked.transaction : await this.#transactions.begin(batch.sweep);
    const needsRecheck = records.length > 0 && this.#transactions.needsRecheck(batch.sweep);
    const commit = (statements: Statement[]): ReturnType<RecordTransactions["commit"]> => {
      const commitPromise = this.#transactions.commit(transaction, statements);
      if (next !== AGAIN && batchResult.rewritten.length === 0) batch.attempt.releaseSlot();
      return commitPromise;
    };
    const inspection = buildInspectionStatements(round);
    if (!needsRecheck && needsNoWrites(round))
      return void classifyRecords(round, await commit(inspection), batchResult);

    const unfinished = classifyRecords(
      round,
      await this.#transactions.execute(transaction, inspection),
      batchResult,
    );
    const keys = records.map(({ row }) => row.key);
    if (locked.placement && holdsLock) await this.#transactions.validatePlacement(batch, locked);
    if (needsRecheck) await this.#transactions.recheckBeforeCommit(batch.sweep, locked, keys);
    const partialOutcomes = await commit(buildWriteStatements(round, batchResult, unfinished));
    batchResult.outcomes.push(...(partialOutcomes.flat() as RecordOutcome[]));
  }

  /** Under `transaction: false` the handler's work is done, so a table lock repeats only the phases after it. */
  async #commitUnlockedRound(
    round: Round,
    locked: LockResult,
    batchResult: RecordBatchResult,
  ): Promise<void> {
    const { attempt } = round.batch;
    for (;;) {
      try {
        return await this.#commitRound(round, locked, batchResult);
      } catch (error) {
        if (!isLockTimeout(error) || attempt.isWorkerStopping || attempt.controller.abortError) throw error;
        Object.assign(batchResult, createBatchResult(locked.serverStart));
        attempt.releaseSlot();
        await sleep(COMMIT_RETRY_DELAY_MS);
      }
    }
  }

  /**
   * Stores the progress of a rolled-back attempt, so that its retry has the same `idempotencyKey` and passes can
   * detect a changed due value in the meantime.
   */
  async #saveFailedAttempt({ batch, records: [record], holdsLock }: Round): Promise<void> {
    if (batch.size === "page" || !record) return;
    const { sweep, keys } = batch;
    const { schema, workerPool } = sweep.scopedDatabase ?? this.#database;
    const saveProgress = async (): Promise<void> => {
      // Under `transaction: false` the handler's writes have committed. Read the marks again, so that a pass does
      // not mistake those writes for a new occurrence.
      const [current] = holdsLock
        ? []
        : await createScanSession(workerPool).query<CheckRow>(
            sweep.statements.single.check(encodeKeys(batch, keys)),
          );
      if (current) batch.mark = current.mark;
      const progress = current
        ? { ...record.progress, mark: current.mark, dueMark: current.dueMark }
        : record.progress;
      await workerPool.runInTransaction([
        COMMIT_ASYNCHRONOUSLY,
        buildSaveProgressSql(schema, sweep.name, [progress]),
      ]);
    };
    await saveProgress().catch((error) => this.#reportError(`Record job of "${sweep.name}"`, error));
  }

  /** Falls back to `#runRound` if the fast path has rolled back. */
  async #deletePage(batch: RecordBatch): Promise<RecordBatchResult> {
    try {
      const batchResult = await this.#directDeleter.deletePage(batch);
      if (batchResult) return batchResult;
    } catch (error) {
      if (!(error instanceof StaleRecordsError)) throw error;
      return this.#runRound(batch, error.keys);
    }
    return this.#runRound(batch, []);
  }

  /** Phases 1 and 2: begins the transaction, locks the rows, and evaluates the rule on them. */
  async #lockAndCheck(batch: RecordBatch): Promise<LockResult> {
    const { sweep, size } = batch;
    const locked = await this.#transactions.lockAndCheck(batch);
    if (size === "single") batch.mark = locked.rows[0]?.mark as string | undefined;
    const { rows } = locked;
    // A primary key is not enforced across inheritance children, so a handler's `where id = ...` would also match
    // the duplicate row.
    if (sweep.job && rows.length > 1 && new Set(rows.map(({ key }) => key)).size < rows.length) {
      await locked.transaction.connection.rollBack();
      throw new DuesweepError(
        `Several rows of "${sweep.entry.sweep.table}" and its child tables share a key. Sweep a table in which it is unique.`,
      );
    }
    return locked;
  }

  /** Phase 3: runs the handler or action, and sets `round.next` or `round.interceptedKeys`. */
  async #runWork(
    round: Round,
    transaction: HandlerTransaction | undefined,
    batchResult: RecordBatchResult,
    runAction: ActionRunner = runSingleStatement,
  ): Promise<void> {
    const { batch, records } = round;
    const { sweep, attempt, controller } = batch;
    const { job, rowMapper, retryPolicy } = sweep;
    const callHandler = (): unknown => {
      const context = new RecordHandlerContext(
        batch,
        records[0] as DueRecord,
        this.#enqueuer,
        this.#database.db,
        transaction,
      );
      const rows = records.map(({ row }) => rowMapper.mapRow(row));
      return job?.handler((job.kind === "bulk" ? rows : rows[0]) as never, context);
    };
    const result = await (transaction
      ? this.#transactions.runWork(batch, transaction, () =>
          job
            ? attempt.callHandler(callHandler)
            : runAction({
                round,
                transaction,
                batchResult,
                runStatement: (records) => runActionStatement(records, transaction),
              }),
        )
      : controller.runWithTimeout(() => attempt.callHandler(callHandler), retryPolicy.timeoutMs));
    if (result === AGAIN || result instanceof Snooze) round.next = result as RecordBatchResult["next"];
  }
}

function logRecheckRollback(logger: Logger, { sweep, keys }: RecordBatch, staleKeys: string[]): void {
  logger.warn(
    "A handler's transaction was rolled back, because a change that committed meanwhile made the rule false",
    { entry: sweep.name, keys: staleKeys.slice(0, MAX_LOGGED_KEYS), records: keys.length },
  );
}

function runSingleStatement({ round, transaction }: ActionRound): Promise<unknown> {
  return runActionStatement(round, transaction);
}
