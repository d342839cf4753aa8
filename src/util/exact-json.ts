/**
 * Parses `text`, keeping each number that a double would round as a `JSON.rawJSON` value, which `JSON.stringify`
 * prints with every digit.
 */
export function parseExactJson(text: string): unknown {
  return JSON.parse(text, (_key, value: unknown, { source = "" }: { source?: string } = {}) =>
    typeof value === "number" && isRounded(value, source) ? JSON.rawJSON(source) : value,
  );
}

/** A number above 2⁵³ has at least 16 digits before its decimal point. */
const LARGE_NUMBER = /(?<![\d."])\d{16}/;

/**
 * Parses `text`, keeping each number above 2⁵³ that a double would round as a string, since a rounded id would name
 * another row. No output of `JSON.stringify` contains such a number.
 */
export function parseJsonKeepingLargeNumbers(text: string): unknown {
  if (!LARGE_NUMBER.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_key, value: unknown, { source = "" }: { source?: string } = {}) =>
    typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER && isRounded(value, source)
      ? source
      : value,
  );
}

function isRounded(value: number, source: string): boolean {
  return getSignificantDigits(source) !== getSignificantDigits(String(value));
}

function getSignificantDigits(number: string): string {
  return /[1-9](?:\d*[1-9])?/.exec(number.replace(/e.*|\./gi, ""))?.[0] ?? "";
}
