import * as fc from "fast-check";
import { expect, test } from "vitest";
import { parseSchedule } from "../../src/schedule/schedule.ts";
import { formatRuns, listGapMinutes, listRuns } from "./helpers.ts";

const QUARTER_HOUR_MS = 15 * 60_000;
const DAY_MS = 96 * QUARTER_HOUR_MS;

test("a Sunday run is not skipped when daylight saving starts that morning", () => {
  expect(formatRuns("0 8 * * 0 America/New_York", 3, "2027-03-06T00:00Z")).toEqual([
    "03-07 13:00",
    "03-14 12:00",
    "03-21 12:00",
  ]);
});

test.each(["1 1 * * *", "1 2 * * *"])("%j runs on each of a year's 365 days in New York", (cron) => {
  const days = listRuns(`${cron} America/New_York`, 366, "2027-01-01T05:00Z").map((run) =>
    run.toISOString().slice(0, 10),
  );
  expect(new Set(days).size).toBe(366);
  expect(days.at(-1)).toBe("2028-01-01");
});

test("a skipped time runs an hour later, also when computed after the transition", () => {
  expect(formatRuns("every day at 2:30am America/New_York", 1, "2027-03-14T07:10Z")).toEqual(["03-14 07:30"]);
});

test.each(["2027-03-13T12:00Z", "2027-11-06T12:00Z"])(
  "frequent schedules keep their cadence from %s",
  (from) => {
    expect(listGapMinutes("every hour at minute 12 America/New_York", 48, from)).toEqual([60]);
    expect(listGapMinutes("*/15 * * * * America/New_York", 200, from)).toEqual([15]);
    expect(listGapMinutes("every 90 minutes America/New_York", 48, from)).toEqual([90]);
  },
);

/** The oracle is independent of the implementation: it samples the wall time every 15 minutes. */
function createWallClock(timeZone: string) {
  const format = new Intl.DateTimeFormat("sv-SE", { timeZone, dateStyle: "short", timeStyle: "medium" });
  return (timestamp: number) => Date.parse(`${format.format(timestamp).replace(" ", "T")}Z`);
}

/** One week of samples around each of the zone's offset transitions in 2027. */
function sampleTransitions(timeZone: string) {
  const getWallTime = createWallClock(timeZone);
  const getOffsetMs = (timestamp: number) => getWallTime(timestamp) - timestamp;
  return Array.from({ length: 122 }, (_, index) => Date.UTC(2027, 0, 1 + 3 * index))
    .filter((start) => getOffsetMs(start) !== getOffsetMs(start + 3 * DAY_MS))
    .map((start) => ({
      timeZone,
      readings: Array.from(
        { length: 7 * 96 },
        (_, index) => start - 2 * DAY_MS + index * QUARTER_HOUR_MS,
      ).map((timestamp) => ({
        instant: timestamp,
        wall: getWallTime(timestamp),
      })),
    }));
}

type Samples = ReturnType<typeof sampleTransitions>[number]["readings"];

function computeExpectedRuns(
  samples: Samples,
  matches: (wallTime: number) => boolean,
  runsEveryHour: boolean,
) {
  if (runsEveryHour)
    return samples
      .filter(({ wall: wallTime }) => matches(wallTime))
      .map(({ instant: timestamp }) => timestamp);
  const timestamps: number[] = [];
  let latestWallTime = Number(samples[0]?.wall);
  for (const { instant: timestamp, wall: wallTime } of samples) {
    // Iterates once per sample normally, never during a repeated hour, and several times after a skipped one.
    for (let delayMs = 0; latestWallTime < wallTime; delayMs += QUARTER_HOUR_MS) {
      latestWallTime += QUARTER_HOUR_MS;
      if (matches(latestWallTime))
        timestamps.push(latestWallTime === wallTime ? timestamp : timestamp + delayMs);
    }
  }
  return timestamps.sort((a, b) => a - b);
}

/** One zone for each distinct pair of winter and summer offsets, plus zones with unusual transition rules. */
function listDaylightSavingZones() {
  const byOffsets = new Map<string, string>();
  for (const zone of Intl.supportedValuesOf("timeZone")) {
    const [winter, summer] = [Date.UTC(2027, 0, 15), Date.UTC(2027, 6, 15)].map(createWallClock(zone));
    if (Number(summer) - Number(winter) !== 181 * DAY_MS) byOffsets.set(`${winter} ${summer}`, zone);
  }
  const irregularZones = [
    "America/Havana",
    "America/New_York",
    "Africa/Cairo",
    "Africa/Casablanca",
    "Asia/Beirut",
  ];
  return [...new Set([...byOffsets.values(), ...irregularZones])];
}

test("around every kind of offset transition, runs match a brute-force oracle from any start time", async () => {
  const transitions = listDaylightSavingZones().flatMap(sampleTransitions);
  expect(transitions.length).toBeGreaterThan(40);
  const allHours = Array.from({ length: 24 }, (_, hour) => hour);
  const cases = fc.record({
    hours: fc.oneof(fc.subarray([0, 1, 2, 3, 4, 8, 22, 23], { minLength: 1 }), fc.constant(allHours)),
    minutes: fc.subarray([0, 15, 30, 45], { minLength: 1 }),
    firstAsk: fc.nat(DAY_MS),
  });

  for (const [seed, { timeZone, readings: samples }] of transitions.entries()) {
    const start = Number(samples[0]?.instant);
    const transition = samples.find(
      ({ instant: timestamp, wall: wallTime }) => wallTime - timestamp !== Number(samples[0]?.wall) - start,
    );
    const property = fc.property(cases, ({ hours, minutes, firstAsk: jitterMs }) => {
      const schedule = parseSchedule(`${minutes} ${hours} * * *`, { timeZone });
      const matches = (wallTime: number) =>
        hours.includes(new Date(wallTime).getUTCHours()) &&
        minutes.includes(new Date(wallTime).getUTCMinutes());
      const expected = computeExpectedRuns(samples, matches, hours.length === 24);
      const startTimes = [
        ...[-2, -1, 0].map((days) => days * DAY_MS + (jitterMs % (DAY_MS / 2))),
        ...[-8, -4, -2, -1, 0, 1, 2, 3, 4, 6].map((quarters) => quarters * QUARTER_HOUR_MS - (jitterMs % 2)),
      ].map((offsetMs) => Number(transition?.instant) + offsetMs);
      expect(startTimes.map((startTime) => schedule.next(new Date(startTime)).getTime())).toEqual(
        startTimes.map((startTime) => expected.find((run) => run > startTime)),
      );
    });
    await fc.assert(property, { seed, numRuns: 8 });
  }
});
