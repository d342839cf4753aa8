import { ConfigError } from "../../errors.ts";
import {
  type DayPredicate,
  matchAll,
  matchDates,
  matchEveryNth,
  matchMonths,
  matchWeekdays,
} from "../day-predicates.ts";
import {
  DAY_MS,
  formatDuration,
  HOUR_MS,
  MINUTE_MS,
  SECOND_MS,
  toMilliseconds,
  UNIT_LENGTHS,
} from "../duration.ts";
import { createHourRanges } from "../hour-window.ts";
import { createRange } from "../range.ts";
import { CalendarRecurrence, IntervalRecurrence, type Recurrence } from "../recurrence.ts";
import type { ScheduleAst } from "./parser.ts";
import type { Frequency } from "./value-parsers.ts";

const MAX_INTERVAL_YEARS = 10;

/** Compiles `ast` to a recurrence. Throws a `ConfigError` for an ambiguous combination of fields. */
export function compileSchedule(ast: ScheduleAst): Recurrence {
  if (ast.frequency && getIntervalMs(ast.frequency) > MAX_INTERVAL_YEARS * 366 * DAY_MS) {
    throw new ConfigError(`its interval is longer than the limit of ${MAX_INTERVAL_YEARS} years.`);
  }
  const stepMs = getSubdailyStepMs(ast);
  return stepMs === undefined ? compileTimesOfDay(ast) : compileSteps(ast, stepMs);
}

function getIntervalMs({ count, unit }: Frequency): number {
  return count * toMilliseconds(UNIT_LENGTHS[unit]);
}

/** The time between runs if the frequency is in seconds, minutes or hours; undefined for calendar units. */
function getSubdailyStepMs({
  frequency,
  hours,
  minutes,
  alignment,
  times,
  ...days
}: ScheduleAst): number | undefined {
  if (frequency && getIntervalMs({ ...frequency, count: 1 }) < DAY_MS) {
    return times && getIntervalMs(frequency) === DAY_MS ? undefined : getIntervalMs(frequency);
  }
  if (alignment) return UNIT_LENGTHS[alignment].milliseconds;
  return hours || (minutes && !frequency && Object.keys(days).length === 0) ? HOUR_MS : undefined;
}

function compileTimesOfDay(ast: ScheduleAst): CalendarRecurrence {
  const { times = [0], minutes, seconds } = ast;
  if (minutes || seconds) {
    throw new ConfigError(
      `"${minutes ? "minute" : "second"}" needs a shorter interval. ` +
        'Write "every hour at minute 12" or "every minute at second 30", or a time, as in "every day at 0:12".',
    );
  }
  const distinctSeconds = new Set(times.map((timeMs) => (timeMs % MINUTE_MS) / SECOND_MS));
  if (distinctSeconds.size > 1) throw new ConfigError("its times differ in their seconds. Use two entries.");
  return new CalendarRecurrence(buildDayPredicate(ast), times.map(toMinuteOfDay), [...distinctSeconds]);
}

function compileSteps(ast: ScheduleAst, stepMs: number): Recurrence {
  const { hours, minutes = [0], seconds = [0] } = ast;
  const frequencyText = `"every ${formatDuration({ months: 0, milliseconds: stepMs }).replace(/^1 (?=\w+$)/, "")}"`;
  validateStepOffsets(ast, stepMs, frequencyText);

  const isFiltered = Boolean(hours ?? ast.weekdays ?? ast.dates ?? ast.months);
  const isMinuteAligned = stepMs % MINUTE_MS === 0 || MINUTE_MS % stepMs === 0;
  const isClockAligned =
    HOUR_MS % stepMs === 0 || (DAY_MS % stepMs === 0 && (stepMs % HOUR_MS === 0 || isFiltered));
  if (!isMinuteAligned || !(isClockAligned || (hours && stepMs < DAY_MS))) {
    if (isFiltered) {
      throw new ConfigError(
        `${frequencyText} does not divide the day into whole minutes, so it cannot keep to chosen days or hours. ` +
          'Write an interval that does, as in "every 10 minutes on weekdays".',
      );
    }
    return new IntervalRecurrence(
      stepMs,
      minutes.flatMap((minute) => seconds.map((second) => minute * MINUTE_MS + second * SECOND_MS)),
    );
  }

  const [startMs, endMs] = hours ?? [0, DAY_MS];
  if (startMs % MINUTE_MS !== 0 || endMs % MINUTE_MS !== 0) {
    throw new ConfigError('a range of hours takes no seconds. Write it as in "from 9:30 to 17:00".');
  }
  const firstMs = ast.minutes || ast.alignment === "hour" ? startMs - (startMs % HOUR_MS) : startMs;
  const includesEnd = hours !== undefined && stepMs % HOUR_MS === 0;
  const times = createRange(firstMs, endMs, Math.max(stepMs, MINUTE_MS))
    .flatMap((timeMs) => minutes.map((minute) => timeMs + minute * MINUTE_MS))
    .filter((timeMs) => timeMs >= startMs && (timeMs < endMs || (timeMs === endMs && includesEnd)));
  if (times.length === 0) throw new ConfigError("it would never run, as no such minute is in those hours.");
  const runSeconds = stepMs < MINUTE_MS ? createRange(0, 59, stepMs / SECOND_MS) : seconds;
  const includesDay = buildDayPredicate(ast);
  // A run at the end of the range extends the window by one hour, like the last hour of a cron range.
  const hourRanges =
    hours && createHourRanges(includesDay, [[startMs, times.includes(endMs) ? endMs + HOUR_MS : endMs]]);
  return new CalendarRecurrence(includesDay, times.map(toMinuteOfDay), runSeconds, hourRanges);
}

function validateStepOffsets(
  { times, minutes, seconds, alignment }: ScheduleAst,
  stepMs: number,
  frequencyText: string,
): void {
  if (times) {
    throw new ConfigError(
      `${frequencyText} cannot have a time of day. ` +
        'Write "every hour at minute 15", "every hour from 9am to 5pm" or "every day at 9am".',
    );
  }
  if ((minutes || alignment === "hour") && stepMs % HOUR_MS !== 0) {
    throw new ConfigError(`${frequencyText} cannot keep to a minute. Write "every hour at minute 5 and 35".`);
  }
  if ((seconds || alignment === "minute") && stepMs % MINUTE_MS !== 0) {
    throw new ConfigError(
      `${frequencyText} cannot keep to a second. Write "every minute at second 5 and 35".`,
    );
  }
}

function toMinuteOfDay(timeMs: number): number {
  return Math.floor((timeMs % DAY_MS) / MINUTE_MS);
}

function buildDayPredicate({ frequency, weekdays, dates, months }: ScheduleAst): DayPredicate {
  const { count, unit } = frequency ?? { count: 1, unit: "day" };
  const isMonthly = unit === "month" || unit === "year";
  if (weekdays && (dates || isMonthly)) {
    throw new ConfigError(
      'it mixes days of the week and of the month. Write "every monday" or "every month on the first monday".',
    );
  }
  if ((unit === "day" && count > 1 && (weekdays || dates)) || (unit === "week" && dates)) {
    throw new ConfigError(
      `an interval of ${unit}s cannot keep to those days. Write "every 2 weeks on monday" or "every month on the 1st".`,
    );
  }
  if (unit === "year" && dates && !months) {
    throw new ConfigError('it names a day but no month. Write "every year on december 31".');
  }
  const predicates = [
    (isMonthly || unit === "week" || unit === "day") && count > 1 && matchEveryNth(count, unit),
    months ? matchMonths(months) : unit === "year" && matchMonths([1]),
    weekdays ? matchWeekdays(weekdays) : unit === "week" && matchWeekdays([0]),
    dates ?? (isMonthly && matchDates(1)),
  ];
  return matchAll(predicates.filter((predicate) => predicate !== false));
}
