import { isWorkerNodeFailure, markPropagated } from "../../database/citus.ts";
import { type BeginResult, CommitPipeline } from "../../database/commit-pipeline.ts";
import type { Database } from "../../database/database.ts";
import {
  DEADLOCK_DETECTED,
  getErrorMessage,
  getSqlState,
  IN_FAILED_TRANSACTION,
  isLockTimeoutOrDeadlock,
  isStalePreparedStatementError,
  isStatementError,
  LOCK_NOT_AVAILABLE,
} from "../../database/errors.ts";
import {
  BACKEND_COLUMNS,
  type BackendTransactionId,
  createAbortedTransactionError,
  HandlerTransaction,
} from "../../database/handler-transaction.ts";
import { isPoolError } from "../../database/pool.ts";
import { markPrepared, type Row, type Statement, sql } from "../../database/sql.ts";
import { DuesweepError } from "../../errors.ts";
import { JobAbortedError, JobTimeoutError } from "../../queue/worker/attempt.ts";
import type { CompiledSweep } from "../compiled-sweep.ts";
import { formatLockConflict, type LockConflict } from "../locks/lock-conflict.ts";
import type { LockMonitor } from "../locks/lock-monitor.ts";
import { SET_LOCK_TIMEOUT } from "../locks/lock-timeout.ts";
import type { Progress } from "./progress.ts";
import { RecheckConnection, Rechecker } from "./rechecker.ts";
import { encodeKeys, type RecordBatch } from "./record-batch.ts";
import type { Memory } from "./record-memory.ts";
import type { LockRow, PlacementRow, StateRow } from "./record-statements.ts";

/** This process's rule is not the active one, on which all running processes agree. */
export class InactiveRuleError extends Error {}

/** A connection, lock or server failure. The records are not known to be its cause, so it uses no attempt. */
export class TransientError extends Error {
  constructor(cause: unknown) {
    super(getErrorMessage(cause), { cause });
  }
}

/** The transaction was rolled back to break a deadlock, so that the other transaction can proceed. */
export class DeadlockVictimError extends TransientError {
  constructor() {
    super("The record's transaction was rolled back to break a deadlock with another transaction.");
  }
}

/** The transaction was rolled back, because it waited for the lock of `conflict` or kept another from acquiring it. */
export class LockConflictError extends TransientError {
  readonly conflict: LockConflict;

  constructor(conflict: LockConflict) {
    super(`The record's transaction was rolled back because of ${formatLockConflict(conflict)}.`);
    this.conflict = conflict;
  }
}

/** The transaction was rolled back, because committed changes have made the rule false for `keys`. */
export class StaleRecordsError extends Error {
  readonly keys: string[];

  constructor(keys: string[]) {
    super(`The re-check found the rule false for ${keys.length} records.`);
    this.keys = keys;
  }
}

export interface LockResult extends Pick<StateRow, "checkedAt" | "serverStart">, PlacementRow {
  transaction: HandlerTransaction;
  /** The keys of the rows that were locked. */
  keys: string[];
  /** The stored progress of the batch's started records. */
  progress: Progress[];
  memory: Memory[];
  /** The rows of the first of `checkStatements`. */
  rows: Row[];
}

const READ_BACKEND = markPropagated(markPrepared(sql`select ${BACKEND_COLUMNS}, ${SET_LOCK_TIMEOUT}`));
const READ_ACCESS_EXCLUSIVE_LOCK = sql`
  select from pg_locks where pid = pg_backend_pid() and locktype = 'relation' and mode = 'AccessExclusiveLock'
    and relation in (select oid from pg_class where relpersistence <> 't') limit 1`;

/**
 * Begins, commits and rolls back the transactions of records. Every failure ends the transaction, so no lock
 * leaks.
 */
export class RecordTransactions {
  readonly #database: Database;
  readonly #commitPipeline: CommitPipeline;
  readonly #recheckConnection: RecheckConnection;
  readonly #rechecker: Rechecker;
  readonly #lockMonitor: LockMonitor;

  constructor(database: Database, lockMonitor: LockMonitor) {
    this.#database = database;
    this.#commitPipeline = new CommitPipeline(database.recordPool, database.schema);
    this.#recheckConnection = new RecheckConnection(database);
    this.#rechecker = new Rechecker(this.#recheckConnection);
    this.#lockMonitor = lockMonitor;
  }

  /** Begins a transaction, locks the rows of `keys` with SKIP LOCKED, and runs `checkStatements`. */
  lock(batch: RecordBatch, keys: string, checkStatements: Statement[]): Promise<LockResult> {
    const { readState, lock } = batch.sweep.statements[batch.size];
    return this.#beginLocking(
      batch,
      keys,
      [lock(keys), readState(encodeKeys(batch, batch.keys), batch.pass ?? null), ...checkStatements],
      (lockRows, checkRows) => ({ keys: lockRows[0]?.lockedKeys as LockRow["lockedKeys"], rows: checkRows }),
    );
  }

  /** Begins a transaction, locks the rows of `batch` with SKIP LOCKED, and evaluates the rule on all that exist. */
  async lockAndCheck(batch: RecordBatch): Promise<LockResult> {
    const { lockAndCheck, check, afterCheck } = batch.sweep.statements[batch.size];
    const keys = encodeKeys(batch, batch.keys);
    if (lockAndCheck) {
      const locked = await this.#beginLocking(
        batch,
        keys,
        lockAndCheck(keys, batch.pass ?? null),
        (rows) => ({
          keys: rows.map(({ key }) => key as string),
          rows,
        }),
      );
      if (locked.rows.length > 0) return locked;
      // Only separate statements can tell a locked row from a deleted one.
      await locked.transaction.connection.rollBack();
    }
    return this.lock(batch, keys, [check(keys), ...afterCheck]);
  }

  /** Begins a transaction that locks no record. */
  async begin(sweep: CompiledSweep): Promise<HandlerTransaction> {
    const { connection, settings, results } = await this.#beginInScope(sweep, [READ_BACKEND]);
    return new HandlerTransaction(
      sweep.scopedDatabase ?? this.#database,
      connection,
      settings,
      results[0]?.[0] as unknown as BackendTransactionId,
    );
  }

  /**
   * Runs `work`, which must end `transaction`. If `LockMonitor` interrupts it, or PostgreSQL detects a deadlock, this
   * throws a `LockConflictError` or a `DeadlockVictimError`. If a Citus worker node fails, it throws a `TransientError`.
   */
  async monitorLocks<Result>(
    { controller }: RecordBatch,
    transaction: HandlerTransaction,
    work: () => Promise<Result>,
  ): Promise<Result> {
    this.#lockMonitor.addTransaction(transaction, controller);
    try {
      return await work();
    } catch (error) {
      const conflict = this.#lockMonitor.getConflict(transaction);
      if (conflict) throw new LockConflictError(conflict);
      if (transaction.connection.hasCitus && isPoolError(error) && isWorkerNodeFailure(error))
        throw new TransientError(error);
      const isVictim = transaction.isCancelled || getSqlState(error) === DEADLOCK_DETECTED;
      throw isVictim ? new DeadlockVictimError() : error;
    } finally {
      this.#lockMonitor.removeTransaction(transaction);
    }
  }

  /** Runs a handler or action in `transaction`, under the sweep's timeout. If it fails, the transaction is ended. */
  async runWork<Result>(
    { sweep, controller }: RecordBatch,
    transaction: HandlerTransaction,
    work: () => Result,
  ): Promise<Awaited<Result>> {
    try {
      const { restoreTimeoutsStatement } = transaction.connection;
      if (restoreTimeoutsStatement && sweep.job) await transaction.connection.query(restoreTimeoutsStatement);
      const result = await transaction.runHandler(() =>
        controller.runWithTimeout(work, sweep.retryPolicy.timeoutMs),
      );
      const pending = transaction.finishHandler();
      if (pending) await controller.runWithTimeout(() => pending, sweep.retryPolicy.timeoutMs);
      // The handler may have caught the cancellation in a savepoint.
      if (transaction.isCancelled) throw new DeadlockVictimError();
      return result;
    } catch (error) {
      transaction.revokeAccess();
      if (error instanceof JobAbortedError) throw addLockWaitHint(error, await transaction.terminate());
      await transaction.connection.rollBack();
      throw error;
    }
  }

  /** Runs `statements` under the connection's original settings. If one fails, the transaction is rolled back. */
  async execute(transaction: HandlerTransaction, statements: Statement[]): Promise<Row[][]> {
    const { connection } = transaction;
    return runWithRestoredSettings(transaction, statements, async (batch) => {
      const { results, error } = batch.length > 0 ? await connection.tryBatch(batch) : { results: [] };
      if (!error) return results;
      await connection.rollBack();
      throw error;
    });
  }

  /** Like `execute`, and commits in the same round trip. */
  commit(transaction: HandlerTransaction, statements: Statement[]): Promise<Row[][]> {
    return runWithRestoredSettings(transaction, statements, (batch) =>
      this.#commitPipeline.commit(transaction.connection, batch),
    );
  }

  /** Rolls back and throws a `TransientError` if Citus has moved the shard, and so lost the row locks. */
  async validatePlacement(batch: RecordBatch, { transaction, placement }: LockResult): Promise<void> {
    const statement = batch.sweep.statements[batch.size].readPlacement?.(encodeKeys(batch, batch.keys));
    const [rows] = await this.execute(transaction, [statement as Statement]);
    if (rows?.[0]?.placement === placement) return;
    await transaction.connection.rollBack();
    throw new TransientError(
      new DuesweepError(
        "The record's transaction was rolled back, because Citus moved its shard after the row was locked.",
      ),
    );
  }

  /** False on the embedded database. It has one connection, so nothing can commit during a record's transaction. */
  needsRecheck({ predicate, job }: CompiledSweep): boolean {
    return predicate.rule.readsOtherRows && job?.transaction !== false && !this.#database.isEmbedded;
  }

  /** Runs `work`, whose transactions may call `recheckBeforeCommit`. */
  async withRecheckConnection<Result>(work: () => Promise<Result>): Promise<Result> {
    try {
      await this.#recheckConnection.reserve().catch((error: unknown) => {
        throw new TransientError(error);
      });
      return await work();
    } finally {
      await this.#recheckConnection.release();
    }
  }

  /** Rolls back and throws `StaleRecordsError` if the rule is false on committed data for any of `keys`. */
  async recheckBeforeCommit(
    sweep: CompiledSweep,
    { transaction, checkedAt }: LockResult,
    keys: string[],
  ): Promise<void> {
    const { connection } = transaction;
    const staleKeys = await this.#rechecker
      .findStaleKeys(sweep, { keys, checkedAt: checkedAt as string, timeoutMs: connection.timeoutMs })
      .catch(async (error: unknown) => {
        const isSelfBlocked =
          getSqlState(error) === LOCK_NOT_AVAILABLE &&
          (await connection.tryBatch([READ_ACCESS_EXCLUSIVE_LOCK])).results[0]?.[0];
        await connection.rollBack();
        if (!isSelfBlocked) throw classifyError(error);
        throw new DuesweepError(
          "The rule reads other rows and could not be checked again before the commit, because the record's " +
            "transaction holds an ACCESS EXCLUSIVE lock on a table. Nothing was committed. Move TRUNCATE, DROP, " +
            "ALTER TABLE or LOCK TABLE into a job that the handler enqueues.",
        );
      });
    if (staleKeys.length === 0) return;
    await connection.rollBack();
    throw new StaleRecordsError(staleKeys);
  }

  #beginInScope({ scopedDatabase }: CompiledSweep, statements: Statement[]): Promise<BeginResult> {
    if (!scopedDatabase?.scope) return this.#commitPipeline.begin(statements);
    const { setSearchPath, fallbackGuard } = scopedDatabase.scope;
    return this.#commitPipeline
      .begin([setSearchPath, ...statements, ...fallbackGuard])
      .then((result) => ({ ...result, results: result.results.slice(1, 1 + statements.length) }));
  }

  /** `statements` are a locking statement, `readState`, and any others. `readRows` gets the first's and third's rows. */
  async #beginLocking(
    { sweep, size, statementTimeoutMs }: RecordBatch,
    keys: string,
    statements: Statement[],
    readRows: (lockRows: Row[], checkRows: Row[]) => Pick<LockResult, "keys" | "rows">,
  ): Promise<LockResult> {
    const allStatements = [sweep.statements[size].configure(keys), ...statements];
    if (statementTimeoutMs !== undefined)
      allStatements.push(
        markPrepared(sql`select set_config('statement_timeout', ${statementTimeoutMs}, true)`),
      );
    const { connection, settings, results } = await this.#beginInScope(sweep, allStatements).catch(
      (error: unknown) => {
        throw classifyError(error);
      },
    );
    const state = results[2]?.[0] as unknown as StateRow;
    if (!state.isRuleActive) {
      await connection.rollBack();
      throw new InactiveRuleError();
    }
    const transaction = new HandlerTransaction(
      sweep.scopedDatabase ?? this.#database,
      connection,
      settings,
      state,
    );
    const { placement }: PlacementRow = results[0]?.[0] ?? {};
    const { checkedAt, serverStart, progress, memory } = state;
    return {
      transaction,
      placement,
      checkedAt,
      serverStart,
      progress: progress ?? [],
      memory: memory ?? [],
      ...readRows(results[1] ?? [], results[3] ?? []),
    };
  }
}

/** Revokes the handler's access, restores the settings, and returns the rows of each of `statements`. */
async function runWithRestoredSettings(
  transaction: HandlerTransaction,
  statements: Statement[],
  send: (batch: Statement[]) => Promise<Row[][]>,
): Promise<Row[][]> {
  transaction.revokeAccess();
  // These also fail in an aborted transaction, where COMMIT would roll back and report no error.
  const restoreStatements = transaction.consumeRestoreStatements();
  try {
    return (await send([...restoreStatements, ...statements])).slice(
      restoreStatements.length,
      restoreStatements.length + statements.length,
    );
  } catch (error) {
    throw getSqlState(error) === IN_FAILED_TRANSACTION ? createAbortedTransactionError("record") : error;
  }
}

/** Wraps an error of a lock or a check in `TransientError`, unless the record may be its cause. */
function classifyError(error: unknown): unknown {
  const isTransient =
    !isStatementError(error) || isLockTimeoutOrDeadlock(error) || isStalePreparedStatementError(error);
  return isTransient ? new TransientError(error) : error;
}

function addLockWaitHint(abortError: JobAbortedError, wasBlocking: boolean): Error {
  if (abortError.reason !== "timeout" || !wasBlocking) return abortError;
  return new JobTimeoutError(
    `${abortError.message} Another connection was waiting for the record's lock. If the handler writes its ` +
      "own row through another connection, it waits for itself: use tx.",
  );
}
