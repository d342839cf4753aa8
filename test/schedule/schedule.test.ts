import * as fc from "fast-check";
import { expect, test } from "vitest";
import { ConfigError } from "../../src/errors.ts";
import { getMaxGapMs, parseSchedule } from "../../src/schedule/schedule.ts";

const HOUR_MS = 3_600_000;

test("a trailing time zone overrides the timeZone option", () => {
  expect(parseSchedule("daily", { timeZone: "asia/tokyo" }).timeZone).toBe("Asia/Tokyo");
  expect(parseSchedule(" daily  UTC", { timeZone: "Asia/Tokyo" })).toMatchObject({
    text: "daily UTC",
    timeZone: "UTC",
    continuous: false,
  });
});

test("a continuous schedule runs every second", () => {
  const schedule = parseSchedule("Continuously");
  expect(schedule.continuous).toBe(true);
  expect(schedule.next(new Date(1234))).toEqual(new Date(2234));
});

test("the next run is strictly later", () => {
  const { next } = parseSchedule("every hour");
  expect([HOUR_MS - 1, HOUR_MS].map((after) => next(new Date(after)).getTime())).toEqual([
    HOUR_MS,
    2 * HOUR_MS,
  ]);
});

test("rejects a non-string, a string over the length limit, and an invalid start date", () => {
  expect(() => parseSchedule(null as never)).toThrow("got no text");
  expect(() => parseSchedule(" ")).toThrow("got no text");
  expect(() => parseSchedule("at 1am ".repeat(100))).toThrow("at most 500 characters");
  expect(() => parseSchedule("daily").next(new Date("soon"))).toThrow("valid Date");
  expect(() => parseSchedule("daily Europe/Madrid").next(new Date(8.64e15))).toThrow("valid Date");
});

test.each([
  ["every 30 seconds", 1 / 120],
  ["every hour Europe/Madrid", 1],
  ["every hour Australia/Lord_Howe", 1.5],
  ["every 7 hours", 7],
  ["every day at 9am and 5pm", 16],
  ["every day Europe/Madrid", 25],
  ["every weekday", 72],
  ["every month", 31 * 24],
  ["0 0 31 * *", 61 * 24],
])("the maximum gap of %j is %d hours", (text, hours) => {
  expect(getMaxGapMs(parseSchedule(text))).toBe(hours * HOUR_MS);
});

const WORDS =
  `every at on from to and , the of other 0 1 2 7 31 60 1.5 9am 5:30pm 24:00 :15 noon 1st 5th last second
  minute hour day week month year monday weekday february past Europe/Madrid * */5 22-2 L 5#2 -1 @daily`.split(
    /\s+/,
  );
const CLAUSES =
  `every 7 minutes|every 2 hours|every 10s|every day|every 3 days|every 2 weeks|every 5 months|yearly|
at 9am|at minute 5 and 50|at second 9|on the hour|from 10pm to 2:30am|on weekends|on the 31st|on the fifth monday|
in february|America/Santiago`.split(/\|\s*/);
const createTextArbitrary = (parts: string[], maxLength: number) =>
  fc
    .array(fc.constantFrom(...parts), { minLength: 1, maxLength })
    .map((selectedParts) => selectedParts.join(" "));

test("any input throws a ConfigError or yields increasing runs within the maximum gap", async () => {
  let acceptedCount = 0;
  const texts = fc.oneof(
    fc.string({ unit: "binary" }),
    createTextArbitrary(WORDS, 6),
    createTextArbitrary(CLAUSES, 3),
  );
  const property = fc.property(texts, fc.integer({ min: 1.7e12, max: 2e12 }), (text, after) => {
    let schedule: ReturnType<typeof parseSchedule>;
    try {
      schedule = parseSchedule(text);
    } catch (error) {
      return error instanceof ConfigError;
    }
    acceptedCount++;
    const first = schedule.next(new Date(after));
    const gapMs = schedule.next(first).getTime() - first.getTime();
    return first.getTime() > after && gapMs > 0 && gapMs <= getMaxGapMs(schedule);
  });
  await fc.assert(property, { seed: 4, numRuns: 1200 });
  expect(acceptedCount).toBeGreaterThan(150);
});

test.each(["1st and ", "1st monday and ", "1, ", "1am ", "1 - ", "mon - "])(
  "a long repetition of %j is rejected",
  (part) => {
    expect(() => parseSchedule(`every ${part.repeat(480 / part.length)} !`)).toThrow(ConfigError);
  },
);
