import type { QueueSelector, WorkerCapabilities } from "../capabilities.ts";
import type { ClaimedJob } from "../claimed-job.ts";
import { DEFAULT_LANE } from "../lanes.ts";
import type { ReadyIndexRange } from "../store/claim-store.ts";
import type { Attempt } from "./attempt.ts";
import { MIN_LANES_PER_ROUND, type PlannedClaim, type PrioritizedRange } from "./claim-cursors.ts";
import {
  getMaxPrefetchCount,
  getPrefetchCount,
  PrefetchSizer,
  SLOW_JOB_DURATION_MS,
} from "./flow-control.ts";
import type { PrefetchBuffer, RecordConnectionSlots } from "./prefetch-buffer.ts";
import { findLaneRunner, type RunnerRegistry } from "./runner.ts";
import { type SlotForecast, SlotReserve } from "./slot-reserve.ts";
import { ASSUMED_DURATION_MS, hasPrecedence, type LaneShare, SlotShares } from "./slot-shares.ts";

/** A worker's slots, and the jobs that hold or await them. */
export interface WorkerSlots {
  concurrency: number;
  runningAttempts: ReadonlySet<Attempt>;
  /** The prefetched jobs that need no record connection. */
  buffer: PrefetchBuffer;
  recordSlots: RecordConnectionSlots;
}

interface SlotUsage extends SlotForecast {
  busyCount: number;
  /** The claimed jobs that outlast `SLOW_JOB_DURATION_MS`. */
  slowCount: number;
  slowRecordCount: number;
}

/** While another lane has work, one claim takes at most this fraction of the free slots. */
const CONTENDED_SLOT_FRACTION = 0.25;

/**
 * Decides from which lanes a worker claims, and how many jobs. A round lists the lanes in the order of their
 * shares. Each claim is sized for the first lane, and falls through to those next lanes that could take as many jobs.
 */
export class ClaimPlanner {
  readonly shares: SlotShares;
  readonly reserve: SlotReserve;
  /** Whether the round left out a lane for lack of a slot or a connection. */
  isLimited = false;
  /** The number of ranges that the round left out for lack of a connection. */
  skippedRangeCount = 0;
  lastReleaseAtMs = 0;
  readonly #runners: RunnerRegistry;
  readonly #slots: WorkerSlots;
  /** Stands in for lanes without a history, when there are too many to measure each one first. */
  readonly #newLaneSizer = new PrefetchSizer();
  #hasManyNewLanes = false;
  #maxPrefetchCount = 0;
  #connectionlessCapabilities: WorkerCapabilities | undefined;
  #candidates: PrioritizedRange[] = [];
  /** Measured at the start of the round, for its first claim. */
  #initialUsage: SlotUsage | undefined;
  /** The candidates of the last planned claim are those from `#startIndex` until before `#endIndex`. */
  #startIndex = 0;
  #endIndex = 0;
  readonly #lastQueueOfRank = new Map<number, LaneShare["queue"]>();

  constructor(runners: RunnerRegistry, queues: QueueSelector, slots: WorkerSlots) {
    this.#runners = runners;
    this.#slots = slots;
    this.shares = new SlotShares(queues, slots.concurrency);
    this.reserve = new SlotReserve(slots.concurrency);
  }

  /** Whether the buffers hold enough jobs that no claim is needed. */
  get hasFullBuffer(): boolean {
    const { buffer, recordSlots } = this.#slots;
    return !buffer.needsRefill || (!recordSlots.buffer.needsRefill && !this.#hasConnectionLimit);
  }

  get #hasConnectionLimit(): boolean {
    return this.#slots.recordSlots.getLimit() < this.#slots.concurrency;
  }

  /** The runners' capabilities, without the jobs that need a record connection while none is available. */
  getCapabilities(): WorkerCapabilities {
    const runners = this.#runners;
    if (!this.#hasConnectionLimit || !this.#slots.recordSlots.isFull) return runners;
    if (this.#connectionlessCapabilities?.lanes !== runners.lanes) {
      const jobNames = runners.jobNames.filter(
        (name) => !runners.findRunner(DEFAULT_LANE, name)?.usesRecordConnection,
      );
      this.#connectionlessCapabilities = { jobNames, lanes: runners.lanes };
    }
    return this.#connectionlessCapabilities;
  }

  /** `listRanges` is called once the claimed jobs have been charged to their shares. */
  beginRound(listRanges: () => PrioritizedRange[]): void {
    const { shares } = this;
    this.#initialUsage = this.#measureUsage();
    const candidates = listRanges();
    const newLanes = new Set<LaneShare>();
    for (const { share } of candidates) if (share.sizer.averageDurationMs === undefined) newLanes.add(share);
    this.#hasManyNewLanes = newLanes.size > Math.min(this.#slots.concurrency, MIN_LANES_PER_ROUND / 2);
    for (const { share } of candidates) shares.updateVirtualTime(share);
    this.#candidates = candidates.sort((a, b) => shares.comparePositions(a, b));
    for (const { share } of candidates) this.#lastQueueOfRank.set(share.queue.rank, share.queue);
    this.#startIndex = this.#endIndex = this.skippedRangeCount = 0;
    this.isLimited = false;
    this.reserve.beginRound(candidates, this.#initialUsage.nowMs);
  }

  /** The next claim of the round, after those whose lanes had too few jobs. */
  planClaim(): PlannedClaim | undefined {
    if (this.#endIndex >= this.#candidates.length) return undefined;
    const usage = this.#initialUsage ?? this.#measureUsage();
    this.#initialUsage = undefined;
    const ranges: ReadyIndexRange[] = [];
    let limit = 0;
    for (; this.#endIndex < this.#candidates.length; this.#endIndex++) {
      const candidate = this.#candidates[this.#endIndex] as PrioritizedRange;
      const laneLimit = this.#getClaimLimit(this.#endIndex, usage);
      if (ranges.length === 0 && laneLimit <= 0) {
        this.isLimited = true;
        if (!this.#skipCandidate(candidate)) return undefined;
        continue;
      }
      if (ranges.length === 0) [this.#startIndex, limit] = [this.#endIndex, laneLimit];
      else if (laneLimit < (this.#isSlow(candidate.share) ? limit : limit / 2)) break;
      // An active lane usually has a job. If many had none, the next claim searches as many again.
      else if (ranges.length >= Math.max(limit, this.#startIndex, 2 * MIN_LANES_PER_ROUND)) break;
      ranges.push(candidate.range);
    }
    return ranges.length > 0 ? { capabilities: this.getCapabilities(), ranges, limit } : undefined;
  }

  /**
   * Records the jobs of the last planned claim. If they reached its limit, the round continues with the last lane
   * that had any. Returns whether that is the lane for which the claim was sized.
   */
  recordClaim(jobs: ClaimedJob[], limit: number): boolean {
    const maxPrefetchCount = getMaxPrefetchCount(jobs);
    const claimedLanes = new Map<LaneShare, number>();
    for (const job of jobs) claimedLanes.set(this.shares.getShare(job), job.priority);
    for (const [share, priority] of claimedLanes) {
      this.shares.recordClaim(share, priority);
      share.sizer.maxPrefetchCount = maxPrefetchCount;
    }
    if (jobs.length > 0) this.#maxPrefetchCount = maxPrefetchCount;
    const planned = this.#candidates.slice(this.#startIndex, this.#endIndex);
    const lastIndex = planned.findLastIndex(({ share }) => claimedLanes.has(share));
    const last = planned[lastIndex];
    if (!last) return false;
    const prefetchCount = this.#getPrefetchCount(last, this.#measureUsage());
    this.#getBuffer(last).refillThreshold = prefetchCount / 2;
    if (jobs.length < limit) return false;
    this.#endIndex = this.#startIndex + planned.findIndex(({ share }) => share === last.share);
    return last.share === planned[0]?.share;
  }

  recordSlotRelease({ job, startedAtMs }: Attempt, nowMs: number): void {
    const share = this.shares.getShare(job);
    const durationMs = nowMs - startedAtMs;
    if (share.sizer.averageDurationMs === undefined) this.#newLaneSizer.recordDuration(durationMs);
    share.sizer.recordDuration(durationMs);
    this.shares.recordSlotTime(share, durationMs);
    this.reserve.recordActivity(share);
    this.lastReleaseAtMs = nowMs;
  }

  /** Discards the estimates that led to prefetching `jobs`, which did not start in time. */
  recordStaleJobs(jobs: ClaimedJob[]): void {
    this.#newLaneSizer.reset();
    for (const job of jobs) this.shares.getShare(job).sizer.reset();
  }

  /** Returns whether later lanes may take the slots that `candidate` cannot. */
  #skipCandidate(candidate: PrioritizedRange): boolean {
    const buffer = this.#getBuffer(candidate);
    buffer.refillThreshold = Math.min(buffer.refillThreshold, buffer.jobs.length / 2);
    if (this.reserve.isDenied(candidate.share)) {
      // The reserved slot is not for a job that this lane precedes.
      this.#candidates = this.#candidates.filter(
        (other, index) =>
          index <= this.#endIndex || other.share === candidate.share || !hasPrecedence(candidate, other),
      );
      return true;
    }
    const lacksConnection = buffer === this.#slots.recordSlots.buffer && this.#hasConnectionLimit;
    if (lacksConnection) this.skippedRangeCount++;
    return lacksConnection;
  }

  #getClaimLimit(index: number, usage: SlotUsage): number {
    const candidate = this.#candidates[index] as PrioritizedRange;
    const { share } = candidate;
    const { concurrency, recordSlots } = this.#slots;
    const buffer = this.#getBuffer(candidate);
    if (!buffer.needsRefill) return 0;
    const isSlow = this.#isSlow(share);
    const freeCount = concurrency - (isSlow ? usage.slowCount : usage.busyCount + buffer.jobs.length);
    const prefetchCount = this.#getPrefetchCount(candidate, usage);
    let limit =
      this.reserve.getSlotLimit(candidate, this.#getExpectedMs(share), freeCount, usage) ??
      freeCount + prefetchCount;
    if (buffer === recordSlots.buffer) {
      const usedCount = isSlow ? usage.slowRecordCount : recordSlots.runningJobs.size + buffer.jobs.length;
      limit = Math.min(limit, recordSlots.getLimit() - usedCount + prefetchCount);
    }
    if (!this.#isContended(index)) return limit;
    return Math.min(limit, Math.max(1, prefetchCount, Math.floor(limit * CONTENDED_SLOT_FRACTION)));
  }

  /** Whether a later lane competes for slots with the one at `index`. */
  #isContended(index: number): boolean {
    const candidate = this.#candidates[index] as PrioritizedRange;
    if (this.#lastQueueOfRank.get(candidate.share.queue.rank) !== candidate.share.queue) return true;
    let nextIndex = index + 1;
    while (this.#candidates[nextIndex]?.share === candidate.share) nextIndex++;
    const next = this.#candidates[nextIndex];
    return next !== undefined && !hasPrecedence(candidate, next);
  }

  #getPrefetchCount(candidate: PrioritizedRange, usage: SlotUsage): number {
    const { share } = candidate;
    const { concurrency, recordSlots } = this.#slots;
    const durationMs = this.#getAverageDurationMs(share);
    if (durationMs === undefined) return 0;
    let slotCount = concurrency - usage.slowCount + share.slowJobCount;
    if (this.#getBuffer(candidate) === recordSlots.buffer)
      slotCount = Math.min(slotCount, recordSlots.getLimit() - usage.slowRecordCount + share.slowJobCount);
    else if (this.skippedRangeCount > 0)
      slotCount = Math.min(slotCount, concurrency - recordSlots.getLimit());
    return getPrefetchCount(
      slotCount,
      durationMs,
      Math.max(share.sizer.maxPrefetchCount, this.#maxPrefetchCount),
    );
  }

  #getBuffer({ range }: PrioritizedRange): PrefetchBuffer {
    const { buffer, recordSlots } = this.#slots;
    return findLaneRunner(this.#runners, range.lane)?.usesRecordConnection ? recordSlots.buffer : buffer;
  }

  #getAverageDurationMs({ sizer }: LaneShare): number | undefined {
    return (
      sizer.averageDurationMs ?? (this.#hasManyNewLanes ? this.#newLaneSizer.averageDurationMs : undefined)
    );
  }

  #getExpectedMs(share: LaneShare): number {
    return this.#getAverageDurationMs(share) ?? ASSUMED_DURATION_MS;
  }

  #isSlow(share: LaneShare): boolean {
    return this.#getExpectedMs(share) > SLOW_JOB_DURATION_MS;
  }

  /** Counts the claimed jobs, and charges them to their shares. */
  #measureUsage(): SlotUsage {
    const { runningAttempts, buffer, recordSlots } = this.#slots;
    const nowMs = performance.now();
    const usage = {
      nowMs,
      nextReleaseAtMs: Number.POSITIVE_INFINITY,
      lastChangeAtMs: this.lastReleaseAtMs,
      busyCount: 0,
      slowCount: 0,
      slowRecordCount: 0,
    };
    const addJob = (job: ClaimedJob, startedAtMs: number, usesRecordConnection: boolean): void => {
      const share = this.shares.getShare(job);
      const expectedMs = this.#getExpectedMs(share);
      this.shares.addInFlight(share, expectedMs, nowMs - startedAtMs);
      usage.nextReleaseAtMs = Math.min(usage.nextReleaseAtMs, startedAtMs + expectedMs);
      usage.lastChangeAtMs = Math.max(usage.lastChangeAtMs, startedAtMs);
      if (Math.max(expectedMs, nowMs - startedAtMs) <= SLOW_JOB_DURATION_MS) {
        // A claim finds nothing in a lane whose jobs are all prefetched, but they may yet be released.
        this.reserve.recordActivity(share);
        return;
      }
      share.slowJobCount++;
      usage.slowCount++;
      if (usesRecordConnection) usage.slowRecordCount++;
    };
    this.shares.clearInFlight();
    for (const { job, startedAtMs, holdsSlot } of runningAttempts) {
      if (!holdsSlot) continue;
      usage.busyCount++;
      addJob(job, startedAtMs, recordSlots.runningJobs.has(job));
    }
    for (const job of buffer.jobs) addJob(job, nowMs, false);
    for (const job of recordSlots.buffer.jobs) addJob(job, nowMs, true);
    if (usage.busyCount === 0) usage.lastChangeAtMs = nowMs;
    return usage;
  }
}
