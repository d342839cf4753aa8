import { type AttemptResult, CANCELLED, EXPIRED, INTERRUPTED, RELEASED } from "../attempt-result.ts";
import { type ClaimedJob, toJobInfo } from "../claimed-job.ts";
import type { Middleware } from "../middleware.ts";
import type { RetryPolicy } from "../retry-policy.ts";
import type { ClaimStore } from "../store/claim-store.ts";
import type { TimingRecorder } from "../timings/recorder.ts";
import {
  Attempt,
  type AttemptDependencies,
  createCancelledError,
  createClaimLostError,
  JobAbortedError,
} from "./attempt.ts";
import { Completer, type CompleterCallbacks, type CompleterDependencies } from "./completer.ts";
import { CrashIsolator } from "./crash-isolator.ts";
import type { Runner, RunnerRegistry } from "./runner.ts";

export interface ExecutorDependencies extends CompleterDependencies {
  claimStore: ClaimStore;
  runners: RunnerRegistry;
  middleware: Middleware[];
  leaseMs: number;
  timingRecorder: TimingRecorder;
}

export interface ExecutorCallbacks extends CompleterCallbacks {
  onSlotReleased(attempt: Attempt): void;
  /** `isPaused` has become false. */
  onResume(): void;
}

/** Runs the jobs that a worker has claimed, from the call of their runner until their results are stored. */
export class Executor {
  readonly runningAttempts = new Set<Attempt>();
  busySlotCount = 0;
  startedCount = 0;
  readonly #dependencies: ExecutorDependencies;
  readonly #attemptDependencies: AttemptDependencies;
  readonly #completer: Completer;
  readonly #crashIsolator: CrashIsolator;
  #isStopping = false;
  #waiters: { condition: () => boolean; resolve: () => void }[] = [];

  constructor(dependencies: ExecutorDependencies, callbacks: ExecutorCallbacks) {
    this.#dependencies = dependencies;
    this.#attemptDependencies = {
      middleware: dependencies.middleware,
      logger: dependencies.logger,
      isWorkerStopping: () => this.isStopping,
      onSlotReleased: (attempt) => {
        this.busySlotCount--;
        callbacks.onSlotReleased(attempt);
      },
    };
    this.#completer = new Completer(dependencies, callbacks);
    this.#crashIsolator = new CrashIsolator(dependencies, this, callbacks.onResume);
  }

  get isStopping(): boolean {
    return this.#isStopping;
  }

  set isStopping(isStopping: boolean) {
    this.#isStopping = isStopping;
    this.#resolveWaiters();
  }

  /** Whether a poison candidate must run with no other job beside it. The caller then starts none. */
  get isPaused(): boolean {
    return this.#crashIsolator.isWorkerPaused;
  }

  /** The number of results that are not stored yet. */
  get pendingResultCount(): number {
    return this.#completer.pendingCount;
  }

  get isReleasing(): boolean {
    return this.#completer.isReleasing;
  }

  start(): void {
    this.isStopping = false;
    this.#completer.start();
  }

  async stop(): Promise<void> {
    await Promise.all([this.#completer.stop(), this.#crashIsolator.waitUntilIdle()]);
  }

  flush(): Promise<void> {
    return this.#completer.flush();
  }

  startJob(job: ClaimedJob, nowMs: number): void {
    const { runners } = this.#dependencies;
    const runner = runners.findRunner(job.lane, job.name);
    if (!runner || job.optionalFields?.cancelled) {
      this.completeJob(job, runner ? CANCELLED : RELEASED);
      return;
    }
    const attempt = new Attempt(job, this.#attemptDependencies, nowMs, !runner.background);
    if (attempt.holdsSlot) this.busySlotCount++;
    this.runningAttempts.add(attempt);
    if (job.optionalFields?.crashes) void this.#performAfterAdmission(attempt, runner);
    else this.#performAttempt(attempt, runner);
  }

  async #performAfterAdmission(attempt: Attempt, runner: Runner): Promise<void> {
    const isAdmitted = await this.#crashIsolator.admitAttempt(attempt);
    const { abortError } = attempt.controller;
    if (isAdmitted && !abortError) return this.#performAttempt(attempt, runner);
    this.#removeAttempt(attempt, abortError?.reason === "cancelled" ? CANCELLED : RELEASED);
  }

  #performAttempt(attempt: Attempt, runner: Runner): void {
    const { events } = this.#dependencies;
    const { job } = attempt;
    this.startedCount++;
    // `attempt.startedAtMs` is too early: it precedes an admission, and the other handlers that start in this turn.
    const startedAtMs = performance.now();
    if (events.hasListeners("job:started")) {
      const queueWaitMs = job.waitBeforeClaimMs + (startedAtMs - job.claim.claimedAtMs);
      events.emit("job:started", { job: toJobInfo(job), queueWaitMs });
    }
    runner.perform(attempt).then(
      (result) => this.#finishAttempt(attempt, result, startedAtMs),
      (error: unknown) =>
        this.#finishAttempt(attempt, resolveAttemptError(attempt, runner.retries, error), startedAtMs),
    );
  }

  completeJob(job: ClaimedJob, result: AttemptResult): void {
    this.#completer.complete(job, result);
  }

  /** Aborts the running jobs that were cancelled, or whose claims are no longer valid. */
  async abortRevokedAttempts(): Promise<void> {
    const attempts = [...this.runningAttempts];
    if (attempts.length === 0) return;
    const rows = await this.#dependencies.claimStore.listClaims(attempts.map(({ job }) => job.id));
    const rowsById = new Map(rows.map((row) => [row.id, row]));
    for (const { job, controller } of attempts) {
      const row = rowsById.get(job.id);
      if (row?.processId !== job.claim.processId || row.claim !== job.claim.number) {
        controller.abandon(createClaimLostError(job));
      } else if (row.cancelled) {
        controller.abort(createCancelledError(job));
      }
    }
  }

  /** Resolves once `condition` is true. It is evaluated whenever an attempt finishes, and at a stop. */
  async waitUntil(condition: () => boolean): Promise<void> {
    if (!condition()) await new Promise<void>((resolve) => this.#waiters.push({ condition, resolve }));
  }

  #finishAttempt(attempt: Attempt, result: AttemptResult, startedAtMs: number): void {
    // These two results are returned before the handler is called.
    if (result !== EXPIRED && result.kind !== "blocked") {
      const { job } = attempt;
      job.runTimeMs = performance.now() - startedAtMs;
      job.startDelayMs = startedAtMs - job.claim.claimedAtMs;
      const queueWaitMs = job.waitBeforeClaimMs + job.startDelayMs;
      this.#dependencies.timingRecorder.recordAttempt(job.name, result, job.runTimeMs, queueWaitMs);
    }
    this.#removeAttempt(attempt, result === RELEASED ? INTERRUPTED : result);
  }

  #removeAttempt(attempt: Attempt, result: AttemptResult): void {
    this.runningAttempts.delete(attempt);
    this.completeJob(attempt.job, result);
    attempt.releaseSlot();
    this.#resolveWaiters();
  }

  #resolveWaiters(): void {
    if (this.#waiters.length === 0) return;
    const satisfied = this.#waiters.filter(({ condition }) => condition());
    this.#waiters = this.#waiters.filter((waiter) => !satisfied.includes(waiter));
    for (const { resolve } of satisfied) resolve();
  }
}

/** Any error that a handler throws after an abort is attributed to the abort. */
export function resolveAttemptError(
  { controller, number }: Attempt,
  retries: RetryPolicy,
  error: unknown,
): AttemptResult {
  const { reason } = controller.abortError ?? (error instanceof JobAbortedError ? error : {});
  if (reason === "cancelled") return CANCELLED;
  if (reason === "stopping" || reason === "lost") return RELEASED;
  return retries.resolveError(error, number);
}
