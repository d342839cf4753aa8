import type { Topic } from "../../database/notifier.ts";
import { DutyCycleLimiter } from "../../util/duty-cycle-limiter.ts";
import { Mutex } from "../../util/mutex.ts";
import { PollingLoop, type Service } from "../../util/polling-loop.ts";
import type { DispatchStore } from "../store/dispatch-store.ts";
import { Limiter, type LimiterDependencies, notifyTransitions } from "./limiter.ts";

export interface DispatcherDependencies extends LimiterDependencies {
  dispatchStore: DispatchStore;
}

const BATCH_SCAN_DUTY_CYCLE = 0.1;
const MIN_POLL_INTERVAL_MS = 5;
const LOCKED_RETRY_MS = 50;
const POLL_TOPICS = [
  "jobs_scheduled",
  "blocked_jobs_changed",
  "batch_job_finished",
  "paused",
  "membership_changed",
] as const satisfies Topic[];

/** Makes jobs ready: when they are due, when their limit has capacity, and when their batch has finished. */
export class Dispatcher implements Service {
  readonly #dependencies: DispatcherDependencies;
  readonly #getPollIntervalMs: () => number;
  readonly #loop: PollingLoop;
  readonly #concurrencyLimiter: Limiter;
  readonly #rateLimiter: Limiter;
  readonly #pollDutyCycle = new DutyCycleLimiter(0.5);
  readonly #batchScanDutyCycle = new DutyCycleLimiter(BATCH_SCAN_DUTY_CYCLE);
  // Run concurrently, `dispatchAll` would skip the rows that the loop has locked, and return before they are ready.
  readonly #mutex = new Mutex();
  #subscriptions: (() => void)[] = [];

  constructor(dependencies: DispatcherDependencies, getPollIntervalMs: () => number) {
    this.#dependencies = dependencies;
    this.#getPollIntervalMs = getPollIntervalMs;
    this.#loop = new PollingLoop(
      () => this.#mutex.runExclusive(() => this.#poll()),
      (error) => dependencies.reportError("Dispatcher", error),
    );
    this.#concurrencyLimiter = new Limiter(dependencies, "concurrency");
    this.#rateLimiter = new Limiter(dependencies, "rate");
  }

  start(): void {
    if (this.#subscriptions.length > 0) return;
    const { notifier } = this.#dependencies;
    this.#subscriptions = [
      ...POLL_TOPICS.map((topic) => notifier.subscribe(topic, () => this.#loop.wake())),
      notifier.subscribe("slot_released", (key) => this.#concurrencyLimiter.checkKey(key)),
      notifier.subscribe("job_blocked", (job) =>
        (job.stage === "awaiting_slot" ? this.#concurrencyLimiter : this.#rateLimiter).checkKey(job),
      ),
    ];
    for (const service of [this.#loop, this.#concurrencyLimiter, this.#rateLimiter]) service.start();
  }

  async stop(): Promise<void> {
    for (const unsubscribe of this.#subscriptions.splice(0)) unsubscribe();
    await Promise.all(
      [this.#loop, this.#concurrencyLimiter, this.#rateLimiter].map((service) => service.stop()),
    );
  }

  /** Makes every job ready that can be now. */
  async dispatchAll(): Promise<void> {
    await this.#mutex.runExclusive(async () => {
      const { awaitingBatch } = await this.#dependencies.dispatchStore.summarizePendingJobs();
      if (awaitingBatch) await this.#releaseFollowUps();
      while (await this.#promoteDueJobs());
    });
    await this.#concurrencyLimiter.unblockAll();
    await this.#rateLimiter.unblockAll();
  }

  async #poll(): Promise<number> {
    const throttleMs = this.#pollDutyCycle.getDelayMs(MIN_POLL_INTERVAL_MS);
    if (throttleMs > 0) return throttleMs;
    this.#pollDutyCycle.recordRun(0);

    const summary = await this.#dependencies.dispatchStore.summarizePendingJobs();
    const { nextDueInMs, awaitingSlot, awaitingRate, awaitingBatch } = summary;
    if (awaitingSlot) this.#concurrencyLimiter.requestScan();
    if (awaitingRate) this.#rateLimiter.requestScan();
    const delaysMs = [this.#getPollIntervalMs()];
    if (awaitingBatch) delaysMs.push(await this.#scanBatches());
    if (nextDueInMs !== null && nextDueInMs > 0) delaysMs.push(Math.ceil(nextDueInMs));
    else if (nextDueInMs !== null) delaysMs.push((await this.#promoteDueJobs()) ? 0 : LOCKED_RETRY_MS);
    return Math.min(...delaysMs);
  }

  async #scanBatches(): Promise<number> {
    const throttleMs = this.#batchScanDutyCycle.getDelayMs(0);
    if (throttleMs > 0) return throttleMs;
    const startedAtMs = performance.now();
    const hasReleased = await this.#releaseFollowUps();
    this.#batchScanDutyCycle.recordRun(performance.now() - startedAtMs);
    return hasReleased ? 0 : Number.POSITIVE_INFINITY;
  }

  /** Returns whether there were any. */
  async #promoteDueJobs(): Promise<boolean> {
    const { dispatchStore, notifier } = this.#dependencies;
    const groups = await dispatchStore.promoteDueJobs();
    notifyTransitions(notifier, groups);
    return groups.length > 0;
  }

  /** Returns whether there were any. */
  async #releaseFollowUps(): Promise<boolean> {
    const { dispatchStore, events } = this.#dependencies;
    const batchIds = await dispatchStore.releaseFollowUps();
    for (const id of batchIds) events.emit("batch:ended", { id });
    return batchIds.length > 0;
  }
}
