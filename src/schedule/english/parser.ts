import { ConfigError } from "../../errors.ts";
import { formatSuggestion } from "../../util/spelling-suggestion.ts";
import type { DayPredicate } from "../day-predicates.ts";
import { suggestZone } from "../time-zone.ts";
import { MONTHS, SPELLINGS, type Token, tokenizeSchedule, WEEKDAYS } from "./tokenizer.ts";
import {
  EXPLICIT_TIME,
  type Frequency,
  parseDates,
  parseFrequency,
  parseHourRange,
  parseMinutesOrSeconds,
  parseNames,
  parseNthWeekdays,
  parseTimeOfDay,
  parseWeekdays,
  TIME,
} from "./value-parsers.ts";

/** A parsed English schedule. Each clause sets one or more fields, and no field may be set twice. */
export interface ScheduleAst {
  frequency?: Frequency;
  weekdays?: number[];
  dates?: DayPredicate;
  months?: number[];
  /** Times of day, in milliseconds since midnight. */
  times?: number[];
  hours?: [startMs: number, endMs: number];
  minutes?: number[];
  seconds?: number[];
  /** "on the minute" or "on the hour". */
  alignment?: "minute" | "hour";
}

interface GrammarRule {
  pattern: RegExp;
  parse(matched: string, ...groups: string[]): ScheduleAst;
}

// Patterns match normalized tokens, each followed by one space.
const AND = "(?:, (?:and )?|and )";
const NUMBER = String.raw`(?:\d+ (?![ap]m |oclock |noon |midnight ))`;
const ORDINAL = String.raw`(?:\d+th |last )`;
const UNIT = "(?:(?:millisecond|second|minute|hour|day|week|month|year) )";
const AMOUNT = String.raw`(?:\d+(?:\.\d+)? ${UNIT})`;
const WEEKDAY = `(?:(?:${WEEKDAYS.join("|")}) )`;
const MONTH = `(?:(?:${MONTHS.join("|")}) )`;
/** Matches only before a range: "from the 25th" alone must not parse as "on the 25th". */
const FROM = String.raw`from (?=(?:the |day )?\S+ (?:day )?to )`;
const DAY_PREFIX = `(?:(?:on )?every |on |${FROM})?(?:the )?`;
const OF_THE_MONTH = "(?:(?:of|in) (?:the |every )?month )?";

const FREQUENCY_ADVERBS: Record<string, Frequency> = {
  hourly: { count: 1, unit: "hour" },
  daily: { count: 1, unit: "day" },
  weekly: { count: 1, unit: "week" },
  monthly: { count: 1, unit: "month" },
  quarterly: { count: 3, unit: "month" },
  yearly: { count: 1, unit: "year" },
};

const buildListPattern = (item: string): string => `${item}(?:${AND}(?:every |on |at )?(?:the )?${item})*`;
const buildRangeListPattern = (item: string): string => buildListPattern(`${item}(?:to (?:the )?${item})?`);
const createRule = (pattern: string, parse: GrammarRule["parse"]): GrammarRule => ({
  pattern: RegExp(`^${pattern}`),
  parse,
});

/** In order of precedence: the first matching rule applies. */
const GRAMMAR_RULES: GrammarRule[] = [
  createRule(`(${Object.keys(FREQUENCY_ADVERBS).join("|")}) `, (_, adverb) => ({
    frequency: FREQUENCY_ADVERBS[adverb],
  })),
  createRule("every half (?:to |an )?hour ", () => ({ frequency: { count: 30, unit: "minute" } })),
  createRule("every quarter (?!hour |of )", () => ({ frequency: FREQUENCY_ADVERBS.quarterly })),
  createRule(`(?:(?:of )?every |once (?:an?|per|every) )(other )?(${UNIT})`, (_, other, unit) => ({
    frequency: parseFrequency(`${other ? 2 : 1} ${unit}`),
  })),
  createRule(`(?:of |once )?every (${AMOUNT}(?:(?:and )?${AMOUNT})*)`, (_, amounts) => ({
    frequency: parseFrequency(amounts),
  })),
  createRule(`every other (${buildListPattern(WEEKDAY)})`, (_, days) => ({
    frequency: { count: 2, unit: "week" },
    weekdays: parseWeekdays(days),
  })),
  createRule(`every (?!1th )(\\d+)th (day |${WEEKDAY})(?!of |in )`, (_, nth, day) => {
    const interval = day === "day " ? `every ${nth} days` : `every ${nth} weeks on ${day.trim()}`;
    throw new ConfigError(
      `it could count from the start of the month or from the last run. Add "of the month", or write "${interval}".`,
    );
  }),
  createRule(
    `${DAY_PREFIX}(${buildListPattern(`${buildListPattern(ORDINAL)}${WEEKDAY}`)})${OF_THE_MONTH}`,
    (_, days) => ({
      dates: parseNthWeekdays(days),
    }),
  ),
  createRule(`${DAY_PREFIX}(${buildRangeListPattern(`${ORDINAL}(?:day )?`)})${OF_THE_MONTH}`, (_, days) => ({
    dates: parseDates(days),
  })),
  createRule(
    `(?:on |at |${FROM})?day (${buildRangeListPattern(`(?:${NUMBER}|last )`)})${OF_THE_MONTH}`,
    (_, days) => ({
      dates: parseDates(days),
    }),
  ),
  createRule(`${DAY_PREFIX}(${MONTH}${NUMBER}|${NUMBER}${MONTH})`, (_, date) => ({
    months: parseNames(date, MONTHS, 1),
    dates: parseDates(date),
  })),
  createRule(`every (${buildRangeListPattern(MONTH)})`, (_, months) => ({
    frequency: FREQUENCY_ADVERBS.monthly,
    months: parseNames(months, MONTHS, 1),
  })),
  createRule(`(?:in |of |on |${FROM})?(${buildRangeListPattern(MONTH)})`, (_, months) => ({
    months: parseNames(months, MONTHS, 1),
  })),
  createRule(
    `${DAY_PREFIX}(${buildListPattern(`(?:weekday |weekend (?:day )?|${WEEKDAY}(?:to ${WEEKDAY})?)`)})`,
    (_, days) => ({
      weekdays: parseWeekdays(days),
    }),
  ),
  createRule("on the (minute|hour) ", (_, unit) => ({ alignment: unit as "minute" | "hour" })),
  createRule(`(?:at |on )?minute (${buildRangeListPattern(`(?:minute )?${NUMBER}`)})`, (_, values) => ({
    minutes: parseMinutesOrSeconds(values, "minute"),
  })),
  createRule(
    `at (${buildListPattern(":\\d\\d ")}|${buildListPattern(NUMBER)}(?:(?:minute )?past (?:the hour )?|minute ))`,
    (_, values) => ({
      minutes: parseMinutesOrSeconds(values, "minute"),
    }),
  ),
  createRule(`(?:at |on )?second (${buildRangeListPattern(NUMBER)})`, (_, values) => ({
    seconds: parseMinutesOrSeconds(values, "second"),
  })),
  createRule(`between (${TIME})(?:and|to) (${TIME})`, (_, from, to) => ({ hours: parseHourRange(from, to) })),
  createRule(`(?:from )?(${TIME})to (${TIME})`, (_, from, to) => ({ hours: parseHourRange(from, to) })),
  createRule(`(?:at |(?:every )?(?=${EXPLICIT_TIME}))${buildListPattern(TIME)}`, (times) => ({
    times: [...times.matchAll(RegExp(TIME, "g"))].map(([time]) => parseTimeOfDay(time)),
  })),
];

const LEADING_WORDS = new Set(["every", "at", "on", "in", "of", "the", "from", "between", "and", ",", "to"]);
const OTHER_WORDS = "hourly weekly monthly quarterly midnight last other past once continuously".split(" ");
const VOCABULARY = [...LEADING_WORDS, ...OTHER_WORDS, ...SPELLINGS.keys()];
const SYNTAX_HINT =
  'Write a form such as "every 5 minutes", "every day at 9am" or "every monday at 17:30 UTC".';

/** Parses clauses, in any order, until all tokens are consumed. */
export function parseEnglishSchedule(text: string): ScheduleAst {
  const ast: ScheduleAst = {};
  let tokens = tokenizeSchedule(text);
  do {
    const [fields, tokenCount] = parseClause(tokens);
    if (Object.keys(fields).some((key) => key in ast)) {
      throw new ConfigError(
        `"${joinRawText(tokens.slice(0, tokenCount))}" clashes with what comes before it. Give days and times once each, ` +
          'as in "every monday and friday at 9am and 5pm", or use two entries.',
      );
    }
    Object.assign(ast, fields);
    tokens = tokens.slice(tokens[tokenCount]?.normalized === "," ? tokenCount + 1 : tokenCount);
  } while (tokens.length > 0);
  return ast;
}

function parseClause(tokens: Token[]): [fields: ScheduleAst, tokenCount: number] {
  const remainingText = tokens.map((token) => `${token.normalized} `).join("");
  for (const { pattern, parse } of GRAMMAR_RULES) {
    const match = pattern.exec(remainingText);
    if (match) return [parse(match[0], ...match.slice(1)), match[0].split(" ").length - 1];
  }
  throw createSyntaxError(tokens);
}

function createSyntaxError(tokens: Token[]): ConfigError {
  const unknownToken = tokens.find(
    ({ rawText, normalized }) => !/^:?\d/.test(normalized) && !VOCABULARY.includes(rawText.toLowerCase()),
  );
  if (unknownToken) {
    const hint = getUnknownTokenHint(unknownToken.rawText, tokens[tokens.indexOf(unknownToken) + 1]);
    return new ConfigError(`"${unknownToken.rawText}" is not understood.${hint} ${SYNTAX_HINT}`);
  }
  if (tokens.every(({ normalized }) => LEADING_WORDS.has(normalized))) {
    return new ConfigError(`something is missing after "${joinRawText(tokens)}". ${SYNTAX_HINT}`);
  }
  const isBareInterval = /^\d+ (second|minute|hour|day|week|month|year)$/.test(
    tokens.map((token) => token.normalized).join(" "),
  );
  return new ConfigError(
    `"${joinRawText(tokens)}" is not understood here. ${isBareInterval ? `Write "every ${joinRawText(tokens)}".` : SYNTAX_HINT}`,
  );
}

function getUnknownTokenHint(rawText: string, nextToken: Token | undefined): string {
  if (/^(night|morning|afternoon|evening)/i.test(rawText)) return " Name the day, and a time with am or pm.";
  if (nextToken && (/^(utc|gmt)$/i.test(rawText) || (nextToken.rawText === "/" && /^[A-Z]/.test(rawText)))) {
    return " A time zone goes at the end.";
  }
  const [zoneHint, wordHint] = [nextToken ? "" : suggestZone(rawText), formatSuggestion(rawText, VOCABULARY)];
  return rawText === rawText.toLowerCase() ? wordHint || zoneHint : zoneHint || wordHint;
}

function joinRawText(tokens: Token[]): string {
  return tokens.map((token) => token.rawText).join(" ");
}
