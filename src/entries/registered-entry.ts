import type { RecurringEntry } from "../config/entry.ts";
import { ConfigError } from "../errors.ts";
import type { InsertBatch } from "../queue/insert-options.ts";
import { parseSchedule, type Schedule } from "../schedule/schedule.ts";
import { isSweep, type Rule, toFingerprintedRule } from "../sweeps/rule/rule.ts";
import { PRUNE_JOB } from "./compile-entries.ts";
import type { ProcessMetadata } from "./process-metadata.ts";
import type { EntrySources } from "./sources.ts";

/** An entry as it is in force. A field is undefined where no source records it. */
export interface RegisteredEntry {
  name: string;
  /** `running`: a live process has it. `stored`: it last ran with these values. `file`: only the file has it. */
  origin: "running" | "stored" | "file";
  /** Undefined for a plain task. */
  rule: Rule | undefined;
  schedule: Schedule | undefined;
  description: string | undefined;
  queue: string | undefined;
  priority: number | undefined;
  jobName: string | undefined;
  /** The job that a running process enqueues for a plain task. */
  run: InsertBatch | undefined;
  /** The entry of this name in recurring.yml on disk. */
  fileEntry: RecurringEntry | undefined;
}

export interface RegisteredSweep extends RegisteredEntry {
  rule: Rule;
}

export function isRegisteredSweep(entry: RegisteredEntry): entry is RegisteredSweep {
  return entry.rule !== undefined;
}

export function createFileEntry(fileEntry: RecurringEntry): RegisteredEntry {
  const { name, schedule, description, queue, priority, work } = fileEntry;
  const rule = isSweep(fileEntry) ? toFingerprintedRule(fileEntry).rule : undefined;
  return {
    name,
    origin: "file",
    rule,
    schedule,
    description,
    queue: queue ?? (rule && "default"),
    priority,
    jobName: work.kind === "job" ? work.name : PRUNE_JOB,
    run: undefined,
    fileEntry,
  };
}

/** The file supplies only what the database does not store: the description, the queue and the priority. */
export function createStoredEntry(
  name: string,
  { storedRules, storedSchedules }: EntrySources,
  fileEntry: RecurringEntry | undefined,
): RegisteredEntry {
  const defaults = fileEntry && createFileEntry(fileEntry);
  const stored = storedSchedules.get(name);
  return {
    name,
    origin: "stored",
    rule: storedRules.get(name),
    schedule: stored ? parseStoredSchedule(stored, fileEntry) : defaults?.schedule,
    description: defaults?.description,
    queue: defaults?.queue,
    priority: defaults?.priority,
    jobName: defaults?.jobName,
    run: undefined,
    fileEntry,
  };
}

/**
 * `processes` is the metadata of the processes that run the entry: this process first if `isLocal`, then newest
 * first. If their rules conflict, the stored rule applies, unless this process runs the entry.
 */
export function createRunningEntry(
  stored: RegisteredEntry,
  processes: ProcessMetadata[],
  isLocal: boolean,
): RegisteredEntry {
  const { name, fileEntry } = stored;
  const rules = processes.map((metadata) => getOwnValue(metadata.rules, name));
  const hasConflict = rules.some((rule) => rule?.fingerprint !== rules[0]?.fingerprint);
  const rule = hasConflict && !isLocal ? (stored.rule ?? rules[0]?.rule) : rules[0]?.rule;
  const settings = processes.map((metadata) => getOwnValue(metadata.entrySettings, name)).find(Boolean);
  if (!settings) return { ...stored, origin: "running", rule };
  const { description, queue, priority, run } = settings;
  const schedule = parseStoredSchedule(settings, fileEntry);
  return {
    name,
    origin: "running",
    rule,
    schedule,
    description,
    queue,
    priority,
    jobName: run?.placement.name,
    run,
    fileEntry,
  };
}

/** Ignores inherited properties, because an entry may be named "constructor". */
function getOwnValue<Value>(
  record: Record<string, Value> | null | undefined,
  key: string,
): Value | undefined {
  return record && Object.hasOwn(record, key) ? record[key] : undefined;
}

/** Returns undefined for a syntax that only a newer version parses, so that the entry can still be paused. */
function parseStoredSchedule(
  { schedule, timeZone }: { schedule: string; timeZone: string },
  fileEntry: RecurringEntry | undefined,
): Schedule | undefined {
  if (fileEntry?.schedule.text === schedule && fileEntry.schedule.timeZone === timeZone)
    return fileEntry.schedule;
  try {
    return parseSchedule(schedule, { timeZone });
  } catch (error) {
    if (error instanceof ConfigError) return undefined;
    throw error;
  }
}
