const SAMPLE_COUNT = 3;

/** Limits a repeated operation with a data-dependent duration to the fraction `dutyCycle` of elapsed time. */
export class DutyCycleLimiter {
  readonly #idleToBusyRatio: number;
  #lastFinishedAt = Number.NEGATIVE_INFINITY;
  #recentDurationsMs = [0];

  constructor(dutyCycle: number) {
    this.#idleToBusyRatio = 1 / dutyCycle - 1;
  }

  recordRun(durationMs: number): void {
    this.#lastFinishedAt = performance.now();
    this.#recentDurationsMs = [...this.#recentDurationsMs, durationMs].slice(-SAMPLE_COUNT);
  }

  /**
   * Milliseconds until the next run, which is at least `minIntervalMs` after the last. Zero or less means
   * now.
   */
  getDelayMs(minIntervalMs: number): number {
    // Use the minimum of the recent samples. A run slowed by a stall does not reflect the data, and would
    // cause a delay many times as long as the stall.
    const durationMs = Math.min(...this.#recentDurationsMs);
    return (
      this.#lastFinishedAt + Math.max(minIntervalMs, durationMs * this.#idleToBusyRatio) - performance.now()
    );
  }
}
