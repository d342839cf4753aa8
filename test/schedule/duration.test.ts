import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { ConfigError } from "../../src/errors.ts";
import { formatDuration, parseDuration, toMilliseconds } from "../../src/schedule/duration.ts";
import { parseRate } from "../../src/schedule/rate.ts";

const HOUR_MS = 3_600_000;
const DAY_MS = 24 * HOUR_MS;

describe("duration parsing", () => {
  test.each([
    ["30 days", 0, 30 * DAY_MS],
    ["30d", 0, 30 * DAY_MS],
    ["P30D", 0, 30 * DAY_MS],
    ["  30\u00a0 DAYS ", 0, 30 * DAY_MS],
    ["1 day 12 hours", 0, 36 * HOUR_MS],
    ["1 day, 11 hours and 60 minutes", 0, 36 * HOUR_MS],
    ["1.5 days", 0, 36 * HOUR_MS],
    ["1h30min", 0, 1.5 * HOUR_MS],
    ["pt90m", 0, 1.5 * HOUR_MS],
    ["2 weeks", 0, 14 * DAY_MS],
    ["250 ms", 0, 250],
    ["1 year 6 months", 18, 0],
    ["P1Y6M", 18, 0],
    ["1000 years", 12_000, 0],
  ])("parses %j", (text, months, milliseconds) => {
    expect(parseDuration(text)).toEqual({ months, milliseconds });
  });

  test.each([
    ["30", "30 has no unit"],
    [30, "bare number 30"],
    [undefined, "got undefined"],
    [" ", "empty"],
    ["0 days", "zero"],
    ["P0D", "zero"],
    ["0.1 ms", "zero"],
    ["-3 days", "negative"],
    ["P-3D", "negative"],
    ["6 M", '"6 minutes" or "6 months"'],
    ["6m", "ambiguous"],
    ["30 dyas", 'Did you mean "days"?'],
    ["30 days ago", '"ago" is not understood'],
    ["30 days and", '"and" is not understood'],
    ["1 day 12", "12 has no unit"],
    ["1,000 days", "comma"],
    ["1 000 days", "1 has no unit"],
    ["1 day 2 days", "twice"],
    ["1.5 months", "fraction of a month"],
    ["P30", "ISO"],
    ["1001 years", "limit of 1000 years"],
    ["1".repeat(201), "at most 200 characters"],
  ])("rejects %j", (text, message) => {
    expect(() => parseDuration(text as string)).toThrow(message);
  });

  test("returns a positive duration or throws a ConfigError for any input", async () => {
    const parts = [
      "0",
      "1",
      "30",
      ".",
      "-",
      " ",
      ",",
      "d",
      "days",
      "m",
      "P",
      "T",
      "Y",
      "S",
      "and",
      "9".repeat(30),
    ];
    const texts = fc.oneof(
      fc.string({ unit: "binary" }),
      fc.string({ unit: fc.constantFrom(...parts), maxLength: 5 }),
    );
    const property = fc.property(texts, (text) => {
      let duration: ReturnType<typeof parseDuration>;
      try {
        duration = parseDuration(text);
      } catch (error) {
        return error instanceof ConfigError;
      }
      return toMilliseconds(duration) > 0 && Object.values(duration).every(Number.isSafeInteger);
    });
    await fc.assert(property, { seed: 1, numRuns: 3000 });
  });
});

describe("duration formatting", () => {
  test("uses full unit names", () => {
    expect(formatDuration({ months: 1, milliseconds: 30.5 * DAY_MS })).toBe("1 month 30 days 12 hours");
  });

  test("round-trips through the parser", async () => {
    const durations = fc.record({
      months: fc.nat(600),
      milliseconds: fc.integer({ min: 1, max: 10_000 * DAY_MS }),
    });
    const property = fc.property(durations, (duration) => {
      expect(parseDuration(formatDuration(duration))).toEqual(duration);
    });
    await fc.assert(property, { seed: 2 });
  });
});

test("toMilliseconds counts a month as 30 days", () => {
  expect(toMilliseconds(parseDuration("1 month 1 hour"))).toBe(30 * DAY_MS + HOUR_MS);
});

describe("parseRate", () => {
  test.each([
    ["100 per second", 100, 1000],
    ["5 per 10 minutes", 5, 600_000],
    [" 20  Per Hour", 20, HOUR_MS],
    ["100/s", 100, 1000],
  ])("parses %j", (text, count, milliseconds) => {
    expect(parseRate(text)).toEqual({ count, milliseconds });
  });

  test.each(["100", "0 per second", "1.5 per second", "5 per m", "5 per 0 seconds", "5 per"])(
    "rejects %j",
    (text) => {
      expect(() => parseRate(text)).toThrow(ConfigError);
    },
  );
});
