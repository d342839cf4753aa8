import type { Zone } from "luxon";
import { ConfigError } from "../errors.ts";
import { type DayPredicate, SCHEDULE_EPOCH } from "./day-predicates.ts";
import { DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS } from "./duration.ts";
import type { HourRanges } from "./hour-window.ts";
import { getMaxAdjacentGap, sortUnique } from "./range.ts";
import { findOffsetTransition, getDaylightSavingShiftMs, getUtcOffsetMs } from "./time-zone.ts";

/**
 * The run times of a schedule, independent of its syntax. Timestamps are in milliseconds since the Unix
 * epoch.
 */
export interface Recurrence {
  /** Set if the schedule names a range of hours. Every run lies within it. */
  readonly hourRanges?: HourRanges | undefined;
  /** The first run strictly later than `after`. */
  findNextRun(after: number, zone: Zone): number;
  /** An upper bound on the time between two consecutive runs. */
  getMaxGapMs(zone: Zone): number;
}

/**
 * Runs at a fixed interval of elapsed time, regardless of UTC offset transitions. It counts from
 * `SCHEDULE_EPOCH` rather than from process start, so that all processes compute the same runs and a restart
 * does not shift them.
 */
export class IntervalRecurrence implements Recurrence {
  readonly #intervalMs: number;
  readonly #runOffsetsMs: number[];

  /** `runOffsetsMs` are the offsets of the runs from the start of each interval. */
  constructor(intervalMs: number, runOffsetsMs: number[]) {
    this.#intervalMs = intervalMs;
    this.#runOffsetsMs = sortUnique([...runOffsetsMs, intervalMs + Math.min(...runOffsetsMs)]);
  }

  findNextRun(after: number, zone: Zone): number {
    const epoch = SCHEDULE_EPOCH - getUtcOffsetMs(zone, SCHEDULE_EPOCH);
    const start = epoch + Math.floor((after - epoch) / this.#intervalMs) * this.#intervalMs;
    return start + Math.min(...this.#runOffsetsMs.filter((offsetMs) => start + offsetMs > after));
  }

  getMaxGapMs(): number {
    return getMaxAdjacentGap(this.#runOffsetsMs);
  }
}

/** The calendar repeats every 400 years, so a day predicate with no match in that span never matches. */
const GREGORIAN_CYCLE_MS = 146_097 * DAY_MS;
/** 28 years contain every combination of leap or common year and first weekday. */
const WEEKDAY_CYCLE_MS = 10_227 * DAY_MS;

/**
 * Runs at fixed local times on the days that match `includesDay`. A wall time is a local time encoded as if
 * it were UTC, so every day has 24 hours. The zone is applied only to convert a wall time to a timestamp.
 */
export class CalendarRecurrence implements Recurrence {
  readonly hourRanges: HourRanges | undefined;
  readonly #includesDay: DayPredicate;
  readonly #minuteOffsetsMs: number[];
  readonly #secondOffsetsMs: number[];
  readonly #runsEveryHour: boolean;

  constructor(includesDay: DayPredicate, minutesOfDay: number[], seconds: number[], hourRanges?: HourRanges) {
    this.hourRanges = hourRanges;
    this.#includesDay = includesDay;
    this.#minuteOffsetsMs = sortUnique(minutesOfDay).map((minute) => minute * MINUTE_MS);
    this.#secondOffsetsMs = sortUnique(seconds).map((second) => second * SECOND_MS);
    this.#runsEveryHour = new Set(minutesOfDay.map((minute) => Math.floor(minute / 60))).size === 24;
    // Throws a `ConfigError` if no day matches `includesDay`.
    this.#findFirstDayFrom(SCHEDULE_EPOCH);
  }

  findNextRun(after: number, zone: Zone): number {
    let from = after;
    for (;;) {
      const run = this.#findNextNearbyRun(from, zone);
      if (run <= from + DAY_MS) return run;
      // The UTC offset may differ by then, so recompute a run more than a day away from one day before it.
      from = run - DAY_MS;
    }
  }

  getMaxGapMs(zone: Zone): number {
    const days = [this.#findFirstDayFrom(SCHEDULE_EPOCH)];
    for (
      let day = days[0] ?? SCHEDULE_EPOCH;
      day < SCHEDULE_EPOCH + WEEKDAY_CYCLE_MS || days.length < 30;
      days.push(day)
    ) {
      day = this.#findFirstDayFrom(day + DAY_MS);
    }
    const [minuteSpanMs, secondSpanMs] = [getSpan(this.#minuteOffsetsMs), getSpan(this.#secondOffsetsMs)];
    const wallGapMs = Math.max(
      getMaxAdjacentGap(this.#secondOffsetsMs),
      getMaxAdjacentGap(this.#minuteOffsetsMs) - secondSpanMs,
      getMaxAdjacentGap(days) - minuteSpanMs - secondSpanMs,
    );
    const shiftMs = getDaylightSavingShiftMs(zone);
    return wallGapMs + (this.#runsEveryHour && wallGapMs <= HOUR_MS ? shiftMs % HOUR_MS : shiftMs);
  }

  /**
   * Converts wall times with the old UTC offset before a transition and with the new offset after it. A
   * recurrence that runs every hour switches offsets at the transition itself, which keeps its cadence. Any
   * other switches at a single wall time, so each wall time maps to exactly one timestamp: a repeated time to
   * its first occurrence, and a skipped time to one after the transition.
   */
  #findNextNearbyRun(after: number, zone: Zone): number {
    const transition = findOffsetTransition(zone, after - DAY_MS, after + 2 * DAY_MS);
    const switchWallTime = transition.at + Math.max(transition.oldOffsetMs, transition.newOffsetMs);
    const oldOffsetEnd = this.#runsEveryHour ? transition.at + transition.oldOffsetMs : switchWallTime;
    const newOffsetStart = this.#runsEveryHour ? transition.at + transition.newOffsetMs : switchWallTime;

    const oldOffsetWallTime = this.#findNextWallTime(after + transition.oldOffsetMs);
    if (transition.at === Infinity) return oldOffsetWallTime - transition.oldOffsetMs;
    const newOffsetWallTime = this.#findNextWallTime(
      Math.max(after + transition.newOffsetMs, newOffsetStart - 1),
    );
    return Math.min(
      oldOffsetWallTime < oldOffsetEnd ? oldOffsetWallTime - transition.oldOffsetMs : Infinity,
      newOffsetWallTime - transition.newOffsetMs,
    );
  }

  #findNextWallTime(after: number): number {
    const today = Math.floor(after / DAY_MS) * DAY_MS;
    const nextTimeOfDayMs = this.#includesDay(new Date(today))
      ? this.#findNextTimeOfDay(after - today)
      : Infinity;
    return nextTimeOfDayMs < DAY_MS
      ? today + nextTimeOfDayMs
      : this.#findFirstDayFrom(today + DAY_MS) + this.#findNextTimeOfDay(-1);
  }

  #findNextTimeOfDay(timeOfDayMs: number): number {
    const lastSecondMs = this.#secondOffsetsMs.at(-1) ?? 0;
    const minute = this.#minuteOffsetsMs.find((minute) => minute + lastSecondMs > timeOfDayMs) ?? Infinity;
    return minute + (this.#secondOffsetsMs.find((second) => minute + second > timeOfDayMs) ?? 0);
  }

  #findFirstDayFrom(start: number): number {
    for (let day = start; day < start + GREGORIAN_CYCLE_MS; day += DAY_MS) {
      if (this.#includesDay(new Date(day))) return day;
    }
    throw new ConfigError('it would never run, as there is no such day. For a month\'s end, write "last".');
  }
}

function getSpan(sorted: number[]): number {
  return (sorted.at(-1) ?? 0) - (sorted[0] ?? 0);
}
