import type { ClaimStore } from "../store/claim-store.ts";
import type { PrioritizedRange } from "./claim-cursors.ts";
import { hasPrecedence, type LanePosition, type LaneShare } from "./slot-shares.ts";

/** What the reserve needs to know of the running jobs. */
export interface SlotForecast {
  nowMs: number;
  /** When the first running job is expected to end. */
  nextReleaseAtMs: number;
  /** When a job last took or released a slot. */
  lastChangeAtMs: number;
}

/** Long jobs are staggered so that a slot is released at least this often. */
const TARGET_RELEASE_INTERVAL_MS = 600;
const MAX_STAGGER_DELAY_MS = 1400;
const SHORT_LANE_ACTIVE_MS = 1000;
const BACKLOG_CHECK_TTL_MS = 250;
// With fewer slots, an idle one costs too large a part of the throughput.
const MIN_CONCURRENCY = 3;

/**
 * Decides when a backlog of long jobs must leave the last slot free. A running job cannot be preempted, so if long
 * jobs took every slot at the same moment, a job that arrived next would wait for their whole duration.
 */
export class SlotReserve {
  /** When the reservation of the current claim round ends. Undefined if it reserved no slot. */
  reservedUntilMs: number | undefined;
  readonly #concurrency: number;
  readonly #backlogChecks = new WeakMap<LaneShare, { hasBacklog: boolean; expiresAtMs: number }>();
  readonly #deniedLanes = new Set<LaneShare>();
  readonly #uncheckedLanes = new Set<LaneShare>();
  #candidates: PrioritizedRange[] = [];
  /** Reservations expire by this time, so that none ends while a slow claim of the round is in flight. */
  #roundStartedAtMs = 0;
  #shortLane: LaneShare | undefined;
  #shortLaneActiveUntilMs = 0;

  constructor(concurrency: number) {
    this.#concurrency = concurrency;
  }

  beginRound(candidates: PrioritizedRange[], nowMs: number): void {
    this.reservedUntilMs = undefined;
    this.#candidates = candidates;
    this.#roundStartedAtMs = nowMs;
    this.#deniedLanes.clear();
    this.#uncheckedLanes.clear();
    this.#shortLaneActiveUntilMs = Math.min(this.#shortLaneActiveUntilMs, nowMs + SHORT_LANE_ACTIVE_MS);
  }

  /** Whether the lane was denied the last slot in the current claim round. */
  isDenied(share: LaneShare): boolean {
    return this.#deniedLanes.has(share);
  }

  /** Records that a job of `share` held or awaited a slot. This expires from the next round on, however late that is. */
  recordActivity(share: LaneShare): void {
    if ((share.sizer.averageDurationMs ?? 0) >= TARGET_RELEASE_INTERVAL_MS) return;
    this.#shortLane = share;
    this.#shortLaneActiveUntilMs = Number.POSITIVE_INFINITY;
  }

  /** How many of `freeCount` slots the lane may take, or undefined if it is not restricted. */
  getSlotLimit(
    candidate: LanePosition,
    expectedMs: number,
    freeCount: number,
    forecast: SlotForecast,
  ): number | undefined {
    const { share } = candidate;
    if (expectedMs < TARGET_RELEASE_INTERVAL_MS || this.#concurrency < MIN_CONCURRENCY) return undefined;
    if (freeCount < 1 || (freeCount === 1 && share.slowJobCount === 0)) return undefined;
    const check = this.#backlogChecks.get(share);
    const isChecked = check !== undefined && check.expiresAtMs > forecast.nowMs;
    if (isChecked && !check.hasBacklog) return undefined;
    const untilMs = Math.max(this.#getYieldEndMs(candidate), this.#getStaggerEndMs(expectedMs, forecast));
    if (untilMs <= this.#roundStartedAtMs) return undefined;
    if (freeCount === 1) {
      this.reservedUntilMs = Math.min(this.reservedUntilMs ?? untilMs, untilMs);
      this.#deniedLanes.add(share);
      if (!isChecked) this.#uncheckedLanes.add(share);
    }
    return freeCount - 1;
  }

  /** Checks the lanes that were denied the last slot. Returns true if one has no backlog, and so may take it. */
  async checkBacklogs(claimStore: Pick<ClaimStore, "countUnclaimedJobs">): Promise<boolean> {
    if (this.#uncheckedLanes.size === 0) return false;
    // Every range of a lane counts, also one that the round did not reach.
    const unchecked = this.#candidates.filter(({ share }) => this.#uncheckedLanes.has(share));
    const counts = await claimStore.countUnclaimedJobs(
      unchecked.map(({ range }) => range),
      this.#concurrency,
    );
    const totals = new Map<LaneShare, number>();
    for (const [index, { share }] of unchecked.entries())
      totals.set(share, (totals.get(share) ?? 0) + (counts[index] as number));
    const expiresAtMs = performance.now() + BACKLOG_CHECK_TTL_MS;
    for (const [share, total] of totals)
      this.#backlogChecks.set(share, { hasBacklog: total >= this.#concurrency, expiresAtMs });
    return totals.values().some((total) => total < this.#concurrency);
  }

  /**
   * The slot stays free for a lane of short jobs that was active recently, even if that lane has used more slot time.
   * It would otherwise repay the difference with the whole duration of a long job.
   */
  #getYieldEndMs(candidate: LanePosition): number {
    const share = this.#shortLane;
    return share && !hasPrecedence(candidate, { share, priority: share.priority })
      ? this.#shortLaneActiveUntilMs
      : 0;
  }

  /** The slot stays free until another is about to be released. Once jobs are staggered, that is always so. */
  #getStaggerEndMs(expectedMs: number, { nowMs, nextReleaseAtMs, lastChangeAtMs }: SlotForecast): number {
    const intervalMs = Math.max(TARGET_RELEASE_INTERVAL_MS, expectedMs / this.#concurrency);
    return Math.min(
      Math.min(nextReleaseAtMs, nowMs + expectedMs) - intervalMs,
      lastChangeAtMs + MAX_STAGGER_DELAY_MS,
    );
  }
}
