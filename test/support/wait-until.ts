import { setTimeout as sleep } from "node:timers/promises";
import { inspect } from "node:util";

export interface WaitOptions {
  /** `timeout` and `interval` are in milliseconds, as in `expect.poll`. */
  timeout?: number;
  interval?: number;
  /** What is awaited, for the failure message. The default is the condition's source. */
  description?: string;
}

/** Only a failing test waits this long. Concurrent tests on a busy machine can take ten times their usual duration. */
export const WAIT_TIMEOUT_MS = 45_000;

type Truthy<T> = Exclude<T, false | 0 | "" | null | undefined>;

/**
 * Resolves with the condition's first truthy value. A condition that throws is retried.
 * To wait for a specific value, prefer `expect.poll`, which fails with a diff.
 */
export async function waitUntil<T>(
  condition: () => T | Promise<T>,
  options: WaitOptions = {},
): Promise<Truthy<T>> {
  const { timeout = WAIT_TIMEOUT_MS, interval = 20, description = String(condition) } = options;
  const deadline = performance.now() + timeout;
  let lastResult: unknown;
  do {
    try {
      lastResult = await condition();
      if (lastResult) return lastResult as Truthy<T>;
    } catch (error) {
      lastResult = error;
    }
    await sleep(interval);
  } while (performance.now() < deadline);
  throw new Error(`Waited ${timeout} ms for ${description}\nLast result: ${inspect(lastResult)}`);
}
