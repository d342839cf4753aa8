import { Info, type Zone } from "luxon";
import type { DayPredicate } from "./day-predicates.ts";
import { DAY_MS, MINUTE_MS } from "./duration.ts";
import { createRange } from "./range.ts";
import { findOffsetTransition, type OffsetTransition } from "./time-zone.ts";

/** The local times that a schedule's ranges of hours cover. */
export interface HourRanges {
  includesDay: DayPredicate;
  /** Minutes since midnight, from 0 to 1439. */
  minutesOfDay: ReadonlySet<number>;
}

export interface WindowState {
  isOpen: boolean;
  /** When the window next closes if `isOpen`, and otherwise when it next opens. */
  changesAt: Date;
}

const MINUTES_PER_DAY = DAY_MS / MINUTE_MS;

/**
 * `ranges` holds `[startMs, endMs)` since midnight, where an end over 24 hours wraps. Returns undefined if they
 * cover the whole day.
 */
export function createHourRanges(
  includesDay: DayPredicate,
  ranges: [startMs: number, endMs: number][],
): HourRanges | undefined {
  const minutes = ranges.flatMap(([startMs, endMs]) =>
    createRange(startMs / MINUTE_MS, endMs / MINUTE_MS - 1),
  );
  const minutesOfDay = new Set(minutes.map((minute) => minute % MINUTES_PER_DAY));
  return minutesOfDay.size < MINUTES_PER_DAY ? { includesDay, minutesOfDay } : undefined;
}

/** A schedule's ranges of hours in its time zone. A wall time is a local time written as if it were UTC. */
export class HourWindow {
  readonly #ranges: HourRanges;
  readonly #zone: Zone;
  /** The times of day at which the state can change, ascending. The last is the next midnight. */
  readonly #boundariesMs: number[];

  constructor(ranges: HourRanges, timeZone: string) {
    const { minutesOfDay } = ranges;
    this.#ranges = ranges;
    this.#zone = Info.normalizeZone(timeZone);
    this.#boundariesMs = createRange(1, MINUTES_PER_DAY)
      .filter(
        (minute) => minute === MINUTES_PER_DAY || minutesOfDay.has(minute) !== minutesOfDay.has(minute - 1),
      )
      .map((minute) => minute * MINUTE_MS);
  }

  getState(at: Date): WindowState {
    let timestamp = at.getTime();
    const isOpen = this.#isOpenAt(timestamp);
    do timestamp = this.#findNextBoundary(isOpen ? timestamp : this.#skipExcludedDays(timestamp));
    while (this.#isOpenAt(timestamp) === isOpen);
    return { isOpen, changesAt: new Date(timestamp) };
  }

  /** `at` if the window is open then, and otherwise the next opening. */
  getEarliestOpenTime(at: Date): Date {
    const { isOpen, changesAt } = this.getState(at);
    return isOpen ? at : changesAt;
  }

  /** The first time from `earliest` on since which the window has stayed open. Undefined if it is closed `now`. */
  findOpenSince(earliest: Date, now: Date): Date | undefined {
    if (!this.#isOpenAt(now.getTime())) return undefined;
    // A window closes at least once in two days, even where daylight saving skips one closing.
    let since = new Date(Math.max(earliest.getTime(), now.getTime() - 2 * DAY_MS));
    for (let next = this.getState(since).changesAt; next <= now; next = this.getState(next).changesAt)
      since = next;
    return since;
  }

  #isOpenAt(timestamp: number): boolean {
    const { at, oldOffsetMs, newOffsetMs } = this.#findNearbyTransition(timestamp);
    // A run at a wall time that daylight saving skips is converted with the old offset, so the window is too.
    const usesOldOffset = timestamp < at + Math.max(newOffsetMs - oldOffsetMs, 0);
    return (
      (usesOldOffset && this.#includesWallTime(timestamp + oldOffsetMs)) ||
      (timestamp >= at && this.#includesWallTime(timestamp + newOffsetMs))
    );
  }

  #includesWallTime(wallTime: number): boolean {
    const midnight = floorToDay(wallTime);
    const { includesDay, minutesOfDay } = this.#ranges;
    return minutesOfDay.has(Math.floor((wallTime - midnight) / MINUTE_MS)) && includesDay(new Date(midnight));
  }

  /** The first time after `timestamp` at which the state can change. */
  #findNextBoundary(timestamp: number): number {
    const { at, oldOffsetMs, newOffsetMs } = this.#findNearbyTransition(timestamp);
    const boundaries = [oldOffsetMs, newOffsetMs].map((offsetMs) => {
      const midnight = floorToDay(timestamp + offsetMs) - offsetMs;
      return (
        midnight + (this.#boundariesMs.find((boundaryMs) => midnight + boundaryMs > timestamp) ?? DAY_MS)
      );
    });
    return Math.min(
      ...[...boundaries, at, at + newOffsetMs - oldOffsetMs].filter((boundary) => boundary > timestamp),
    );
  }

  /** Keeps a margin of one day, which exceeds every UTC offset. */
  #skipExcludedDays(timestamp: number): number {
    let day = floorToDay(timestamp) - DAY_MS;
    while (!this.#ranges.includesDay(new Date(day))) day += DAY_MS;
    return Math.max(timestamp, day - DAY_MS);
  }

  #findNearbyTransition(timestamp: number): OffsetTransition {
    return findOffsetTransition(this.#zone, timestamp - DAY_MS, timestamp + DAY_MS);
  }
}

function floorToDay(time: number): number {
  return Math.floor(time / DAY_MS) * DAY_MS;
}
