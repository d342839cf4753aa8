/**
 * A partition of a queue. A worker claims from a queue's lanes in round-robin order, and each lane can be paused
 * or left unserved at no cost to the others. Rows store a lane as the text that `formatLane` returns.
 */
export type Lane =
  /** Jobs that the application enqueued. */
  | { kind: "default" }
  /** An entry's runs: a sweep's passes, or a plain task's jobs. */
  | { kind: "run"; name: string }
  /** A sweep's record jobs. The lane is also the key of the sweep's `concurrency` and `rate`. */
  | { kind: "record"; name: string }
  /** The runs of a schedule from `schedule()`. The lane also names its tick, which so never collides with an entry's. */
  | { kind: "schedule"; name: string }
  /** Text that this version never writes. No worker claims its jobs. */
  | { kind: "unknown"; text: string };

export const DEFAULT_LANE = "";

/** The name of a pass's job, in a sweep's run lane. */
export const PASS_JOB = "duesweep.pass";

const PARSED_DEFAULT_LANE: Lane = { kind: "default" };

export function formatLane(lane: Lane): string {
  if (lane.kind === "default") return DEFAULT_LANE;
  return lane.kind === "unknown" ? lane.text : `${lane.kind}:${lane.name}`;
}

export function parseLane(text: string): Lane {
  if (text === DEFAULT_LANE) return PARSED_DEFAULT_LANE;
  const separatorIndex = text.indexOf(":");
  const kind = text.slice(0, Math.max(separatorIndex, 0));
  if (kind !== "run" && kind !== "record" && kind !== "schedule") return { kind: "unknown", text };
  return { kind, name: text.slice(separatorIndex + 1) };
}

export function formatRunLane(entryName: string): string {
  return formatLane({ kind: "run", name: entryName });
}

export function formatRecordLane(entryName: string): string {
  return formatLane({ kind: "record", name: entryName });
}

export function formatScheduleLane(scheduleName: string): string {
  return formatLane({ kind: "schedule", name: scheduleName });
}

/** The name of the entry or schedule that owns the lane. */
export function getLaneOwner(text: string): string | undefined {
  const lane = parseLane(text);
  return "name" in lane ? lane.name : undefined;
}

export function isRecordLane(text: string): boolean {
  return parseLane(text).kind === "record";
}

// Lane policies. KEEPS_KEY_ON_FAILURE and SKIPS_RATE_WHEN_EXPIRED are SQL, in store/job-states.ts.

/** Whether the job's name selects its handler. In other lanes the lane does, and the name is only a label. */
export function isRoutedByJobName(text: string): boolean {
  const { kind } = parseLane(text);
  return kind === "default" || kind === "schedule";
}

/** Whether logs may show `args.key`. The arguments of other jobs may be personal data. */
export function hasLoggableKey(text: string): boolean {
  return parseLane(text).kind !== "default";
}
