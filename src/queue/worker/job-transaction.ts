// The transaction of a job with `transaction: true`, whose writes take effect exactly once.
//
//   1. Begin on the app's database, and insert the job's receipt. No other attempt can then insert it.
//   2. Store the receipt's token on the job, fenced by the claim. A receipt is pruned only after its job has
//      finished, so a valid claim proves that no earlier attempt has committed.
//   3. Run the handler, and commit.
//
// An attempt that follows a lost completion finds the receipt, and succeeds without calling the handler.

import { randomUUID } from "node:crypto";
import { CommitPipeline } from "../../database/commit-pipeline.ts";
import type { Database } from "../../database/database.ts";
import type { Tx } from "../../database/driver/drizzle.ts";
import { getSqlState, IN_FAILED_TRANSACTION, isStatementError } from "../../database/errors.ts";
import {
  BACKEND_COLUMNS,
  type BackendTransactionId,
  createAbortedTransactionError,
  getIdleTimeoutMs,
  HandlerTransaction,
} from "../../database/handler-transaction.ts";
import { markPrepared, sql } from "../../database/sql.ts";
import type { ErrorReporter } from "../../errors.ts";
import { type AttemptResult, RELEASED, RETRY_SHORTLY, Snooze, SUCCEEDED } from "../attempt-result.ts";
import type { ClaimedJob } from "../claimed-job.ts";
import type { OutboxRelay } from "../enqueue/outbox-relay.ts";
import { buildSuccess, EncodedResult } from "../job-result.ts";
import type { ReceiptStore } from "../store/receipt-store.ts";
import { type Attempt, JobAbortedError } from "./attempt.ts";
import type { JobTransactionRunner } from "./job-context.ts";

export class JobTransactions implements JobTransactionRunner {
  readonly #database: Database;
  readonly #receiptStore: ReceiptStore;
  readonly #reportError: ErrorReporter;
  readonly #commitPipeline: CommitPipeline;
  readonly #relay: OutboxRelay | undefined;

  constructor(
    appDatabase: Database,
    receiptStore: ReceiptStore,
    reportError: ErrorReporter,
    relay?: OutboxRelay,
  ) {
    this.#relay = relay;
    this.#database = appDatabase;
    this.#receiptStore = receiptStore;
    this.#reportError = reportError;
    this.#commitPipeline = new CommitPipeline(appDatabase.recordPool, appDatabase.schema);
  }

  async findCommittedResult({ job }: Attempt): Promise<AttemptResult | undefined> {
    const token = this.#receiptStore.findToken(job);
    if (token === undefined) return undefined;
    // An earlier attempt may have committed, and then crashed before it had relayed.
    if (!(await this.#relayAddedJobs(job))) return RETRY_SHORTLY;
    // After an error, the insert of the receipt decides.
    const receipt = await this.#receiptStore.findReceipt(token).catch(() => undefined);
    // Repeated, since that attempt may have committed only now.
    if (receipt && !(await this.#relayAddedJobs(job))) return RETRY_SHORTLY;
    return receipt && (receipt.resultJson === null ? SUCCEEDED : buildSuccess(receipt.resultJson));
  }

  async run(attempt: Attempt, timeoutMs: number, handler: (tx: Tx) => unknown): Promise<AttemptResult> {
    const token = this.#receiptStore.findToken(attempt.job) ?? randomUUID();
    const transaction = await this.#begin(attempt, token, timeoutMs).catch((error: unknown) => {
      if (isStatementError(error)) throw error;
      this.#reportError(`The transaction of job "${attempt.job.name}"`, error);
      return RETRY_SHORTLY;
    });
    if (!(transaction instanceof HandlerTransaction)) return transaction;

    const { controller } = attempt;
    let result: unknown;
    try {
      const { restoreTimeoutsStatement } = transaction.connection;
      if (restoreTimeoutsStatement) await transaction.connection.query(restoreTimeoutsStatement);
      result = await transaction.runHandler(() =>
        controller.runWithTimeout(async () => {
          const value = await handler(transaction.tx);
          await transaction.finishHandler();
          return value;
        }, timeoutMs),
      );
    } catch (error) {
      transaction.revokeAccess();
      await (error instanceof JobAbortedError ? transaction.terminate() : transaction.connection.rollBack());
      throw error;
    }
    const committedResult = await this.#commit(transaction, token, result);
    return attempt.job.hasAddedToBatch && !(await this.#relayAddedJobs(attempt.job))
      ? RETRY_SHORTLY
      : committedResult;
  }

  /**
   * With a separate queue database, `addToBatch` commits to the outbox. The job must stay pending until those jobs
   * have arrived, or its batch would end without them. Returns whether they have.
   */
  async #relayAddedJobs({ name, optionalFields }: ClaimedJob): Promise<boolean> {
    try {
      if (optionalFields?.batchId) await this.#relay?.relayJobsOfBatch(optionalFields.batchId);
      return true;
    } catch (error) {
      this.#reportError(`The outbox relay of job "${name}"`, error);
      return false;
    }
  }

  /** Steps 1 and 2. Returns a result if the handler must not run now. */
  async #begin(
    { job }: Attempt,
    token: string,
    timeoutMs: number,
  ): Promise<HandlerTransaction | AttemptResult> {
    const { connection, settings, results } = await this.#commitPipeline.beginUnchained([
      markPrepared(sql`
        select ${BACKEND_COLUMNS},
          set_config('idle_in_transaction_session_timeout', ${getIdleTimeoutMs(timeoutMs)}, true)`),
      this.#receiptStore.buildInsertSql(job, token),
    ]);
    const [[backend], inserted] = results as unknown as [[BackendTransactionId], unknown[]];
    let transaction: HandlerTransaction | undefined;
    try {
      // Another attempt holds the receipt or has just committed it. The next attempt's `findCommittedResult` tells which.
      if (inserted.length === 0) return RETRY_SHORTLY;
      const saveToken = (): Promise<boolean> => this.#receiptStore.saveToken(job, token);
      // The embedded database has only this connection.
      if (!(await this.#database.runInTransactionContext(connection.client, saveToken))) return RELEASED;
      transaction = new HandlerTransaction(this.#database, connection, settings, backend);
      return transaction;
    } finally {
      if (!transaction) await connection.rollBack();
    }
  }

  /** A snoozed job commits without its receipt, since its handler is to run again. */
  async #commit(transaction: HandlerTransaction, token: string, result: unknown): Promise<AttemptResult> {
    const snooze = result instanceof Snooze ? result : undefined;
    const resultJson = result instanceof EncodedResult ? result.json : undefined;
    transaction.revokeAccess();
    try {
      await this.#commitPipeline.commit(transaction.connection, [
        ...transaction.consumeRestoreStatements(),
        ...(snooze ? [this.#receiptStore.buildDeleteSql(token)] : []),
        ...(resultJson ? [this.#receiptStore.buildSaveResultSql(token, resultJson)] : []),
      ]);
    } catch (error) {
      if (getSqlState(error) === IN_FAILED_TRANSACTION) throw createAbortedTransactionError("job");
      // Only the reply may have been lost.
      if (isStatementError(error) || !(await this.#receiptStore.findReceipt(token).catch(() => undefined)))
        throw error;
    }
    if (snooze) return { kind: "snoozed", delayMs: snooze.delayMs };
    return resultJson ? buildSuccess(resultJson) : SUCCEEDED;
  }
}
