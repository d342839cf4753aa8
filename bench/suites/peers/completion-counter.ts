import assert from "node:assert/strict";
import { pollUntil } from "../../fixture/measurement.ts";
import type { JobArgs, JobStore, Queue } from "./adapter.ts";

const MAX_JOB_COUNT = 2 ** 26;

export function waitForNoLiveJobs(store: JobStore): Promise<void> {
  return pollUntil(async () => (await store.countLiveJobs()) === 0, "the last job to finish");
}

/** Numbers the jobs of one run, and verifies that each ran exactly once. */
export class CompletionCounter {
  createdCount = 0;
  handledCount = 0;
  readonly #runCounts = new Uint8Array(MAX_JOB_COUNT);
  readonly #queue: Queue;

  constructor(queue: Queue) {
    this.#queue = queue;
  }

  createArgs(): JobArgs {
    return { n: this.createdCount++ };
  }

  createBatch(size: number): JobArgs[] {
    return Array.from({ length: size }, () => this.createArgs());
  }

  recordRun({ n }: JobArgs): void {
    this.#runCounts[n] = (this.#runCounts[n] ?? 0) + 1;
    this.handledCount++;
  }

  /** Queries the store only after every job has started, so that polling does not slow the worker. */
  async waitUntilDrained(): Promise<void> {
    await pollUntil(() => this.handledCount >= this.createdCount, "every job to start");
    await waitForNoLiveJobs(this.#queue);
  }

  async verifyHandled(): Promise<void> {
    const index = this.#runCounts.subarray(0, this.createdCount).findIndex((runCount) => runCount !== 1);
    assert.equal(index, -1, `Job ${index} ran ${this.#runCounts[index]} times, expected once.`);
    if (!this.#queue.countFinishedJobs) return;
    const count = await this.#queue.countFinishedJobs();
    assert.equal(count, this.createdCount, `Expected ${this.createdCount} finished jobs, counted ${count}.`);
  }

  async verifyStored(): Promise<void> {
    const count = await this.#queue.countLiveJobs();
    assert.equal(count, this.createdCount, `Expected ${this.createdCount} live jobs, counted ${count}.`);
  }
}
