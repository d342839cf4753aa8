import { Duration as LuxonDuration } from "luxon";
import { ConfigError } from "../errors.ts";
import { formatSuggestion } from "../util/spelling-suggestion.ts";
import { parseOption } from "../util/validation.ts";

export const SECOND_MS = 1000;
export const MINUTE_MS = 60 * SECOND_MS;
export const HOUR_MS = 60 * MINUTE_MS;
export const DAY_MS = 24 * HOUR_MS;
const WEEK_MS = 7 * DAY_MS;

export type DurationUnit = "millisecond" | "second" | "minute" | "hour" | "day" | "week" | "month" | "year";

/** Months vary in length, so they are counted separately from fixed-length units. */
export const UNIT_LENGTHS: Record<DurationUnit, { months: number; milliseconds: number }> = {
  millisecond: { months: 0, milliseconds: 1 },
  second: { months: 0, milliseconds: SECOND_MS },
  minute: { months: 0, milliseconds: MINUTE_MS },
  hour: { months: 0, milliseconds: HOUR_MS },
  day: { months: 0, milliseconds: DAY_MS },
  week: { months: 0, milliseconds: WEEK_MS },
  month: { months: 1, milliseconds: 0 },
  year: { months: 12, milliseconds: 0 },
};

const UNIT_ABBREVIATIONS: Record<DurationUnit, string[]> = {
  millisecond: ["ms", "msec", "msecs"],
  second: ["s", "sec", "secs"],
  minute: ["min", "mins"],
  hour: ["h", "hr", "hrs"],
  day: ["d"],
  week: ["w", "wk", "wks"],
  month: ["mo", "mos", "mon", "mons"],
  year: ["y", "yr", "yrs"],
};

/** Maps each lower-case spelling to its unit. "m" is omitted because it could mean minutes or months. */
export const UNITS_BY_SPELLING: ReadonlyMap<string, DurationUnit> = new Map(
  (Object.keys(UNIT_ABBREVIATIONS) as DurationUnit[]).flatMap((unit) =>
    [`${unit}s`, unit, ...UNIT_ABBREVIATIONS[unit]].map((spelling) => [spelling, unit] as const),
  ),
);

/** A positive duration (a "period" in recurring.yml). It is evaluated in UTC, so a day is always 24 hours. */
export interface Duration {
  months: number;
  milliseconds: number;
}

type Term = [amount: number, unit: DurationUnit];

const MAX_TEXT_LENGTH = 200;
const MAX_YEARS = 1000;
const SYNTAX_HINT = 'Write an amount and a unit, such as "30 days", "1 day 12 hours" or "90 min".';
const TERM_PATTERN = /(\d+(?:\.\d+)?) ?([a-z]*)(?:(?:,? and |, ?| )(?=\d))?/gy;
const OUTPUT_UNITS: DurationUnit[] = ["year", "month", "day", "hour", "minute", "second", "millisecond"];

export function parseDuration(text: string): Duration {
  if (typeof text !== "string") {
    const received =
      typeof text === "number" ? `the bare number ${text}` : text === null ? "null" : typeof text;
    throw new ConfigError(`Expected a period, got ${received}. ${SYNTAX_HINT}`);
  }
  if (text.length > MAX_TEXT_LENGTH) {
    throw new ConfigError(`A period has at most ${MAX_TEXT_LENGTH} characters, got ${text.length}.`);
  }
  const normalized = text.trim().replace(/\s+/g, " ");
  if (normalized === "") throw new ConfigError(`The period is empty. ${SYNTAX_HINT}`);
  if (/-\s?\d/.test(normalized))
    throw createDurationError(normalized, "it is negative. A period must be positive.");

  const duration = sumTerms(
    normalized,
    /^p/i.test(normalized) ? parseIsoTerms(normalized) : parseEnglishTerms(normalized),
  );
  if (toMilliseconds(duration) === 0) {
    throw createDurationError(
      normalized,
      'it is zero, which could mean "at once" or "never". A period must be positive.',
    );
  }
  if (duration.months / 12 + duration.milliseconds / (365.25 * DAY_MS) > MAX_YEARS) {
    throw createDurationError(normalized, `it is longer than the limit of ${MAX_YEARS} years.`);
  }
  return duration;
}

/** Formats `duration` as text that both `parseDuration` and PostgreSQL's `interval` parse to the same value. */
export function formatDuration(duration: Duration): string {
  const remaining = { ...duration };
  const terms = OUTPUT_UNITS.flatMap((unit) => {
    const component = UNIT_LENGTHS[unit].months > 0 ? "months" : "milliseconds";
    const amount = Math.floor(remaining[component] / UNIT_LENGTHS[unit][component]);
    remaining[component] %= UNIT_LENGTHS[unit][component];
    return amount === 0 ? [] : [`${amount} ${unit}${amount === 1 ? "" : "s"}`];
  });
  return terms.join(" ") || "0 seconds";
}

/** Approximates a month as 30 days. For timers and comparisons only. */
export function toMilliseconds(duration: Duration): number {
  return duration.months * 30 * DAY_MS + duration.milliseconds;
}

function parseEnglishTerms(text: string): Term[] {
  const matches = [...text.toLowerCase().matchAll(TERM_PATTERN)];
  const unparsed = text.slice(matches.reduce((length, [match]) => length + match.length, 0)).trim();
  if (/\d,\d/.test(text))
    throw createDurationError(text, 'a comma in a number is ambiguous. Write "1000" or "1.5".');
  if (unparsed !== "") throw createDurationError(text, `"${unparsed}" is not understood. ${SYNTAX_HINT}`);
  return matches.map(([, amount, word = ""]) => {
    const unit = UNITS_BY_SPELLING.get(word);
    if (unit) return [Number(amount), unit];
    if (word === "")
      throw createDurationError(text, `${amount} has no unit. Write "${amount} days", for example.`);
    if (word === "m") {
      throw createDurationError(text, `"m" is ambiguous. Write "${amount} minutes" or "${amount} months".`);
    }
    throw createDurationError(
      text,
      `"${word}" is not a unit.${formatSuggestion(word, UNITS_BY_SPELLING.keys()) || ` ${SYNTAX_HINT}`}`,
    );
  });
}

function parseIsoTerms(text: string): Term[] {
  const amounts = Object.entries(LuxonDuration.fromISO(text.toUpperCase()).toObject());
  if (amounts.length === 0)
    throw createDurationError(text, `it is not an ISO duration such as "P30D". ${SYNTAX_HINT}`);
  return amounts.map(([plural, amount]) => [amount, plural.slice(0, -1) as DurationUnit]);
}

function sumTerms(text: string, terms: Term[]): Duration {
  const duration = { months: 0, milliseconds: 0 };
  const seenUnits = new Set<DurationUnit>();
  for (const [amount, unit] of terms) {
    if (seenUnits.has(unit)) throw createDurationError(text, `it gives ${unit}s twice. Give each unit once.`);
    seenUnits.add(unit);
    duration.months += amount * UNIT_LENGTHS[unit].months;
    duration.milliseconds += Math.round(amount * UNIT_LENGTHS[unit].milliseconds);
  }
  if (!Number.isInteger(duration.months)) {
    throw createDurationError(
      text,
      "a fraction of a month has no fixed length. Write whole months, or days.",
    );
  }
  return duration;
}

function createDurationError(text: string, reason: string): ConfigError {
  return new ConfigError(`"${text}" is not a period: ${reason}`);
}

/** Returns the milliseconds of a duration such as "30 seconds". An error names `optionName`. */
export function parseDurationOption(optionName: string, duration: string): number {
  return parseOption(optionName, () => toMilliseconds(parseDuration(duration)));
}
