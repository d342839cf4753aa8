import { ConfigError } from "../../errors.ts";
import { type DayPredicate, matchAny, matchDates, matchNthWeekday } from "../day-predicates.ts";
import { DAY_MS, type DurationUnit, HOUR_MS, MINUTE_MS, parseDuration, SECOND_MS } from "../duration.ts";
import { createWrappingRange } from "../range.ts";
import { WEEKDAYS } from "./tokenizer.ts";

export interface Frequency {
  count: number;
  unit: Exclude<DurationUnit, "millisecond">;
}

export function parseFrequency(amounts: string): Frequency {
  const { months, milliseconds } = parseDuration(amounts);
  const [, count, unit] = /^(\d+) (?!milli)(\w+) $/.exec(amounts) ?? [];
  if (unit) return { count: Number(count), unit: unit as Frequency["unit"] };
  if (milliseconds === 0) return { count: months, unit: "month" };
  if (months === 0 && milliseconds % SECOND_MS === 0)
    return { count: milliseconds / SECOND_MS, unit: "second" };
  throw new ConfigError(
    `"${amounts.trim()}" is neither whole seconds nor whole months. Write "every 90 seconds", for example.`,
  );
}

/** Returns the bounds of each range in a list. A single item is a range with equal bounds. */
function parseRanges(text: string, itemPattern: string): [from: string, to: string][] {
  const matches = text.matchAll(
    RegExp(`(${itemPattern})\\w* (?:day )?(?:to (?:the )?(${itemPattern}))?`, "g"),
  );
  return [...matches].map(([, from = "", to = from]) => [from, to]);
}

export function parseNames(text: string, names: string[], firstValue: number): number[] {
  return parseRanges(text, names.join("|"))
    .flatMap(([from, to]) => createWrappingRange(names.indexOf(from), names.indexOf(to), 0, names.length - 1))
    .map((index) => firstValue + index);
}

export function parseWeekdays(text: string): number[] {
  const expanded = text.replaceAll("weekday", "monday to friday").replaceAll("weekend", "saturday to sunday");
  return parseNames(expanded, WEEKDAYS, 0);
}

export function parseDates(text: string): DayPredicate {
  const parseDate = (word: string): number =>
    word === "last" ? -1 : parseIntegerInRange(word, 1, 31, "day of the month");
  return matchAny(
    parseRanges(text, "\\d+|last").map(([from, to]) => matchDates(parseDate(from), parseDate(to))),
  );
}

export function parseNthWeekdays(text: string): DayPredicate {
  const groups = [...text.matchAll(RegExp(`(.+?)(${WEEKDAYS.join("|")})`, "g"))];
  return matchAny(
    groups.flatMap(([, ordinals = "", weekday = ""]) =>
      parseRanges(ordinals, "\\d+|last").map(([nth]) =>
        matchNthWeekday(
          nth === "last" ? -1 : parseIntegerInRange(nth, 1, 5, "week of the month"),
          WEEKDAYS.indexOf(weekday),
        ),
      ),
    ),
  );
}

export function parseMinutesOrSeconds(text: string, unit: "minute" | "second"): number[] {
  return parseRanges(text.replaceAll("minute ", ""), "\\d+").flatMap(([from, to]) =>
    createWrappingRange(parseIntegerInRange(from, 0, 59, unit), parseIntegerInRange(to, 0, 59, unit), 0, 59),
  );
}

function parseIntegerInRange(digits: string, min: number, max: number, label: string): number {
  const value = Number(digits);
  if (value >= min && value <= max) return value;
  throw new ConfigError(`"${digits}" is not a ${label}. Write ${min} to ${max}.`);
}

/** Matches an unambiguous time of day, which a bare number is not. */
export const EXPLICIT_TIME = String.raw`(?:(?:12(?::00)? )?(?:noon|midnight) |\d+(?:[:.]\d+){0,2} (?:oclock )?[ap]m |\d+(?::\d+){1,2} |\d+ oclock )`;
export const TIME = String.raw`(?:${EXPLICIT_TIME}|\d+(?:\.\d\d)? )`;

const TIME_COMPONENTS_PATTERN = /^(\d\d?)(?:[:.]?([0-5]\d)(?::([0-5]\d))?)? (?:oclock )?(?:([ap]m) )?$/;

/** Returns milliseconds since midnight. */
export function parseTimeOfDay(time: string): number {
  if (time.includes("noon")) return 12 * HOUR_MS;
  if (time.includes("midnight")) return 0;
  const [, hours, minutes = 0, seconds = 0, meridiem] = TIME_COMPONENTS_PATTERN.exec(time) ?? [];
  const timeOfDayMs =
    toHourOfDay(Number(hours), meridiem) * HOUR_MS + +minutes * MINUTE_MS + +seconds * SECOND_MS;
  if (timeOfDayMs <= DAY_MS) return timeOfDayMs % DAY_MS;
  throw new ConfigError(
    `"${time.trim()}" is not a time of day. Write one such as "9am", "9:30pm" or "21:30".`,
  );
}

/** Returns the bounds in milliseconds since midnight. An end on the next day exceeds 24 hours. */
export function parseHourRange(from: string, to: string): [startMs: number, endMs: number] {
  const [startMs, endMs] = [parseTimeOfDay(from), parseTimeOfDay(to)];
  const endMayBePm = isMeridiemAmbiguous(to) && endMs <= startMs && startMs <= 12 * HOUR_MS;
  const startMayBePm = isMeridiemAmbiguous(from) && to.endsWith("pm ") && startMs + 12 * HOUR_MS < endMs;
  if (endMayBePm || startMayBePm) {
    throw new ConfigError(
      `"${(endMayBePm ? to : from).trim()}" could be morning or afternoon. Write both, as in "from 9am to 5pm".`,
    );
  }
  return [startMs, endMs > startMs ? endMs : endMs + DAY_MS];
}

function toHourOfDay(hour: number, meridiem: string | undefined): number {
  if (meridiem === "am") return hour <= 12 ? hour % 12 : Number.NaN;
  if (meridiem === "pm") return hour >= 1 && hour <= 23 ? (hour % 12) + 12 : Number.NaN;
  return hour;
}

function isMeridiemAmbiguous(time: string): boolean {
  return /^([1-9]|1[01])(:\d+)? (oclock )?$/.test(time);
}
