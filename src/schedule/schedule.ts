import { Info } from "luxon";
import { ConfigError } from "../errors.ts";
import { isCronSyntax, parseCron } from "./cron.ts";
import { SECOND_MS } from "./duration.ts";
import { compileSchedule } from "./english/compiler.ts";
import { parseEnglishSchedule } from "./english/parser.ts";
import { HourWindow } from "./hour-window.ts";
import type { Recurrence } from "./recurrence.ts";
import { normalizeTimeZone } from "./time-zone.ts";

export interface Schedule {
  /** The source text, with whitespace trimmed and collapsed. */
  text: string;
  /** The time zone at the end of the text, else `options.timeZone`, else UTC. */
  timeZone: string;
  continuous: boolean;
  /** Set if the text names a range of hours. A sweep works only within it. */
  window?: HourWindow;
  /** The first run strictly later than `after`. */
  next(after: Date): Date;
}

const MAX_TEXT_LENGTH = 500;
/** Near the maximum value of `Date`, the search for the next run would not terminate. */
const MAX_YEAR = 9999;
const CONTINUOUS_RECURRENCE: Recurrence = {
  findNextRun: (after) => after + SECOND_MS,
  getMaxGapMs: () => SECOND_MS,
};

/**
 * Matches an IANA name (but not "mon/wed"), UTC, or an offset. Offsets match so that they get a specific
 * error.
 */
const TRAILING_ZONE_PATTERN =
  /,? (?:in |on )?\(?((?!mon|tue|wed|thu|fri|sat|sun)[a-z]+\/[a-z][\w/+-]*|utc|gmt|z|(?:utc|gmt)[+-][\d:]+|[+-]\d\d:?\d\d)\)?$/i;

/** Parses a schedule in English or cron syntax. Throws a `ConfigError` that names the invalid token. */
export function parseSchedule(text: string, options: { timeZone?: string } = {}): Schedule {
  const normalized = normalizeScheduleText(text);
  const { recurrence, timeZone } = parseZonedRecurrence(
    normalized,
    normalizeTimeZone(options.timeZone ?? "UTC"),
  );
  const zone = Info.normalizeZone(timeZone);
  return {
    text: normalized,
    timeZone,
    continuous: recurrence === CONTINUOUS_RECURRENCE,
    ...(recurrence.hourRanges && { window: new HourWindow(recurrence.hourRanges, timeZone) }),
    next(after: Date): Date {
      if (!(after instanceof Date) || !(Math.abs(after.getUTCFullYear()) <= MAX_YEAR)) {
        throw new ConfigError(
          `The next run of "${normalized}" needs a valid Date up to the year ${MAX_YEAR}, got ${after}.`,
        );
      }
      return new Date(recurrence.findNextRun(after.getTime(), zone));
    },
  };
}

/** The maximum time between two consecutive runs, including a daylight saving transition between them. */
export function getMaxGapMs(schedule: Schedule): number {
  return parseZonedRecurrence(schedule.text, schedule.timeZone).recurrence.getMaxGapMs(
    Info.normalizeZone(schedule.timeZone),
  );
}

function normalizeScheduleText(text: string): string {
  if (typeof text !== "string" || text.trim() === "") {
    throw new ConfigError('Expected a schedule such as "every day at 9am" or "0 9 * * *", got no text.');
  }
  const normalized = text.trim().replace(/\s+/g, " ");
  if (normalized.length <= MAX_TEXT_LENGTH) return normalized;
  throw new ConfigError(`A schedule has at most ${MAX_TEXT_LENGTH} characters, got ${normalized.length}.`);
}

function parseZonedRecurrence(
  text: string,
  defaultZone: string,
): { recurrence: Recurrence; timeZone: string } {
  try {
    const zoneMatch = TRAILING_ZONE_PATTERN.exec(text);
    const timeZone = zoneMatch?.[1] === undefined ? defaultZone : normalizeTimeZone(zoneMatch[1]);
    return { recurrence: parseRecurrence(text.slice(0, zoneMatch?.index)), timeZone };
  } catch (error) {
    if (!(error instanceof ConfigError)) throw error;
    throw new ConfigError(`"${text}" is not a schedule: ${error.message}`);
  }
}

function parseRecurrence(text: string): Recurrence {
  if (text.toLowerCase() === "continuously") return CONTINUOUS_RECURRENCE;
  return isCronSyntax(text) ? parseCron(text) : compileSchedule(parseEnglishSchedule(text));
}
