import { DuesweepError } from "../errors.ts";
import { parseDurationOption } from "../schedule/duration.ts";
import { throwInvalidOption, validateInteger } from "../util/validation.ts";
import { type AttemptResult, toAttemptError } from "./attempt-result.ts";

/** An error class, a predicate, or a list of them. */
export type ErrorMatcher = ErrorTest | ErrorTest[];
type ErrorTest = (abstract new (...args: never[]) => Error) | ((error: Error) => boolean);

export interface RetryOptions {
  /** How many times the job may run before it is failed. Default 10. */
  attempts?: number;
  /** The delay before a retry. By default it grows from 3 seconds to 2 hours, with jitter. */
  backoff?: string | ((attempt: number, error: unknown) => string);
  /** If given, only these errors are retried, and any other fails the job at once. */
  retryOn?: ErrorMatcher;
  /** Errors that end the job without failing it. */
  discardOn?: ErrorMatcher;
  /** How long one attempt may take. */
  timeout?: string;
}

export const RETRY_OPTIONS = ["attempts", "backoff", "retryOn", "discardOn", "timeout"] as const;

const DEFAULT_ATTEMPTS = 10;
const MAX_DEFAULT_BACKOFF_MS = 24 * 3600_000;

/** Maps an error that a handler threw to the attempt's result. */
export class RetryPolicy {
  readonly timeoutMs: number | undefined;
  readonly #options: RetryOptions;

  constructor(owner: string, options: RetryOptions) {
    const { attempts = DEFAULT_ATTEMPTS, backoff, timeout } = options;
    validateInteger(`"attempts" of ${owner}`, attempts, 1, 1_000_000);
    if (backoff !== undefined && typeof backoff !== "function")
      parseDurationOption(`"backoff" of ${owner}`, backoff);
    for (const name of ["retryOn", "discardOn"] as const) {
      if ([options[name] ?? []].flat().every((test) => typeof test === "function")) continue;
      throwInvalidOption(
        `"${name}" of ${owner}`,
        "an error class, a function, or a list of them",
        options[name],
      );
    }
    this.timeoutMs =
      timeout === undefined ? undefined : parseDurationOption(`"timeout" of ${owner}`, timeout);
    this.#options = options;
  }

  /** Never throws: an error in `backoff`, `retryOn` or `discardOn` fails the job, and is stored with it. */
  resolveError(error: unknown, attempt: number): AttemptResult {
    const { attempts = DEFAULT_ATTEMPTS, retryOn, discardOn } = this.#options;
    try {
      if (discardOn && matchesError(discardOn, error))
        return { kind: "finished", outcome: "discarded", error };
      if (attempt >= attempts || (retryOn && !matchesError(retryOn, error))) return { kind: "failed", error };
      return { kind: "retry", error, delayMs: this.#getBackoffMs(attempt, error) };
    } catch (callbackError) {
      const [handlerMessage, callbackMessage] = [error, callbackError].map(
        (thrown) => toAttemptError(thrown, attempt).message,
      );
      const message = `${handlerMessage} It was not retried, since "backoff", "retryOn" or "discardOn" failed: ${callbackMessage}`;
      return { kind: "failed", error: new DuesweepError(message, { cause: error }) };
    }
  }

  #getBackoffMs(attempt: number, error: unknown): number {
    const { backoff } = this.#options;
    if (backoff === undefined) {
      return Math.min((attempt ** 4 + 2) * 1000, MAX_DEFAULT_BACKOFF_MS) * (0.85 + Math.random() * 0.3);
    }
    return parseDurationOption(
      '"backoff"',
      typeof backoff === "function" ? backoff(attempt, error) : backoff,
    );
  }
}

function matchesError(matcher: ErrorMatcher, error: unknown): boolean {
  return [matcher].flat().some((test) => {
    const isClass = test === Error || test.prototype instanceof Error;
    return isClass ? error instanceof test : (test as (error: unknown) => boolean)(error);
  });
}
