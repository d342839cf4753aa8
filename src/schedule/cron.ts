import { CronExpressionParser } from "cron-parser";
import { ConfigError } from "../errors.ts";
import { formatSuggestion } from "../util/spelling-suggestion.ts";
import {
  type DayPredicate,
  matchAll,
  matchAny,
  matchDates,
  matchMonths,
  matchNthWeekday,
  matchWeekdays,
} from "./day-predicates.ts";
import { HOUR_MS } from "./duration.ts";
import { createHourRanges, type HourRanges } from "./hour-window.ts";
import { createWrappingRange } from "./range.ts";
import { CalendarRecurrence } from "./recurrence.ts";
import { suggestZone } from "./time-zone.ts";

const CRON_FIELDS = {
  second: { label: "second", min: 0, max: 59, example: "*/15" },
  minute: { label: "minute", min: 0, max: 59, example: "*/5" },
  hour: { label: "hour", min: 0, max: 23, example: "9-17" },
  dayOfMonth: { label: "day of the month", min: 1, max: 31, example: "1,15,last" },
  month: { label: "month", min: 1, max: 12, example: "jan-mar" },
  dayOfWeek: { label: "day of the week", min: 0, max: 6, example: "mon-fri" },
};
type CronField = keyof typeof CRON_FIELDS;

const NICKNAMES = new Map([
  ["@yearly", "0 0 1 1 *"],
  ["@annually", "0 0 1 1 *"],
  ["@monthly", "0 0 1 * *"],
  ["@weekly", "0 0 * * 0"],
  ["@daily", "0 0 * * *"],
  ["@midnight", "0 0 * * *"],
  ["@noon", "0 12 * * *"],
  ["@hourly", "0 * * * *"],
]);

/** Excludes "H", which cron-parser would resolve to a different random value in each process. */
const ITEM_PATTERN = /^(\*|\?|(\d+|[a-z]{3})(?:-(\d+|[a-z]{3}))?)(?:\/(\d+))?$/;

export function isCronSyntax(text: string): boolean {
  return /^@|\*|^[\d?,/-]+( [\d?,/-]+( |$)|$)/.test(text);
}

export function parseCron(text: string): CalendarRecurrence {
  const fields = expandNickname(text.toLowerCase()).replace(/, /g, ",").split(" ");
  if (fields.length !== 5 && fields.length !== 6) throw createFieldCountError(fields);
  const [second = "", minute = "", hour = "", date = "", month = "", weekday = ""] =
    fields.length === 5 ? ["0", ...fields] : fields;

  // Parse the last field first: a misspelled time zone is taken as that field and shifts the others, whose
  // errors would be misleading.
  const weekdays = isWildcard(weekday) ? [] : weekday.split(",").map(parseWeekdayItem);
  const dates = isWildcard(date) ? [] : date.split(",").map(parseDateItem);
  const dayPredicates = [...weekdays, ...dates];
  const includesDay = matchAll([
    matchMonths(parseFieldList("month", month)),
    ...(dayPredicates.length ? [matchAny(dayPredicates)] : []),
  ]);
  const minutes = parseFieldList("minute", minute);
  const minutesOfDay = parseFieldList("hour", hour).flatMap((hour) =>
    minutes.map((minute) => hour * 60 + minute),
  );
  return new CalendarRecurrence(
    includesDay,
    minutesOfDay,
    parseFieldList("second", second),
    parseHourRanges(includesDay, hour, minute),
  );
}

/** The hours form a window if `hourField` has a range, or if `minuteField` repeats within each of its hours. */
function parseHourRanges(
  includesDay: DayPredicate,
  hourField: string,
  minuteField: string,
): HourRanges | undefined {
  if (!hourField.includes("-") && !/[*?/-]/.test(minuteField)) return undefined;
  // The step of a range, as in "9-17/2", spaces the runs but does not split the window.
  const hours = parseFieldList("hour", hourField.replace(/(-\d+)\/\d+/g, "$1"));
  return createHourRanges(
    includesDay,
    hours.map((hour) => [hour * HOUR_MS, (hour + 1) * HOUR_MS]),
  );
}

function expandNickname(text: string): string {
  const expanded = text.startsWith("@") ? NICKNAMES.get(text) : text;
  if (expanded !== undefined) return expanded;
  const hint =
    formatSuggestion(text, NICKNAMES.keys()) || ` Write one of ${[...NICKNAMES.keys()].join(", ")}.`;
  throw new ConfigError(`"${text}" is not a nickname of cron.${hint}`);
}

function isWildcard(field: string): boolean {
  return field === "*" || field === "?";
}

function parseDateItem(item: string): DayPredicate {
  const [, from, to] = /^(-?\d+|-1)(?:-(-\d+))?$/.exec(item.replace(/\b(last|l)\b/g, "-1")) ?? [];
  const bounds = [Number(from), Number(to ?? from)] as const;
  const countsFromEnd = bounds[1] < 0 && bounds.every((bound) => bound !== 0 && Math.abs(bound) <= 31);
  return countsFromEnd
    ? matchDates(...bounds)
    : matchAny(parseFieldItem("dayOfMonth", item).map((date) => matchDates(date)));
}

function parseWeekdayItem(item: string): DayPredicate {
  const [, weekday, nth] = /^(\d|[a-z]{3})(?:#(-?[1-5])|#last|#?l)$/.exec(item) ?? [];
  if (weekday === undefined) return matchWeekdays(parseFieldItem("dayOfWeek", item));
  return matchAny(parseFieldItem("dayOfWeek", weekday).map((day) => matchNthWeekday(Number(nth ?? -1), day)));
}

function parseFieldList(field: CronField, list: string): number[] {
  return [...new Set(list.split(",").flatMap((item) => parseFieldItem(field, item)))];
}

function parseFieldItem(field: CronField, item: string): number[] {
  const normalized =
    field === "hour" ? item.replace(/^0+-24\b/, "0-23").replace(/(?<!\/)\b24\b/g, "0") : item;
  const [matched, , from, to, step = "1"] = ITEM_PATTERN.exec(normalized) ?? [];
  const values =
    matched && (expandItem(field, normalized) ?? expandWrappingRange(field, from, to, Number(step)));
  if (values) return values;

  const { label, min, max, example } = CRON_FIELDS[field];
  const zoneHint = field === "dayOfWeek" ? suggestZone(item) : "";
  throw new ConfigError(
    `"${item}" is not a valid ${label}.${zoneHint || ` Write ${min} to ${max}, or a form such as "${example}".`}`,
  );
}

function expandWrappingRange(field: CronField, from = "", to = "", step = 1): number[] | undefined {
  const [first, last] = [from, to].map((bound) => (bound === "" ? undefined : expandItem(field, bound)?.[0]));
  if (first === undefined || last === undefined || step === 0) return undefined;
  const { min, max } = CRON_FIELDS[field];
  return createWrappingRange(first, last, min, max).filter((_, index) => index % step === 0);
}

/** Passes cron-parser one item at a time, so that the error message can name the invalid item. */
function expandItem(field: CronField, item: string): number[] | undefined {
  const expression = Object.keys(CRON_FIELDS).map((name) => (name === field ? item : "1"));
  try {
    const values = CronExpressionParser.parse(expression.join(" ")).fields[field].values.map(Number);
    return field === "dayOfWeek" ? values.map((weekday) => weekday % 7) : values;
  } catch {
    return undefined;
  }
}

function createFieldCountError(fields: string[]): ConfigError {
  const extraFieldHint =
    fields.length > 6 ? ` "${fields[6]}" is one too many.${suggestZone(fields[6] ?? "")}` : "";
  return new ConfigError(
    `cron has five fields, as in "30 9 * * mon", or six with seconds first, but this has ${fields.length}.${extraFieldHint}`,
  );
}
