import { setTimeout as sleep } from "node:timers/promises";

const RETRY_DELAY_MS = 200;

/** Repeats `operation` through any outage. The run bounds it, by ending the process. */
export async function retryUntilSuccess<Result>(operation: () => Promise<Result>): Promise<Result> {
  for (;;) {
    try {
      return await operation();
    } catch (error) {
      console.error(`Retrying in ${RETRY_DELAY_MS} ms after ${error}`);
      await sleep(RETRY_DELAY_MS);
    }
  }
}
