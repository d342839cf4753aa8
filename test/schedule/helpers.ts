import { parseSchedule } from "../../src/schedule/schedule.ts";

/** A Friday. */
const DEFAULT_START = "2027-01-15T10:07:30Z";

export function listRuns(text: string, count: number, from = DEFAULT_START) {
  const schedule = parseSchedule(text);
  let at = new Date(from);
  return Array.from({ length: count }, () => {
    at = schedule.next(at);
    return at;
  });
}

/** Formats each run as "01-15 10:10", in UTC. */
export function formatRuns(text: string, count: number, from = DEFAULT_START) {
  return listRuns(text, count, from).map((run) => run.toISOString().slice(5, 16).replace("T", " "));
}

/** The distinct gaps between consecutive runs, in minutes. */
export function listGapMinutes(text: string, count: number, from = DEFAULT_START) {
  const times = listRuns(text, count, from).map(Number);
  return [...new Set(times.slice(1).map((time, index) => (time - Number(times[index])) / 60_000))];
}
