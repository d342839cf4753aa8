import { CronExpressionParser } from "cron-parser";
import * as fc from "fast-check";
import { expect, test } from "vitest";
import { parseSchedule } from "../../src/schedule/schedule.ts";
import { formatRuns, listRuns } from "./helpers.ts";

test("standard cron matches cron-parser's iterator in UTC", async () => {
  const expressions = fc
    .tuple(
      fc.constantFrom("", "*/20", "7"),
      fc.constantFrom("*", "0", "*/7", "5-20/5", "15/30", "1,31"),
      fc.constantFrom("*", "0", "*/5", "9-17", "3,23"),
      fc.constantFrom("*", "?", "1", "*/3", "28-31", "L", "1,L"),
      fc.constantFrom("*", "*/2", "feb-apr", "12"),
      fc.constantFrom("*", "0", "7", "mon-fri", "5-7", "5L", "tue#2"),
    )
    .map((fields) => fields.join(" ").trim());
  const starts = fc.date({ min: new Date("2020-01-01"), max: new Date("2040-01-01"), noInvalidDate: true });
  const property = fc.property(expressions, starts, (expression, currentDate) => {
    const reference = CronExpressionParser.parse(expression, { currentDate, tz: "UTC" }).take(3);
    expect(listRuns(expression, 3, currentDate.toISOString())).toEqual(reference.map((run) => run.toDate()));
  });
  await fc.assert(property, { seed: 3, numRuns: 200 });
});

test.each([
  ["0 0 * * FRI-MON", "0 0 * * 0,1,5,6"],
  ["0 22-2 * * *", "0 0,1,2,22,23 * * *"],
  ["50-10/10 * * * *", "0,10,50 * * * *"],
  ["0 0 1 nov-feb *", "0 0 1 1,2,11,12 *"],
  ["0 24 * * *", "0 0 * * *"],
  ["0 22-24 * * *", "0 0,22,23 * * *"],
  ["0 0-24 * * *", "0 * * * *"],
  ["0 0 last * *", "0 0 L * *"],
  ["0 0 25-L * *", "0 0 25-31 * *"],
  ["0 0 * * fri#-1", "0 0 * * 5L"],
  ["0 1-3,2 * * *", "0 1-3 * * *"],
  ["@Daily", "0 0 * * *"],
  ["@weekly", "0 0 * * 0"],
  ["@noon Asia/Tokyo", "0 3 * * *"],
  ["0 9 * * * Asia/Tokyo", "0 0 * * *"],
])("%j runs as %j", (extended, standard) => {
  expect(listRuns(extended, 40)).toEqual(listRuns(standard, 40));
});

test("negative dates count from the month's end", () => {
  expect(formatRuns("0 0 -2 * *", 3)).toEqual(["01-30 00:00", "02-27 00:00", "03-30 00:00"]);
});

test("29 February runs only in leap years", () => {
  expect(listRuns("0 0 29 2 *", 1, "2096-03-01T00:00Z")).toEqual([new Date("2104-02-29T00:00Z")]);
});

test.each([
  ["* * 31 11 *", "never run"],
  ["0 0 30 feb *", "never run"],
  ["5", "this has 1"],
  ["0 9 * *", "this has 4"],
  ["0 0 9 * * * 2027", '"2027" is one too many'],
  ["60 * * * *", '"60" is not a valid minute'],
  ["*/0 * * * *", '"*/0" is not a valid minute'],
  ["H * * * *", '"h" is not a valid minute'],
  ["0 0 * * mon%2", '"mon%2" is not a valid day of the week'],
  ["0 9 * * * PST", 'Did you mean "America/Los_Angeles"?'],
  ["@dialy", 'Did you mean "@daily"?'],
])("rejects %j", (text, message) => {
  expect(() => parseSchedule(text)).toThrow(message);
});
