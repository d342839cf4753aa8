import type { Topic } from "../../database/notifier.ts";
import { PollingLoop, type Service } from "../../util/polling-loop.ts";
import { waitWithTimeout } from "../../util/timeout.ts";
import { RELEASED } from "../attempt-result.ts";
import type { QueueSelector, WorkerCapabilities } from "../capabilities.ts";
import type { ClaimedJob } from "../claimed-job.ts";
import { type Attempt, createStoppingError } from "./attempt.ts";
import type { ReadyHint } from "./claim-cursors.ts";
import { ClaimPlanner } from "./claim-planner.ts";
import { Claimer } from "./claimer.ts";
import { Executor, type ExecutorDependencies } from "./executor.ts";
import { EventLoopBudget } from "./flow-control.ts";
import { PrefetchBuffer, RecordConnectionSlots } from "./prefetch-buffer.ts";
import { findLaneRunner } from "./runner.ts";

export interface WorkerDependencies extends ExecutorDependencies {
  processLease: ProcessLease;
}

export interface WorkerSettings {
  concurrency: number;
  queues: QueueSelector;
  getPollIntervalMs(): number;
  /** How many jobs whose runner has `usesRecordConnection` may run at present. */
  getRecordConnectionLimit(): number;
  /** How long running jobs may continue after `stop`. */
  gracePeriodMs: number;
}

export interface ShutdownTimeouts {
  /** How long running jobs may continue. */
  gracePeriodMs: number;
  /** How long they then have to react to their `signal`. */
  abortTimeoutMs: number;
}

export interface ProcessLease {
  /** This process's id, for as long as its lease is certain to be valid. */
  getProcessId(): number | undefined;
}

/** After any of these, jobs may be ready anywhere in the index. */
const JOBS_AVAILABLE_TOPICS = [
  "jobs_requeued",
  "jobs_promoted",
  "jobs_relayed",
  "jobs_moved",
  "resumed",
  "lease_renewed",
  "window_opened",
  "pending_work_found",
  "rules_reconciled",
] as const satisfies Topic[];

const MAX_PREFETCH_AGE_MS = 100;
const MAX_PENDING_RESULTS = 10_000;
const CANCELLATION_POLL_INTERVAL_MS = 1000;
const ABORT_TIMEOUT_MS = 1000;
const FLUSH_TIMEOUT_MS = 3000;

/** Keeps its slots filled: the claimer claims jobs, they wait in a buffer, and the executor runs them. */
export class Worker implements Service {
  readonly executor: Executor;
  /** Whether `stop` completed every claim. If not, the jobs are rescued when the lease expires. */
  stoppedCleanly = true;
  readonly #dependencies: WorkerDependencies;
  readonly #settings: WorkerSettings;
  readonly #claimer: Claimer;
  readonly #planner: ClaimPlanner;
  readonly #eventLoopBudget = new EventLoopBudget(() => this.#startPrefetchedJobs());
  readonly #claimLoop: PollingLoop;
  readonly #cancellationLoop: PollingLoop;
  /** The prefetched jobs that need no record connection. */
  readonly #buffer = new PrefetchBuffer();
  readonly #recordSlots: RecordConnectionSlots;
  #releaseTimer: NodeJS.Timeout | undefined;
  #waitsForCapacity = false;
  #subscriptions: (() => void)[] = [];

  constructor(dependencies: WorkerDependencies, settings: WorkerSettings) {
    const { reportError } = dependencies;
    this.#dependencies = dependencies;
    this.#settings = settings;
    this.#claimLoop = new PollingLoop(
      () => this.#claimJobs(),
      (error) => reportError("Claimer", error),
    );
    this.#cancellationLoop = new PollingLoop(
      () => this.executor.abortRevokedAttempts().then(() => CANCELLATION_POLL_INTERVAL_MS),
      (error) => reportError("Cancellation poller", error),
    );
    this.executor = new Executor(dependencies, {
      onSlotReleased: (attempt) => this.#handleSlotRelease(attempt),
      onResultsStored: () => this.#claimIfCapacity(this.#buffer),
      hasPrefetchedJobs: () => this.#prefetchedCount > 0,
      onResume: () => this.#startPrefetchedJobs(),
    });
    this.#recordSlots = new RecordConnectionSlots(settings.getRecordConnectionLimit);
    this.#planner = new ClaimPlanner(dependencies.runners, settings.queues, {
      concurrency: settings.concurrency,
      runningAttempts: this.executor.runningAttempts,
      buffer: this.#buffer,
      recordSlots: this.#recordSlots,
    });
    this.#claimer = new Claimer(dependencies, settings.queues, this.#planner, {
      canClaim: (processId) => this.#isClaimValid(processId) && !this.#isBlocked,
      isSaturated: () => this.#isSaturated,
      onJobsClaimed: (jobs) => this.#acceptJobs(jobs),
      onScanComplete: () => this.#claimLoop.wake(),
    });
  }

  get isIdle(): boolean {
    const { runningAttempts, pendingResultCount } = this.executor;
    const claimedCount = this.#prefetchedCount + runningAttempts.size + pendingResultCount;
    return claimedCount === 0 && !this.#claimer.isClaiming;
  }

  /** The jobs that it could start now, if it has a free slot that is not reserved. */
  getStartableJobs(): WorkerCapabilities | undefined {
    const { runners } = this.#dependencies;
    const { reservedUntilMs = 0 } = this.#planner.reserve;
    const reservedCount = Number(reservedUntilMs > performance.now());
    if (this.executor.busySlotCount + reservedCount >= this.#settings.concurrency) return undefined;
    if (!this.#recordSlots.isFull) return runners;
    const lanes = [...runners.lanes].filter((lane) => !findLaneRunner(runners, lane)?.usesRecordConnection);
    return { jobNames: this.#planner.getCapabilities().jobNames, lanes: new Set(lanes) };
  }

  start(): void {
    if (this.#subscriptions.length > 0) return;
    const { notifier, runners } = this.#dependencies;
    const expectJobs = (hint?: ReadyHint): void => {
      if (!this.#claimer.expectJobs(hint)) return;
      const awaitsSlot = this.#waitsForCapacity && this.executor.busySlotCount >= this.#settings.concurrency;
      if (!awaitsSlot || !hint || findLaneRunner(runners, hint.lane)?.background) this.#claimLoop.wake();
    };
    this.#subscriptions = [
      notifier.subscribe("jobs_ready", expectJobs),
      ...JOBS_AVAILABLE_TOPICS.map((topic) => notifier.subscribe(topic, () => expectJobs())),
      notifier.subscribe("paused", () => this.#releasePrefetchedJobs()),
      notifier.subscribe("cancel_requested", () => this.#cancellationLoop.wake()),
      notifier.subscribe("lease_lost", () => this.#cancellationLoop.wake()),
    ];
    this.executor.start();
    this.#claimLoop.start();
    this.#cancellationLoop.start();
  }

  /** Releases prefetched jobs, waits for running ones, then aborts and releases those that remain. */
  async stop(timeouts?: ShutdownTimeouts): Promise<void> {
    const { executor } = this;
    const { runners, reportError } = this.#dependencies;
    const waitForAttempts = (): Promise<void> =>
      executor.waitUntil(() => executor.runningAttempts.size === 0);
    const stoppingError = createStoppingError();
    for (const unsubscribe of this.#subscriptions.splice(0)) unsubscribe();
    executor.isStopping = true;
    const claimsSettled = this.#claimLoop.stop().then(() => this.#claimer.waitUntilSettled());
    claimsSettled.catch((error) => reportError("Claimer", error));
    this.#releasePrefetchedJobs();

    for (const { job, controller } of executor.runningAttempts) {
      if (runners.findRunner(job.lane, job.name)?.background) controller.abort(stoppingError);
    }
    await waitWithTimeout(timeouts?.gracePeriodMs ?? this.#settings.gracePeriodMs, waitForAttempts());
    for (const { controller } of executor.runningAttempts) controller.abort(stoppingError);
    await waitWithTimeout(timeouts?.abortTimeoutMs ?? ABORT_TIMEOUT_MS, waitForAttempts());
    for (const { controller } of executor.runningAttempts) controller.abandon(stoppingError);

    const stopped = Promise.all([claimsSettled, waitForAttempts(), this.#cancellationLoop.stop()]);
    this.stoppedCleanly = false;
    await waitWithTimeout(
      FLUSH_TIMEOUT_MS,
      stopped.then(() => executor.flush()).then(() => (this.stoppedCleanly = true)),
    );
    await waitWithTimeout(0, executor.stop());
  }

  get #prefetchedCount(): number {
    return this.#buffer.jobs.length + this.#recordSlots.buffer.jobs.length;
  }

  /** A claim cannot see jobs whose release is not stored yet, and would give their slots to later ones. */
  get #isBlocked(): boolean {
    const { isPaused, isReleasing, pendingResultCount } = this.executor;
    return isPaused || isReleasing || pendingResultCount > MAX_PENDING_RESULTS;
  }

  get #isSaturated(): boolean {
    const isBusy = this.executor.busySlotCount >= this.#settings.concurrency || this.#prefetchedCount > 0;
    return isBusy && this.#planner.isLimited;
  }

  /** A process that froze while it waited for a claim may have lost its jobs since. */
  #isClaimValid(processId: number): boolean {
    return !this.executor.isStopping && this.#dependencies.processLease.getProcessId() === processId;
  }

  async #claimJobs(): Promise<number> {
    const planner = this.#planner;
    const pollIntervalMs = this.#settings.getPollIntervalMs();
    const processId = this.#dependencies.processLease.getProcessId();
    this.#waitsForCapacity = this.#isBlocked || planner.hasFullBuffer;
    if (this.#waitsForCapacity || processId === undefined) return pollIntervalMs;

    const startedAtMs = performance.now();
    const result = await this.#claimer.claimJobs(processId);
    if (result !== "empty") return result === "full" ? 0 : 1;
    this.#waitsForCapacity = planner.isLimited || this.#isBlocked;
    if (planner.isLimited && planner.lastReleaseAtMs > startedAtMs) return 1;
    const delayMs = this.#isSaturated ? pollIntervalMs : this.#claimer.getIdleDelayMs(pollIntervalMs);
    const { reservedUntilMs = Number.POSITIVE_INFINITY } = planner.reserve;
    return Math.max(1, Math.min(delayMs, reservedUntilMs - performance.now()));
  }

  #acceptJobs(jobs: ClaimedJob[]): void {
    const { runners } = this.#dependencies;
    if (!this.#isClaimValid((jobs[0] as ClaimedJob).claim.processId)) {
      this.#releasePrefetchedJobs();
      for (const job of jobs) this.executor.completeJob(job, RELEASED);
      return;
    }
    const plainJobs: ClaimedJob[] = [];
    const recordJobs: ClaimedJob[] = [];
    for (const job of jobs) {
      const runner = runners.findRunner(job.lane, job.name);
      if (runner?.background && !this.executor.isPaused) this.executor.startJob(job, performance.now());
      else (runner?.usesRecordConnection ? recordJobs : plainJobs).push(job);
    }
    const getRank = (queue: string): number => this.#settings.queues.getRank(queue);
    this.#buffer.addJobs(plainJobs, getRank);
    this.#recordSlots.buffer.addJobs(recordJobs, getRank);
    this.#startPrefetchedJobs();
  }

  #handleSlotRelease(attempt: Attempt): void {
    const nowMs = performance.now();
    const { runningJobs, buffer } = this.#recordSlots;
    const usedRecordConnection = runningJobs.size > 0 && runningJobs.delete(attempt.job);
    this.#planner.recordSlotRelease(attempt, nowMs);
    this.#fillSlots(nowMs);
    this.#claimIfCapacity(usedRecordConnection ? buffer : this.#buffer);
  }

  #claimIfCapacity(buffer: PrefetchBuffer): void {
    if (!this.#waitsForCapacity || !buffer.needsRefill || this.#isBlocked) return;
    this.#waitsForCapacity = false;
    this.#claimLoop.wake();
  }

  #startPrefetchedJobs(): void {
    this.#fillSlots(performance.now());
    this.#scheduleRelease();
    this.#claimIfCapacity(this.#buffer);
  }

  #fillSlots(nowMs: number): void {
    while (this.executor.busySlotCount < this.#settings.concurrency && !this.executor.isPaused) {
      const buffer = this.#selectBuffer();
      const job = buffer.nextJob;
      if (!job) break;
      if (nowMs - job.claim.claimedAtMs > MAX_PREFETCH_AGE_MS) this.#releaseStaleJobs(buffer);
      else if (this.#eventLoopBudget.hasTime(nowMs)) this.#startNextJob(buffer, nowMs);
      else break;
    }
  }

  /** The buffer whose next job was claimed first, of those that can start. */
  #selectBuffer(): PrefetchBuffer {
    const recordJob = this.#recordSlots.buffer.nextJob;
    if (!recordJob || this.#recordSlots.isFull) return this.#buffer;
    const plainJob = this.#buffer.nextJob;
    if (!plainJob) return this.#recordSlots.buffer;
    const { queues } = this.#settings;
    const order =
      (plainJob.queue === recordJob.queue
        ? plainJob.priority - recordJob.priority
        : queues.getRank(plainJob.queue) - queues.getRank(recordJob.queue)) ||
      plainJob.claim.number - recordJob.claim.number;
    return order < 0 ? this.#buffer : this.#recordSlots.buffer;
  }

  #startNextJob(buffer: PrefetchBuffer, nowMs: number): void {
    const job = buffer.jobs.pop() as ClaimedJob;
    const { busySlotCount } = this.executor;
    this.executor.startJob(job, nowMs);
    if (buffer !== this.#buffer && this.executor.busySlotCount > busySlotCount)
      this.#recordSlots.runningJobs.add(job);
  }

  #scheduleRelease(): void {
    if (this.#releaseTimer) return;
    let delayMs = Number.POSITIVE_INFINITY;
    for (const buffer of [this.#buffer, this.#recordSlots.buffer]) {
      const next = buffer.nextJob;
      if (!next) continue;
      const remainingMs = next.claim.claimedAtMs + MAX_PREFETCH_AGE_MS - performance.now();
      if (remainingMs <= 0) this.#releaseStaleJobs(buffer);
      else delayMs = Math.min(delayMs, remainingMs);
    }
    if (delayMs === Number.POSITIVE_INFINITY) return;
    this.#releaseTimer = setTimeout(() => {
      this.#releaseTimer = undefined;
      this.#scheduleRelease();
    }, delayMs);
  }

  #releaseStaleJobs(buffer: PrefetchBuffer): void {
    this.#planner.recordStaleJobs(buffer.jobs);
    this.#releaseBuffer(buffer);
  }

  #releasePrefetchedJobs(): void {
    this.#releaseBuffer(this.#buffer);
    this.#releaseBuffer(this.#recordSlots.buffer);
  }

  #releaseBuffer(buffer: PrefetchBuffer): void {
    for (const job of buffer.jobs.splice(0).reverse()) this.executor.completeJob(job, RELEASED);
  }
}
