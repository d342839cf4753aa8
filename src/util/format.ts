// Control characters can move a terminal's cursor or set its title, and bidirectional controls reorder a
// line.
const CONTROL_CHARACTERS = /[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu;

/** Replaces control characters, including line breaks, with JSON-compatible `\uXXXX` escapes. */
export function escapeControlCharacters(text: string): string {
  return text.replace(
    CONTROL_CHARACTERS,
    (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
}

export function escapeControlCharactersPerLine(text: string): string {
  return text.split("\n").map(escapeControlCharacters).join("\n");
}

/** Formats `value` with thousands separators, independently of the host's locale. */
export function formatNumber(value: number): string {
  return value.toLocaleString("en-US");
}

/** Formats `count` with the singular or the regular plural of `noun`: `1 job`, `1,200 jobs`. */
export function formatCount(count: number, noun: string): string {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** Formats counts by table and operation: `accounts: 1 deleted, invoices: 3 updated`. */
export function formatRowCounts(rowCounts: Record<string, Record<string, number>>): string {
  return Object.entries(rowCounts)
    .map(([table, counts]) => {
      const terms = Object.entries(counts).map(([operation, count]) => `${formatNumber(count)} ${operation}`);
      return `${table}: ${terms.join(" and ")}`;
    })
    .join(", ");
}

/** Returns the seconds from `start` to `end`, both ISO 8601 instants. Negative if `end` is earlier. */
export function getSecondsBetween(start: string, end: string): number {
  return (Date.parse(end) - Date.parse(start)) / 1000;
}

interface DisplayUnit {
  suffix: string;
  lengthMs: number;
}

/** In descending order. */
const DURATION_UNITS: DisplayUnit[] = [
  { suffix: "d", lengthMs: 86_400_000 },
  { suffix: "h", lengthMs: 3_600_000 },
  { suffix: "m", lengthMs: 60_000 },
  { suffix: "s", lengthMs: 1000 },
];
const MILLISECOND: DisplayUnit = { suffix: "ms", lengthMs: 1 };

/** Returns the largest unit that `durationMs` fills at least once. */
export function selectDurationUnit(durationMs: number): DisplayUnit {
  return DURATION_UNITS.find(({ lengthMs }) => durationMs >= lengthMs) ?? MILLISECOND;
}

/** Returns the largest nonzero unit of `wholeSeconds`, and the next smaller unit if that is nonzero too. */
function getLeadingUnits(wholeSeconds: number): { amount: number; unit: string }[] {
  let remainingMs = wholeSeconds * 1000;
  const parts = DURATION_UNITS.map(({ suffix, lengthMs }) => {
    const amount = Math.floor(remainingMs / lengthMs);
    remainingMs %= lengthMs;
    return { amount, unit: suffix };
  });
  const firstIndex = parts.findIndex(({ amount }) => amount !== 0);
  return firstIndex < 0 ? [] : parts.slice(firstIndex, firstIndex + 2).filter(({ amount }) => amount !== 0);
}

/** Rounds to whole seconds and formats the two largest units, such as `19d 23h`. */
export function formatSeconds(seconds: number): string {
  const parts = getLeadingUnits(Math.round(seconds));
  return parts.map(({ amount, unit }) => `${amount}${unit}`).join(" ") || "0s";
}

/**
 * Like `formatSeconds`, but rounds down, omits the second unit once the first reaches 10, and shows
 * milliseconds below one second: `3h 20m`, `19d`, `250ms`.
 */
export function formatCompactSeconds(seconds: number): string {
  const [major, minor] = seconds >= 1 ? getLeadingUnits(Math.floor(seconds)) : [];
  if (!major) return seconds > 0 ? `${Math.ceil(seconds * 1000)}ms` : "0s";
  const majorText = `${formatNumber(major.amount)}${major.unit}`;
  return minor && major.amount < 10 ? `${majorText} ${minor.amount}${minor.unit}` : majorText;
}

/** Formats a measured duration in one unit, with a fraction below 10: `0.4ms`, `1.5s`. */
export function formatMilliseconds(durationMs: number): string {
  const { suffix, lengthMs } = selectDurationUnit(durationMs);
  const amount = durationMs / lengthMs;
  return `${formatNumber(Number(amount.toFixed(amount < 1 ? 2 : amount < 10 ? 1 : 0)))}${suffix}`;
}

/** Like `JSON.stringify`, but writes a BigInt as a string instead of throwing. */
export function formatJson(value: unknown, indent = 0): string {
  return JSON.stringify(
    value,
    (_, item: unknown) => (typeof item === "bigint" ? String(item) : item),
    indent,
  );
}

export function truncateText(text: string, maxLength: number): string {
  return text.length > maxLength ? `${text.slice(0, maxLength).toWellFormed()}…` : text;
}
