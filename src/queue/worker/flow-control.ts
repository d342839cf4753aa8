/** A job that runs for longer is slow. The slot of any other job counts as about to be free. */
export const SLOW_JOB_DURATION_MS = 30;
// Both stay below the age at which a worker releases a prefetched job. Slow jobs leave more margin, since they
// often end together.
const PREFETCH_HORIZON_MS = { fast: 60, slow: 30 };
const MAX_PREFETCH_COUNT = 4000;
const MAX_PREFETCH_ARGS_LENGTH = 16_000_000;
const GROWTH_FACTOR = 4;
const SMOOTHING_FACTOR = 0.1;
const EVENT_LOOP_BUDGET_MS = 10;

/**
 * The number of jobs to claim beyond the free slots, which is what `slotCount` slots would finish in
 * `PREFETCH_HORIZON_MS`. Short jobs so come in large batches, and slow ones one per slot, which leaves the rest to
 * other processes.
 */
export function getPrefetchCount(slotCount: number, durationMs: number, maxCount: number): number {
  const horizonMs = PREFETCH_HORIZON_MS[durationMs > SLOW_JOB_DURATION_MS ? "slow" : "fast"];
  return Math.floor(Math.min((Math.max(slotCount, 0) * horizonMs) / durationMs, maxCount));
}

/** Bounds the prefetch that follows a claim of `jobs`, in number and in the size of the arguments. */
export function getMaxPrefetchCount(jobs: { args: string }[]): number {
  const size = jobs.reduce((sum, { args }) => sum + args.length, 1);
  return Math.min(
    jobs.length * GROWTH_FACTOR,
    (jobs.length * MAX_PREFETCH_ARGS_LENGTH) / size,
    MAX_PREFETCH_COUNT,
  );
}

/** The measurements that size the prefetch of one lane. */
export class PrefetchSizer {
  averageDurationMs: number | undefined;
  maxPrefetchCount = 0;

  recordDuration(durationMs: number): void {
    const previousMs = this.averageDurationMs ?? durationMs;
    this.averageDurationMs = Math.max(previousMs + (durationMs - previousMs) * SMOOTHING_FACTOR, 1e-4);
  }

  /** Discards the average, after jobs ran slower than it predicted. */
  reset(): void {
    this.averageDurationMs = undefined;
  }
}

/** Limits how long jobs are started in one event loop iteration. Jobs that never await I/O would delay heartbeats. */
export class EventLoopBudget {
  readonly #resume: () => void;
  #deadlineMs: number | undefined;
  #isExhausted = false;

  /** `resume` is called in the iteration after one that exhausted the budget. */
  constructor(resume: () => void) {
    this.#resume = resume;
  }

  hasTime(nowMs: number): boolean {
    if (this.#deadlineMs === undefined) {
      this.#deadlineMs = nowMs + EVENT_LOOP_BUDGET_MS;
      setImmediate(() => this.#endIteration());
    }
    this.#isExhausted ||= nowMs > this.#deadlineMs;
    return !this.#isExhausted;
  }

  #endIteration(): void {
    const wasExhausted = this.#isExhausted;
    this.#deadlineMs = undefined;
    this.#isExhausted = false;
    if (wasExhausted) this.#resume();
  }
}
