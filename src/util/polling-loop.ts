import { setLongTimeout } from "./timeout.ts";

/** A background service. `start` and `stop` are idempotent, and `stop` may be called before `start`. */
export interface Service {
  start(): void;
  /** Resolves once the service has stopped. */
  stop(): Promise<void>;
}

const MIN_RETRY_DELAY_MS = 50;
const MAX_RETRY_DELAY_MS = 1000;

/**
 * Calls `poll` repeatedly; it returns the delay in milliseconds before the next call. If it throws, the error
 * goes to `onError` and the loop retries with exponential backoff from `MIN_RETRY_DELAY_MS` to
 * `MAX_RETRY_DELAY_MS`.
 */
export class PollingLoop implements Service {
  readonly #poll: () => Promise<number>;
  readonly #onError: (error: unknown) => void;
  /**
   * Identifies the current `start` call, so that a stopped loop exits even if it is restarted during a poll.
   */
  #runToken: object | undefined;
  #wakeRequested = false;
  #failureCount = 0;
  #loopPromise: Promise<void> | undefined;
  #interruptSleep: (() => void) | undefined;

  constructor(poll: () => Promise<number>, onError: (error: unknown) => void) {
    this.#poll = poll;
    this.#onError = onError;
  }

  get isRunning(): boolean {
    return this.#runToken !== undefined;
  }

  start(): void {
    if (this.#runToken) return;
    this.#runToken = {};
    this.#loopPromise = this.#runLoop(this.#runToken, this.#loopPromise);
  }

  /** Polls now, or immediately after the poll in progress. Does not shorten the backoff after a failure. */
  wake(): void {
    this.#wakeRequested = true;
    if (this.#failureCount === 0) this.#interruptSleep?.();
  }

  async stop(): Promise<void> {
    this.#runToken = undefined;
    this.#interruptSleep?.();
    await this.#loopPromise;
  }

  async #runLoop(runToken: object, previousLoop: Promise<void> | undefined): Promise<void> {
    if (previousLoop) await previousLoop;
    while (this.#runToken === runToken) {
      this.#wakeRequested = false;
      const delayMs = await this.#pollOnce();
      const skipsSleep = delayMs <= 0 || (this.#wakeRequested && this.#failureCount === 0);
      if (this.#runToken === runToken && !skipsSleep) await this.#sleep(delayMs);
    }
  }

  async #pollOnce(): Promise<number> {
    try {
      const delayMs = await this.#poll();
      this.#failureCount = 0;
      return delayMs;
    } catch (error) {
      this.#onError(error);
      return Math.min(MIN_RETRY_DELAY_MS * 2 ** this.#failureCount++, MAX_RETRY_DELAY_MS);
    }
  }

  #sleep(delayMs: number): Promise<void> {
    return new Promise((resolve) => {
      const endSleep = (): void => {
        cancelTimer();
        this.#interruptSleep = undefined;
        resolve();
      };
      const cancelTimer = setLongTimeout(delayMs, endSleep);
      this.#interruptSleep = endSleep;
    });
  }
}
