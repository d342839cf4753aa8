import type { RecurringEntry } from "../config/entry.ts";
import { loadRecurringConfig, type RecurringConfigOptions } from "../config/recurring-config.ts";
import { ConfigError } from "../errors.ts";
import { MASK } from "../util/secret-mask.ts";
import type { Check, CheckedEntry, CheckProblem } from "./types.ts";
import { getWindowStatus } from "./window-status.ts";

const NEXT_RUN_COUNT = 6;

interface CheckFileOptions extends RecurringConfigOptions {
  /** The next run times are computed from this instant. */
  from?: Date;
  /** Whether to show the arguments that come from environment variables. */
  showSecrets?: boolean;
}

/** Validates a recurring.yml without an app or a database. */
export function checkFile(path: string, options: CheckFileOptions = {}): Check {
  const { from = new Date(), showSecrets, ...configOptions } = options;
  let entries: RecurringEntry[];
  try {
    ({ entries } = loadRecurringConfig(path, configOptions));
  } catch (error) {
    return toFailedCheck(error);
  }
  // Without the jobs' `redact` lists, any value that is not in the file may be a secret.
  if (!showSecrets) entries = entries.map(maskInterpolatedArgs);
  return { ok: true, entries: entries.map((entry) => toCheckedEntry(entry, from)), problems: [] };
}

function maskInterpolatedArgs(entry: RecurringEntry): RecurringEntry {
  const masked = { ...entry, args: structuredClone(entry.args) };
  for (const path of entry.interpolatedArgPaths ?? []) {
    const parent = path.slice(0, -1).reduce<object>((value, key) => Reflect.get(value, key), masked);
    Reflect.set(parent, path.at(-1) as PropertyKey, MASK);
  }
  return masked;
}

export function toFailedCheck(error: unknown): Check {
  if (!(error instanceof ConfigError)) throw error;
  const problems = error.message
    .split("\n")
    .map((message): CheckProblem => ({ level: "error", kind: "file", entry: null, message, fix: null }));
  return { ok: false, entries: [], problems };
}

export function toCheckedEntry(
  { name, work, schedule, args, queue, priority, sweep }: RecurringEntry,
  from: Date,
): CheckedEntry {
  const window = sweep && getWindowStatus(schedule, from);
  let runAt = from;
  const next = Array.from({ length: NEXT_RUN_COUNT }, () => {
    runAt = schedule.next(runAt);
    return runAt.toISOString();
  });
  return {
    name,
    job: work.kind === "job" ? work.name : null,
    schedule: schedule.text,
    args: args ?? null,
    queue: queue ?? null,
    priority: priority ?? null,
    next,
    ...(window && { window }),
  };
}
