import { setImmediate as yieldToEventLoop } from "node:timers/promises";
import {
  getErrorMessage,
  getSqlState,
  isDataException,
  isStatementError,
  LOCK_NOT_AVAILABLE,
} from "../../database/errors.ts";
import type { Notifier } from "../../database/notifier.ts";
import { DuesweepError, type ErrorReporter } from "../../errors.ts";
import { DutyCycleLimiter } from "../../util/duty-cycle-limiter.ts";
import type { Logger } from "../../util/logger.ts";
import { PollingLoop, type Service } from "../../util/polling-loop.ts";
import type { AttemptResult } from "../attempt-result.ts";
import { type ClaimedJob, getAttemptNumber, toAttemptTiming, toJobInfo } from "../claimed-job.ts";
import type { AttemptTiming, EventSink, JobInfo } from "../events.ts";
import { LOGGED_JOB, toMaskedAttemptError } from "../job-secrets.ts";
import { hasLoggableKey } from "../lanes.ts";
import { Completion } from "../store/completion-sql.ts";
import type { CompletionStore } from "../store/completion-store.ts";

export interface CompleterDependencies {
  completionStore: CompletionStore;
  notifier: Notifier;
  events: EventSink;
  logger: Logger;
  reportError: ErrorReporter;
}

export interface CompleterCallbacks {
  onResultsStored(): void;
  /** Whether jobs wait for a slot, so that more results will follow soon. */
  hasPrefetchedJobs(): boolean;
}

const COMPLETION_BATCH_SIZE = 5000;
/** The payload of a NOTIFY must be shorter than 8000 bytes. */
const MAX_IDS_PER_NOTIFICATION = 350;
const MIN_BUSY_INTERVAL_MS = 10;
const MIN_RETRY_INTERVAL_MS = 100;
const RETRY_DUTY_CYCLE = 0.2;
const LOGGED_LOCK_WAIT_MS = 5000;

/**
 * Stores attempts' results in batches, retrying until it succeeds, and then emits their events. A batch that the
 * database rejects moves to a second loop, which bisects it, so that one result never delays the others.
 */
export class Completer implements Service {
  readonly #dependencies: CompleterDependencies;
  readonly #callbacks: CompleterCallbacks;
  readonly #loop: PollingLoop;
  readonly #retryLoop: PollingLoop;
  readonly #retryLimiter = new DutyCycleLimiter(RETRY_DUTY_CYCLE);
  readonly #queued: Completion[] = [];
  /** A stack of rejected batches, and of their parts. */
  readonly #rejectedBatches: Completion[][] = [];
  /** The results whose row is locked, or that the database has rejected alone. They are retried periodically. */
  readonly #deferred: Completion[] = [];
  /** When each result's row was first found locked. Infinity once that has been logged. */
  readonly #lockedAtMs = new WeakMap<Completion, number>();
  readonly #flushResolvers: (() => void)[] = [];
  #pendingCount = 0;
  #queuedReleaseCount = 0;
  #nextBusyBatchAtMs = 0;

  constructor(dependencies: CompleterDependencies, callbacks: CompleterCallbacks) {
    const onError = (error: unknown): void => dependencies.reportError("Completer", error);
    this.#dependencies = dependencies;
    this.#callbacks = callbacks;
    this.#loop = new PollingLoop(() => this.#storeQueuedResults(), onError);
    this.#retryLoop = new PollingLoop(() => this.#retryRejectedResults(), onError);
  }

  get pendingCount(): number {
    return this.#pendingCount;
  }

  /** Whether released jobs wait for their first statement. One that the database has rejected does not count. */
  get isReleasing(): boolean {
    return this.#queuedReleaseCount > 0;
  }

  start(): void {
    this.#loop.start();
    this.#retryLoop.start();
  }

  async stop(): Promise<void> {
    await Promise.all([this.#loop.stop(), this.#retryLoop.stop()]);
  }

  complete(job: ClaimedJob, result: AttemptResult): void {
    this.#pendingCount++;
    if (result.kind === "released") this.#queuedReleaseCount++;
    if (this.#queued.push(new Completion(job, result)) === 1 || !this.#callbacks.hasPrefetchedJobs())
      this.#loop.wake();
  }

  async flush(): Promise<void> {
    if (this.#pendingCount > 0) await new Promise<void>((resolve) => this.#flushResolvers.push(resolve));
  }

  async #storeQueuedResults(): Promise<number> {
    if (this.#queued.length === 0) return Number.POSITIVE_INFINITY;
    // Short jobs that await I/O finish a few at a time, and a statement costs as much as many of them.
    const delayMs = this.#nextBusyBatchAtMs - performance.now();
    if (delayMs > 0 && this.#callbacks.hasPrefetchedJobs()) return delayMs;
    this.#nextBusyBatchAtMs = performance.now() + MIN_BUSY_INTERVAL_MS;
    await yieldToEventLoop();
    const batch = this.#queued.slice(0, COMPLETION_BATCH_SIZE);
    const stored = await this.#dependencies.completionStore.completeJobs(batch).catch((error: unknown) => {
      if (!isStatementError(error)) throw error;
    });
    this.#queued.splice(0, batch.length);
    for (const { result } of batch) if (result.kind === "released") this.#queuedReleaseCount--;
    if (stored) {
      this.#finishBatch(batch, stored);
    } else {
      this.#rejectedBatches.push(batch);
      this.#retryLoop.wake();
    }
    return 0;
  }

  async #retryRejectedResults(): Promise<number> {
    const delayMs =
      this.#deferred.length > 0
        ? this.#retryLimiter.getDelayMs(MIN_RETRY_INTERVAL_MS)
        : Number.POSITIVE_INFINITY;
    const retriesDeferred = delayMs <= 0;
    if (retriesDeferred) this.#rejectedBatches.push(this.#deferred.splice(0, COMPLETION_BATCH_SIZE));
    if (this.#rejectedBatches.length === 0) return delayMs;
    const startedAtMs = performance.now();
    while (this.#rejectedBatches.length > 0 && this.#retryLoop.isRunning) await this.#retryNextBatch();
    if (retriesDeferred) this.#retryLimiter.recordRun(performance.now() - startedAtMs);
    return 0;
  }

  async #retryNextBatch(): Promise<void> {
    const { completionStore } = this.#dependencies;
    let batch = this.#rejectedBatches.pop() as Completion[];
    let stored: Completion[];
    let hasCheckedLocks = false;
    try {
      // One query finds every locked row. Bisection would wait for `lock_timeout` at each of its steps.
      const lockedIds = await completionStore.findLockedJobIds(batch);
      hasCheckedLocks = true;
      for (const completion of batch) if (lockedIds.has(completion.job.id)) this.#deferLocked(completion);
      batch = batch.filter(({ job }) => !lockedIds.has(job.id));
      if (batch.length === 0) return;
      stored = await completionStore.completeJobs(batch);
    } catch (error) {
      if (hasCheckedLocks && isStatementError(error)) return this.#handleRejection(batch, error);
      // An outage or a table lock affects every result alike, so the loop backs off instead of bisecting.
      this.#rejectedBatches.push(batch);
      throw error;
    }
    this.#finishBatch(batch, stored);
  }

  #handleRejection(batch: Completion[], error: unknown): void {
    const completion = batch[0] as Completion;
    if (batch.length > 1) {
      this.#rejectedBatches.push(...splitBatch(batch).reverse());
    } else if (getSqlState(error) === LOCK_NOT_AVAILABLE) {
      this.#deferLocked(completion);
    } else if (isDataException(error) && !completion.usesSafeForm) {
      completion.usesSafeForm = true;
      this.#rejectedBatches.push(batch);
    } else {
      this.#deferred.push(completion);
      const message = `The outcome of job "${completion.job.name}" was rejected, and will be retried: ${getErrorMessage(error)}`;
      this.#dependencies.reportError("Completer", new DuesweepError(message, { cause: error }));
    }
  }

  #deferLocked(completion: Completion): void {
    const nowMs = performance.now();
    this.#deferred.push(completion);
    if (nowMs - this.#lockedAtMs.getOrInsert(completion, nowMs) < LOGGED_LOCK_WAIT_MS) return;
    this.#lockedAtMs.set(completion, Number.POSITIVE_INFINITY);
    this.#dependencies.logger.warn(
      "Completer: a job's outcome is waiting for another transaction's lock",
      buildLogFields(completion.job),
    );
  }

  /** `stored` is the part of `batch` whose claims were still valid. */
  #finishBatch(batch: Completion[], stored: Completion[]): void {
    this.#pendingCount -= batch.length;
    if (this.#pendingCount === 0) for (const resolve of this.#flushResolvers.splice(0)) resolve();
    for (const completion of stored) this.#emitEvents(completion);
    this.#notifyServices(stored);
    this.#callbacks.onResultsStored();
  }

  #notifyServices(completions: Completion[]): void {
    const { notifier } = this.#dependencies;
    let hasReleased = false;
    let settledIds: string[] | undefined;
    for (const { job, result } of completions) {
      const { queue, lane, name, priority, id, optionalFields: fields } = job;
      if (result.kind === "released") notifier.emitLocal("jobs_ready", { queue, lane, priority, id });
      else if (result.kind === "blocked") {
        const stage = result.slotKey ? "awaiting_slot" : "awaiting_rate";
        notifier.emitLocal("job_blocked", {
          stage,
          key: result.slotKey || (result.rateKey ?? ""),
          lane,
          name,
        });
        notifier.emitLocal("blocked_jobs_changed");
      } else if (result.kind !== "finished" || fields?.debounced) notifier.emitLocal("jobs_scheduled");
      if (fields?.slotKey) notifier.emitLocal("slot_released", { key: fields.slotKey, lane, name });
      if (fields?.batchId) notifier.emitLocal("batch_job_finished");
      hasReleased ||= result.kind === "released";
      if (job.notifiesWaiters && (result.kind === "finished" || result.kind === "failed")) {
        settledIds ??= [];
        settledIds.push(id);
      }
    }
    while (settledIds?.length)
      void notifier.publish("jobs_settled", { ids: settledIds.splice(-MAX_IDS_PER_NOTIFICATION) });
    if (hasReleased) void notifier.publish("jobs_requeued");
  }

  #emitEvents({ job, result }: Completion): void {
    const { events, logger } = this.#dependencies;
    switch (result.kind) {
      case "finished":
        if (events.hasListeners("job:finished"))
          events.emit("job:finished", { ...buildEventFields(job), outcome: result.outcome });
        if (result.outcome === "expired")
          logger.warn("A job expired before it started, and was skipped", buildLogFields(job));
        if ("error" in result) logger.info("A job was discarded", buildLogFields(job, result));
        return;
      case "retry":
        logger.warn("A job failed and will be retried", buildLogFields(job, result));
        if (events.hasListeners("job:retrying"))
          events.emit("job:retrying", {
            ...buildEventFields(job),
            error: result.error,
            delayMs: result.delayMs,
          });
        return;
      case "failed":
        logger.error("A job failed", buildLogFields(job, result));
        events.emit("job:failed", { ...buildEventFields(job), error: result.error });
        return;
      case "snoozed":
        events.emit("job:snoozed", { ...buildEventFields(job), delayMs: result.delayMs });
        return;
      case "released":
        if (events.hasListeners("job:released")) events.emit("job:released", buildEventFields(job));
    }
  }
}

/** Separates the results that have an error, whose text is the usual cause of a rejection, or else halves `batch`. */
function splitBatch(batch: Completion[]): Completion[][] {
  const withError = batch.filter(({ result }) => "error" in result);
  if (withError.length > 0 && withError.length < batch.length)
    return [batch.filter(({ result }) => !("error" in result)), withError];
  const middleIndex = batch.length >> 1;
  return [batch.slice(0, middleIndex), batch.slice(middleIndex)];
}

function buildEventFields(job: ClaimedJob): { job: JobInfo } & AttemptTiming {
  return { job: toJobInfo(job), ...toAttemptTiming(job) };
}

function buildLogFields(job: ClaimedJob, failure?: { error?: unknown }): Record<string, unknown> {
  const key = hasLoggableKey(job.lane) ? (JSON.parse(job.args) as { key?: unknown } | null)?.key : undefined;
  const attempt = getAttemptNumber(job);
  const error = failure && toMaskedAttemptError(job, failure.error).message;
  return { job: job.name, id: job.id, lane: job.lane || undefined, key, attempt, error, [LOGGED_JOB]: job };
}
