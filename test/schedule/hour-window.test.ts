import { expect, test } from "vitest";
import { parseSchedule } from "../../src/schedule/schedule.ts";

/** The next `count` transitions after `from`, as "open 01-15T01:00" or "close 01-15T05:00" in UTC. */
function listTransitions(text: string, from: string, count: number): string[] {
  let at = new Date(from);
  return Array.from({ length: count }, () => {
    const { isOpen, changesAt } = parseSchedule(text).window.getState(at);
    at = changesAt;
    return `${isOpen ? "close" : "open"} ${at.toISOString().slice(5, 16)}`;
  });
}

// 15 January 2027 is a Friday.
test.each([
  ["every 15 minutes between 1am and 5am", "open 01-16T01:00", "close 01-16T05:00"],
  ["*/15 1-4 * * *", "open 01-16T01:00", "close 01-16T05:00"],
  ["30 1-4/2 * * *", "open 01-16T01:00", "close 01-16T05:00"],
  ["*/15 3 * * *", "open 01-16T03:00", "close 01-16T04:00"],
  ["every hour from 9am to 5pm", "open 01-15T09:00", "close 01-15T18:00"],
  ["every 2 hours from 9am to 4pm", "open 01-15T09:00", "close 01-15T16:00"],
  ["every 10 minutes between 22:30 and 06:10", "open 01-15T22:30", "close 01-16T06:10"],
  ["0 22-2 * * *", "open 01-15T22:00", "close 01-16T03:00"],
  ["0 20-24 * * *", "open 01-15T20:00", "close 01-16T01:00"],
  ["0 1-4,22-23 * * *", "open 01-15T22:00", "close 01-16T00:00", "open 01-16T01:00", "close 01-16T05:00"],
  ["*/15 1-4 * * mon-fri", "open 01-18T01:00", "close 01-18T05:00"],
  ["*/5 22-1 * * fri", "open 01-15T22:00", "close 01-16T00:00", "open 01-22T00:00", "close 01-22T02:00"],
  ["*/15 1-4 29 2 *", "open 02-29T01:00", "close 02-29T05:00"],
  ["*/15 1-4 * * * Asia/Kolkata", "open 01-15T19:30", "close 01-15T23:30"],
])("%s is a window", (text, ...expected) => {
  expect(listTransitions(text, "2027-01-15T07:23Z", expected.length)).toEqual(expected);
});

test.each([
  "every day at 3am",
  "at 1, 2 and 3",
  "every 15 minutes on weekdays",
  "continuously",
  "0 */6 * * *",
  "0 1,2,3 * * *",
  "0,30 3 * * *",
  "*/5 * * * *",
  "0 0-23/6 * * *",
])("%s is not a window", (text) => {
  expect(parseSchedule(text).window).toBeUndefined();
});

test.each([
  ["*/15 1-4 * * *", "2027-03-14T00:00Z", "open 03-14T06:00", "close 03-14T09:00"],
  ["*/15 2 * * *", "2027-03-14T00:00Z", "open 03-14T07:00", "close 03-14T08:00"],
  ["*/15 1-4 * * *", "2027-11-07T00:00Z", "open 11-07T05:00", "close 11-07T10:00"],
])("%s follows daylight saving after %s", (text, from, ...expected) => {
  expect(listTransitions(`${text} America/New_York`, from, 2)).toEqual(expected);
});

test.each([
  ["America/New_York", "2027-03-13", "2027-11-06"],
  ["Australia/Lord_Howe", "2027-04-02", "2027-10-01"],
  ["America/Havana", "2027-03-13", "2027-11-06"],
])("every run lies within the window across the offset transitions of %s", (timeZone, ...startDates) => {
  for (const text of [
    "*/20 0-2 * * sun",
    "*/20 2 * * *",
    "every hour from 11pm to 2am",
    "every 25 minutes from 1:30 to 3:10",
  ]) {
    const schedule = parseSchedule(text, { timeZone });
    for (const startDate of startDates) {
      let at = new Date(startDate);
      for (let runCount = 0; runCount < 12; runCount++) {
        at = schedule.next(at);
        expect(schedule.window.getState(at).isOpen, `${text} at ${at.toISOString()}`).toBe(true);
      }
    }
  }
});
