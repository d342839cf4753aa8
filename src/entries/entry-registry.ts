import type { RecurringConfig } from "../config/recurring-config.ts";
import { ConfigError } from "../errors.ts";
import { formatRecordLane, formatRunLane, formatScheduleLane, getLaneOwner } from "../queue/lanes.ts";
import { formatSuggestion } from "../util/spelling-suggestion.ts";
import { validateName } from "../util/validation.ts";
import { findEntry } from "./compile-entries.ts";
import type { ProcessMetadata } from "./process-metadata.ts";
import {
  createFileEntry,
  createRunningEntry,
  createStoredEntry,
  isRegisteredSweep,
  type RegisteredEntry,
  type RegisteredSweep,
} from "./registered-entry.ts";
import {
  type EntrySources,
  type LocalProcess,
  type RegistryDependencies,
  readEntrySources,
  type SourceQuery,
} from "./sources.ts";

/**
 * Resolves which configuration is in force, for reads and admin actions. In order of precedence: that of this
 * process, that of the live processes, the stored one if no process is live, and recurring.yml on disk.
 */
export class EntryRegistry {
  /** Undefined if the file cannot be loaded, and under `recurring: false`. */
  readonly file: RecurringConfig | undefined;
  readonly fileError: ConfigError | undefined;
  /** Whether a process is running, or has run, some recurring.yml on this database. */
  readonly hasConfigInForce: boolean;
  readonly #entries = new Map<string, RegisteredEntry>();
  readonly #dynamicScheduleNames: string[];

  static async load(
    dependencies: RegistryDependencies,
    localProcess: LocalProcess | undefined,
    query?: SourceQuery,
  ): Promise<EntryRegistry> {
    return new EntryRegistry(await readEntrySources(dependencies, localProcess, query));
  }

  private constructor(sources: EntrySources) {
    const { file, localMetadata, processMetadata, storedRules } = sources;
    this.file = file instanceof ConfigError ? undefined : file;
    this.fileError = file instanceof ConfigError ? file : undefined;
    const runningProcesses = localMetadata ? [localMetadata, ...processMetadata] : processMetadata;
    this.hasConfigInForce = runningProcesses.length + storedRules.size > 0;
    const schedules = [...sources.storedSchedules.values()];
    this.#dynamicScheduleNames = schedules
      .filter(({ kind }) => kind === "added")
      .map(({ name }) => getLaneOwner(name) as string);

    const fileEntries = new Map(this.file?.entries.map((entry) => [entry.name, entry]));
    for (const [name, entry] of fileEntries) this.#entries.set(name, createFileEntry(entry));
    for (const [name, processes] of groupByEntry(runningProcesses)) {
      const stored = createStoredEntry(name, sources, fileEntries.get(name));
      this.#entries.set(name, createRunningEntry(stored, processes, processes[0] === localMetadata));
    }
    // Under `recurring: false` no process would ever clear the stored entries.
    if (runningProcesses.length > 0 || !file) return;
    const taskNames = schedules
      .filter(({ kind, name }) => kind === "task" && !fileEntries.has(name))
      .map(({ name }) => name);
    for (const name of [...storedRules.keys(), ...taskNames])
      this.#entries.set(name, createStoredEntry(name, sources, fileEntries.get(name)));
  }

  /** Throws the file's error if no other source has an entry, since an empty list would hide that error. */
  listEntries(): RegisteredEntry[] {
    if (this.fileError && this.#entries.size === 0) throw this.fileError;
    // The `ticks` row of a removed task is never deleted, so a stored task is listed only if no valid file exists.
    return [...this.#entries.values()].filter(
      ({ origin, rule }) => rule || origin !== "stored" || !this.file,
    );
  }

  listSweeps(): RegisteredSweep[] {
    return this.listEntries().filter(isRegisteredSweep);
  }

  findEntry(name: string): RegisteredEntry | undefined {
    return this.#entries.get(name);
  }

  /** Throws a `ConfigError` with a suggestion for an unknown name. */
  getEntry(name: string): RegisteredEntry {
    return this.#getByName(this.#entries, name);
  }

  getSweep(name: string): RegisteredSweep {
    const entry = this.getEntry(validateName("A sweep's name", name));
    if (isRegisteredSweep(entry)) return entry;
    throw createNotSweepError(name);
  }

  /** The lane of a sweep's records, or of the runs of a task or an added schedule. */
  getJobLane(name: string): string {
    const lanes = new Map(
      this.#dynamicScheduleNames.map((scheduleName) => [scheduleName, formatScheduleLane(scheduleName)]),
    );
    for (const entry of this.#entries.values())
      lanes.set(entry.name, (entry.rule ? formatRecordLane : formatRunLane)(entry.name));
    return this.#getByName(lanes, name);
  }

  #getByName<Value>(values: Map<string, Value>, name: string): Value {
    if (!this.fileError || values.has(name)) return findEntry(this.file, values, name);
    throw new ConfigError(
      `There is no entry "${name}" that is running or stored.${formatSuggestion(name, values.keys())}\n${this.fileError.message}`,
    );
  }
}

export function createNotSweepError(name: string): ConfigError {
  return new ConfigError(`The entry "${name}" is a plain task. Only an entry with "sweep" has records.`);
}

function groupByEntry(processMetadata: ProcessMetadata[]): Map<string, ProcessMetadata[]> {
  const processes = new Map<string, ProcessMetadata[]>();
  for (const metadata of processMetadata) {
    for (const name of metadata.entries) processes.getOrInsert(name, []).push(metadata);
  }
  return processes;
}
