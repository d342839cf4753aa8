import type { RecurringEntry } from "../config/entry.ts";
import { type QueryExecutor, sql } from "../database/sql.ts";
import { JobInserter, type JobInserterOptions } from "../queue/enqueue/job-inserter.ts";
import type { EnqueueResult, InsertBatch } from "../queue/insert-options.ts";
import type { JobWaiter } from "../queue/job-waiter.ts";
import type { InsertGuard, InsertStore } from "../queue/store/insert-store.ts";
import type { ProcessStore } from "../queue/store/process-store.ts";
import type { RedactionStore } from "../queue/store/redaction-store.ts";
import type { StepHooks } from "../queue/worker/job-context.ts";

export interface RedirectTarget {
  inserter: JobInserter;
  jobWaiter: JobWaiter;
  processStore: ProcessStore;
  redactionStore: RedactionStore;
  waitUntilReady(): Promise<void> | undefined;
}

/** The hooks that `duesweep/testing` sets on an app. None is set in production. */
export interface AppHooks extends StepHooks {
  /** Returns the context of the app that receives this app's schema checks, enqueues and waits, if there is one. */
  getRedirectTarget?(): RedirectTarget | undefined;
  /** Wraps `start()` and `run()`, whose async context the handlers inherit. */
  runInAsyncContext?<Result>(callback: () => Result): Result;
  /** Returns the transaction for an enqueue that has no `tx`. */
  getDefaultTransaction?: (() => QueryExecutor) | undefined;
  /** Transforms each entry of recurring.yml after it is read. */
  rewriteEntry?(entry: RecurringEntry): RecurringEntry;
  /** Rejects if jobs must not be inserted in `transaction`. */
  validateTransaction?(transaction: QueryExecutor): Promise<void>;
}

/** Applies the app's hooks to each insert. */
export class HookedJobInserter extends JobInserter {
  readonly #hooks: AppHooks;

  constructor(store: InsertStore, options: JobInserterOptions, hooks: AppHooks) {
    super(store, options);
    this.#hooks = hooks;
  }

  override insert(batches: InsertBatch[], guard?: InsertGuard): Promise<EnqueueResult[]> {
    const target = this.#hooks.getRedirectTarget?.();
    if (target) return target.inserter.insert(batches, guard);
    const transaction = this.#hooks.getDefaultTransaction?.();
    if (!transaction) return super.insert(batches, guard);
    return guard
      ? this.#insertGuarded(transaction, batches, guard)
      : this.insertInTransaction(transaction, batches);
  }

  /** `guard` runs last here, because its receipt is kept in memory and a rollback would not remove it. */
  async #insertGuarded(
    session: QueryExecutor,
    batches: InsertBatch[],
    guard: InsertGuard,
  ): Promise<EnqueueResult[]> {
    await session.query(sql`begin`);
    const results = await this.insertInTransaction(session, batches);
    await session.query(sql`commit`);
    await guard(session);
    return results;
  }

  override insertInTransaction(transaction: QueryExecutor, batches: InsertBatch[]): Promise<EnqueueResult[]> {
    const target = this.#hooks.getRedirectTarget?.();
    if (target) return target.inserter.insertInTransaction(transaction, batches);
    const validation = this.#hooks.validateTransaction?.(transaction);
    return validation
      ? validation.then(() => super.insertInTransaction(transaction, batches))
      : super.insertInTransaction(transaction, batches);
  }
}
