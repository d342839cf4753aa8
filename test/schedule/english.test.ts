import { expect, test } from "vitest";
import { parseSchedule } from "../../src/schedule/schedule.ts";
import { formatRuns, listGapMinutes, listRuns } from "./helpers.ts";

test.each([
  ["every second", "* * * * * *"],
  ["every 20s", "*/20 * * * * *"],
  ["every 5m", "*/5 * * * *"],
  ["every twelve mins", "*/12 * * * *"],
  ["every half hour", "0,30 * * * *"],
  ["every minute at second 5 and 35", "5,35 * * * * *"],
  ["hourly", "0 * * * *"],
  ["every hour at minute 12", "12 * * * *"],
  ["every hour at :15 and :45", "15,45 * * * *"],
  ["every hour at 20 past", "20 * * * *"],
  ["every hour at 20 minutes", "20 * * * *"],
  ["every 5.minutes", "*/5 * * * *"],
  ["every midnight", "0 0 * * *"],
  ["every month at day 2 at 3am", "0 3 2 * *"],
  ["every 8h at min 16", "16 */8 * * *"],
  ["every 24 hours at 3am", "0 3 * * *"],
  ["daily", "0 0 * * *"],
  ["  EVERY  Day AT 9 A.M. ", "0 9 * * *"],
  ["at 0:30am every day", "30 0 * * *"],
  ["every day at 12am", "0 0 * * *"],
  ["every day at 12:15 pm", "15 12 * * *"],
  ["every day at 04:02:09", "9 2 4 * * *"],
  ["every day at five forty-five pm", "45 17 * * *"],
  ["at midnight and 12 noon", "0 0,12 * * *"],
  ["every week", "0 0 * * 0"],
  ["weekly on thurs 7.30pm", "30 19 * * 4"],
  ["at 1pm every weekday", "0 13 * * 1-5"],
  ["weekends at 10", "0 10 * * 0,6"],
  ["every Tue, Thu, and Sat at 6pm", "0 18 * * 2,4,6"],
  ["every mon/wed/fri", "0 0 * * 1,3,5"],
  ["from friday through monday", "0 0 * * 0,1,5,6"],
  ["every mon-wed and saturdays", "0 0 * * 1-3,6"],
  ["monthly", "0 0 1 * *"],
  ["every month on the 1st and last at noon", "0 12 1,L * *"],
  ["every month on days 3,18 at 8:00", "0 8 3,18 * *"],
  ["every second of the month", "0 0 2 * *"],
  ["on the twenty-first of every month", "0 0 21 * *"],
  ["every day from the 27th to the last", "0 0 27-31 * *"],
  ["every first monday at 9am", "0 9 * * 1#1"],
  ["every second and fourth tuesday of the month", "0 0 * * 2#2,2#4"],
  ["every month on the last friday", "0 0 * * 5L"],
  ["quarterly", "0 0 1 1,4,7,10 *"],
  ["on the last day of mar, jun, sep and dec", "0 0 L 3,6,9,12 *"],
  ["every 4 months", "0 0 1 1,5,9 *"],
  ["every year", "0 0 1 1 *"],
  ["every year on april 6 at 7am", "0 7 6 4 *"],
  ["every monday in june", "0 0 * 6 1"],
  ["every march and september", "0 0 1 3,9 *"],
  ["every hour from 9am to 5pm", "0 9-17 * * *"],
  ["every weekday 9am-5pm", "0 9-17 * * 1-5"],
  ["every 15 minutes between 9:00 and 17:00", "*/15 9-16 * * *"],
  ["every hour at minute 30 from 9am to 5pm", "30 9-16 * * *"],
  ["every 2 hours from 10pm to 4am", "0 22,0,2,4 * * *"],
  ["every 30 minutes on weekends", "*/30 * * * 0,6"],
  ["every day at 9am in asia/tokyo", "0 0 * * *"],
  ["every day at 9am, UTC", "0 9 * * *"],
])("%j runs as %j", (english, cron) => {
  expect(listRuns(english, 60)).toEqual(listRuns(cron, 60));
});

test("multiple times do not form a cross product of hours and minutes as in cron", () => {
  expect(formatRuns("every day at 9am and 5:30pm", 3)).toEqual(["01-15 17:30", "01-16 09:00", "01-16 17:30"]);
});

test("steps in a range of hours count from its start", () => {
  expect(formatRuns("every 45 minutes from 9:30 to 12:00", 3)).toEqual([
    "01-15 10:15",
    "01-15 11:00",
    "01-15 11:45",
  ]);
});

test.each([
  ["every 45 seconds", 0.75],
  ["every 7 minutes", 7],
  ["every 90 minutes", 90],
  ["every 1h30m", 90],
  ["every 7 hours at minute 5", 420],
  ["every 3 days at 5pm", 3 * 1440],
  ["every 7 days", 7 * 1440],
  ["every 2 weeks", 14 * 1440],
  ["every other monday", 14 * 1440],
])("%j has a constant interval", (text, minutes) => {
  expect(listGapMinutes(text, 100)).toEqual([minutes]);
});

test("intervals count from 1 January 2023 in the schedule's zone", () => {
  expect(formatRuns("every 7 hours Asia/Kolkata", 1, "2022-12-31T18:00Z")).toEqual(["12-31 18:30"]);
  expect(formatRuns("every 5 months", 3, "2023-01-01T00:00Z")).toEqual([
    "06-01 00:00",
    "11-01 00:00",
    "04-01 00:00",
  ]);
});

test("a weekly interval runs weekly although it is parsed again each day", () => {
  const nextRuns = Array.from({ length: 21 }, (_, day) =>
    formatRuns("every 7 days", 1, new Date(Date.UTC(2027, 0, 3 + day, 12)).toISOString()),
  );
  expect([...new Set(nextRuns.flat())]).toEqual(["01-10 00:00", "01-17 00:00", "01-24 00:00"]);
});

test.each([
  ["every dya at 9am", '"dya" is not understood. Did you mean "day"?'],
  ["every day at 9am sharp", '"sharp" is not understood'],
  ["every day at 9am EST", 'Did you mean "America/New_York"?'],
  ["every day at 9am Europe/Madird", 'Did you mean "Europe/Madrid"?'],
  ["every day at 9am +09:00", "is an offset"],
  ["at 9am Europe/Madrid every day", "A time zone goes at the end"],
  ["at 9am UTC every day", "A time zone goes at the end"],
  ["every night at 11", '"night" is not understood. Name the day'],
  ["every day at 20 minutes", "needs a shorter interval"],
  ["every day at", 'missing after "at"'],
  ["every 5", '"every 5" is not understood'],
  ["5 minutes", 'Write "every 5 minutes"'],
  ["every 5M", "minutes or months"],
  ["every 0 minutes", "zero"],
  ["every 500ms", "whole seconds"],
  ["every 11 years", "limit of 10 years"],
  ["every day at 25:00", '"25:00" is not a time'],
  ["every day at 13am", '"13 am" is not a time'],
  ["every day at 9:00:10 and 10:00", "differ in their seconds"],
  ["every hour at minute 60", '"60" is not a minute'],
  ["every hour at 15", '"every hour" cannot have a time of day'],
  ["every 5 minutes at minute 2", "cannot keep to a minute"],
  ["every day at minute 5", "needs a shorter interval"],
  ["every weekday from 9 to 5", '"5" could be morning or afternoon'],
  ["every hour 1-5pm", '"1" could be morning or afternoon'],
  ["every 2nd monday", "every 2 weeks on monday"],
  ["every day from the 25th", "not understood"],
  ["every monday at 9am and friday at 5pm", '"and friday at 5 pm" is not understood'],
  ["every hour every day", '"every day" clashes'],
  ["every monday on the 1st", "mixes days"],
  ["every second weekend", "mixes days"],
  ["every year on the last day", "no month"],
  ["every 2 days on monday", "cannot keep to those days"],
  ["every 7 minutes on weekdays", "does not divide the day"],
  ["every month on the 32nd", '"32" is not a day'],
  ["every february 30th", "never run"],
  ["every hour at minute 50 from 9:00 to 9:30", "never run"],
])("rejects %j", (text, message) => {
  expect(() => parseSchedule(text)).toThrow(message);
});
