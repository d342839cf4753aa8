import { DAY_MS } from "./duration.ts";

/**
 * The wall time from which intervals are counted. It is a Sunday and 1 January, so every unit is aligned to
 * it.
 */
export const SCHEDULE_EPOCH = Date.UTC(2023, 0, 1);

/** Tests a calendar day. `wallMidnight` is the day's local midnight, encoded as if it were UTC. */
export type DayPredicate = (wallMidnight: Date) => boolean;

export function matchAll(predicates: DayPredicate[]): DayPredicate {
  return (day) => predicates.every((predicate) => predicate(day));
}

export function matchAny(predicates: DayPredicate[]): DayPredicate {
  return (day) => predicates.some((predicate) => predicate(day));
}

/** January is 1. */
export function matchMonths(months: number[]): DayPredicate {
  return (day) => months.includes(day.getUTCMonth() + 1);
}

/** Sunday is 0. */
export function matchWeekdays(weekdays: number[]): DayPredicate {
  return (day) => weekdays.includes(day.getUTCDay());
}

/**
 * Negative values count from the end of the month, so -1 is its last day. The range wraps if `from` is after
 * `to`.
 */
export function matchDates(from: number, to = from): DayPredicate {
  const wraps = Math.sign(from) === Math.sign(to) ? from > to : from < 0;
  return (day) => {
    const date = day.getUTCDate();
    const dateFromEnd = from < 0 || to < 0 ? -1 - countRemainingDaysInMonth(day) : 0;
    const meetsLowerBound = (from < 0 ? dateFromEnd : date) >= from;
    const meetsUpperBound = (to < 0 ? dateFromEnd : date) <= to;
    return wraps ? meetsLowerBound || meetsUpperBound : meetsLowerBound && meetsUpperBound;
  };
}

/** Matches the `nth` occurrence of `weekday` in a month; -1 is the last. */
export function matchNthWeekday(nth: number, weekday: number): DayPredicate {
  const isInWeek = nth > 0 ? matchDates(nth * 7 - 6, nth * 7) : matchDates(nth * 7, nth * 7 + 6);
  return matchAll([matchWeekdays([weekday]), isInWeek]);
}

export function matchEveryNth(count: number, unit: "day" | "week" | "month" | "year"): DayPredicate {
  const epochYear = new Date(SCHEDULE_EPOCH).getUTCFullYear();
  const countUnitsSinceEpoch = {
    day: (day: Date): number => (day.getTime() - SCHEDULE_EPOCH) / DAY_MS,
    week: (day: Date): number => Math.floor((day.getTime() - SCHEDULE_EPOCH) / (7 * DAY_MS)),
    month: (day: Date): number => (day.getUTCFullYear() - epochYear) * 12 + day.getUTCMonth(),
    year: (day: Date): number => day.getUTCFullYear() - epochYear,
  }[unit];
  return (day) => countUnitsSinceEpoch(day) % count === 0;
}

function countRemainingDaysInMonth(day: Date): number {
  return (Date.UTC(day.getUTCFullYear(), day.getUTCMonth() + 1, 1) - day.getTime()) / DAY_MS - 1;
}
