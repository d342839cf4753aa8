import { ConfigError } from "../../errors.ts";
import { UNITS_BY_SPELLING } from "../duration.ts";

/** A token's source text, and the normalized spelling that the grammar matches. */
export interface Token {
  rawText: string;
  normalized: string;
}

export const WEEKDAYS = "sunday monday tuesday wednesday thursday friday saturday".split(" ");
export const MONTHS =
  "january february march april may june july august september october november december".split(" ");

const NUMBERS = `zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
  sixteen seventeen eighteen nineteen`.split(/\s+/);
const TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split(" ");
const ORDINALS = `first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth
  fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth`.split(/\s+/);

const SYNONYMS: Record<string, string[]> = {
  every: ["each"],
  and: ["or", "&"],
  to: ["through", "thru", "until", "till", "-", "–"],
  ",": ["/"],
  am: ["a.m.", "a.m"],
  pm: ["p.m.", "p.m"],
  noon: ["midday"],
  oclock: ["o'clock", "o’clock"],
  minute: ["m"],
  weekday: ["weekdays"],
  weekend: ["weekends"],
  yearly: ["annually"],
  daily: ["everyday"],
  tuesday: ["tues"],
  wednesday: ["weds"],
  thursday: ["thur", "thurs"],
  september: ["sept"],
  "30th": ["thirtieth"],
};

/**
 * Maps each spelling to its normalized form. Later entries override, so "mon" is Monday and "second" is a
 * unit.
 */
export const SPELLINGS: ReadonlyMap<string, string> = new Map([
  ...NUMBERS.map((word, index) => [word, `${index}`] as const),
  ...TENS.map((word, index) => [word, `${20 + index * 10}`] as const),
  ...ORDINALS.map((word, index) => [word, `${index + 1}th`] as const),
  ...UNITS_BY_SPELLING,
  ...[...WEEKDAYS, ...MONTHS].flatMap((name) => buildSpellingEntries(name, [name.slice(0, 3), `${name}s`])),
  ...Object.entries(SYNONYMS).flatMap(([normalized, variants]) => buildSpellingEntries(normalized, variants)),
]);

/** Matches the hyphen in "forty-five", the dot in Ruby's "5.minutes", and a trailing full stop. */
const SEPARATOR_PATTERN = /(?<=ty)-(?=[a-z])|(?<=\d)\.(?=[a-z])|(?<!\.m)\.$/gi;
const TOKEN_PATTERN = /[ap]\.m\b\.?|o['’]clock|\d*(?::\d+)+|\d+(?:st|nd|rd|th)\b|\d+(?:\.\d+)?|\p{L}+|\S/giu;
const ORDINAL_SUCCESSOR_PATTERN = new RegExp(`^(of|day|weekday|weekend|and|${WEEKDAYS.join("|")})$`);

export function tokenizeSchedule(text: string): Token[] {
  const rawTokens = text.replace(SEPARATOR_PATTERN, " ").match(TOKEN_PATTERN) ?? [];
  const tokens: Token[] = [];
  for (const rawText of rawTokens) {
    const token = { rawText, normalized: normalizeToken(rawText) };
    const previous = tokens.at(-1);
    const joined = previous && joinNumbers(previous, token);
    if (joined) tokens[tokens.length - 1] = { rawText: `${previous.rawText} ${rawText}`, normalized: joined };
    else tokens.push(token);
  }
  return tokens.map((token, index) =>
    isOrdinalSecond(token, tokens[index - 1], tokens[index + 1]) ? { ...token, normalized: "2th" } : token,
  );
}

function buildSpellingEntries(normalized: string, variants: string[]): [string, string][] {
  return [normalized, ...variants].map((spelling) => [spelling, normalized]);
}

function normalizeToken(rawText: string): string {
  if (rawText === "M") {
    throw new ConfigError('"M" could be minutes or months. Write "every 5 minutes" or "every 5 months".');
  }
  const lowerCase = rawText.toLowerCase();
  return SPELLINGS.get(lowerCase) ?? lowerCase.replace(/(?<=^\d+)(st|nd|rd)$/, "th");
}

/** "twenty five" is 25, "twenty first" the 21st, and "five thirty" 5:30. */
function joinNumbers(left: Token, right: Token): string | undefined {
  if (/\d/.test(left.rawText + right.rawText)) return undefined;
  const ones = /^second$/i.test(right.rawText) && left.normalized === "20" ? "2th" : right.normalized;
  if (/ty$/i.test(left.rawText) && /^[1-9](th)?$/.test(ones)) return left.normalized.slice(0, -1) + ones;
  if (/^\d+$/.test(left.normalized) && /^\d\d$/.test(right.normalized))
    return `${left.normalized}:${right.normalized}`;
  return undefined;
}

function isOrdinalSecond(token: Token, previous?: Token, next?: Token): boolean {
  if (token.rawText.toLowerCase() !== "second" || /^\d+$/.test(previous?.normalized ?? "")) return false;
  return previous?.normalized === "the" || ORDINAL_SUCCESSOR_PATTERN.test(next?.normalized ?? "");
}
