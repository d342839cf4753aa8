import type { RecurringEntry } from "../config/entry.ts";
import type { RecurringConfig } from "../config/recurring-config.ts";
import { isWorkerNodeFailure } from "../database/citus.ts";
import type { Database } from "../database/database.ts";
import { QueryCache } from "../database/query-cache.ts";
import type { QueryExecutor } from "../database/sql.ts";
import { ConfigError, DuesweepError } from "../errors.ts";
import { validateArguments } from "../queue/args-validation.ts";
import { buildInsertRow } from "../queue/enqueue/enqueuer.ts";
import type { InsertBatch } from "../queue/insert-options.ts";
import type { Job } from "../queue/job.ts";
import { formatRunLane, PASS_JOB } from "../queue/lanes.ts";
import type { RecurringTask } from "../scheduler/recurring-task.ts";
import { type BrokenSweep, type CompiledSweep, compileSweep, defineSweep } from "../sweeps/compiled-sweep.ts";
import { createScanSession, isLockTimeout } from "../sweeps/locks/lock-timeout.ts";
import type { ScanRange } from "../sweeps/pass/full-scan-schedule.ts";
import type { PassArguments } from "../sweeps/pass/pass-runner.ts";
import type { SweepJob } from "../sweeps/record-job.ts";
import { getSweepQueueName } from "../sweeps/record-job-queries.ts";
import { CatalogMismatchError } from "../sweeps/rule/catalog-mismatch.ts";
import { isSweep, type SweepEntry, toFingerprintedRule } from "../sweeps/rule/rule.ts";
import { validateSchemaSweep } from "../sweeps/schemas/schema-sweeps.ts";
import { formatSuggestion } from "../util/spelling-suggestion.ts";

type AnyJob = Job<never> | SweepJob;

/** The app's job definitions, by name. */
export type JobsByName = ReadonlyMap<string, AnyJob>;

export interface CompileDependencies {
  appDatabase: Database;
  settings: { jobs: JobsByName };
  /** Loads recurring.yml from disk. Returns undefined under `recurring: false`. */
  readRecurring(): RecurringConfig | undefined;
}

/** An entry of recurring.yml, validated against the app's jobs and the database catalog. */
export type CompiledEntry = {
  entry: RecurringEntry;
  task: RecurringTask;
} & ({ sweep: CompiledSweep | BrokenSweep } | { sweep?: undefined; job: Job<never> | undefined });

/** The compiled entries of recurring.yml, by name. */
export interface CompiledConfig {
  /** Undefined under `recurring: false`. */
  recurring: RecurringConfig | undefined;
  entries: Map<string, CompiledEntry>;
}

export const PRUNE_JOB = "duesweep.prune";

/** Compiles every entry without writing to the database. Throws one `ConfigError` that lists all invalid entries. */
export async function compileEntries(
  dependencies: CompileDependencies,
  recurring = dependencies.readRecurring(),
): Promise<CompiledConfig> {
  return compileConfig(dependencies, recurring, (entry, job, session) =>
    compileSweep(dependencies.appDatabase, entry, job, session),
  );
}

/** Like `compileEntries`, but a sweep whose table is locked is returned uncompiled. */
export async function compileEntriesForRun(
  dependencies: CompileDependencies,
  recurring = dependencies.readRecurring(),
): Promise<CompiledConfig> {
  return compileConfig(dependencies, recurring, (entry, job, session) =>
    compileUnlessLocked(dependencies.appDatabase, entry, job, session),
  );
}

function compileUnlessLocked(
  database: Database,
  entry: SweepEntry,
  job: SweepJob | undefined,
  session: QueryExecutor,
): Promise<CompiledSweep | BrokenSweep> {
  return compileSweep(database, entry, job, session).catch((error: unknown) => {
    if (isLockTimeout(error)) return { ...defineSweep(entry, job), error: undefined };
    throw error;
  });
}

/** Like `compileEntriesForRun`, but a sweep for which the database lacks an object or a privilege is returned as broken. */
export async function compileEntriesForStart(dependencies: CompileDependencies): Promise<CompiledConfig> {
  return compileConfig(dependencies, dependencies.readRecurring(), (entry, job, session) =>
    compileUnlessLocked(dependencies.appDatabase, entry, job, session).catch(
      (error: unknown): BrokenSweep => {
        if (error instanceof CatalogMismatchError) return { ...defineSweep(entry, job), error };
        // The other entries and the queue do not need the node. The sweep's next pass compiles it.
        if (isWorkerNodeFailure(error)) return { ...defineSweep(entry, job), error: undefined };
        throw error;
      },
    ),
  );
}

type SweepCompiler = (
  entry: SweepEntry,
  job: SweepJob | undefined,
  session: QueryExecutor,
) => Promise<CompiledSweep | BrokenSweep>;

async function compileConfig(
  dependencies: CompileDependencies,
  recurring: RecurringConfig | undefined,
  compile: SweepCompiler,
): Promise<CompiledConfig> {
  const problems: string[] = [];
  const configEntries = recurring?.entries ?? [];
  // Entries on the same table share their catalog queries.
  const session = new QueryCache().wrapSession(createScanSession(dependencies.appDatabase.longRunningPool));
  const results = await Promise.allSettled(
    configEntries.map((entry) => compileEntry(dependencies, entry, compile, session)),
  );
  const entries = new Map<string, CompiledEntry>();
  results.forEach((result, index) => {
    const { source, name } = configEntries[index] as RecurringEntry;
    if (result.status === "fulfilled") entries.set(name, result.value);
    else if (result.reason instanceof ConfigError)
      problems.push(`${source}: ${name}: ${result.reason.message}`);
    else throw result.reason;
  });
  if (problems.length > 0) throw new ConfigError(problems.join("\n"));
  return { recurring, entries };
}

export function findEntry<Value>(
  recurring: RecurringConfig | undefined,
  entries: Map<string, Value>,
  name: string,
): Value {
  const value = entries.get(name);
  if (value) return value;
  if (!recurring) throw new ConfigError(`There is no entry "${name}": the app has "recurring: false".`);
  if (recurring.disabled.includes(name))
    throw new ConfigError(`The entry "${name}" is disabled in ${recurring.path}.`);
  throw new ConfigError(`${recurring.path} has no entry "${name}".${formatSuggestion(name, entries.keys())}`);
}

export function createPassRun(
  entry: Pick<RecurringEntry, "name" | "priority"> & { queue: string },
  range: ScanRange = "full",
): RecurringTask["run"] {
  const lane = formatRunLane(entry.name);
  const placement = { name: PASS_JOB, queue: entry.queue, lane, priority: entry.priority ?? 0 };
  return (at: Date): InsertBatch => {
    const args: PassArguments = { at: at.toISOString(), ...(range === "recent" && { isRecent: true }) };
    return { placement, items: [{ args: JSON.stringify(args), slotKey: lane }] };
  };
}

function createSweepTask(entry: SweepEntry): RecurringTask {
  const run = createPassRun({ ...entry, queue: getSweepQueueName({ entry }) });
  return {
    ...pickScheduleFields(entry),
    revision: toFingerprintedRule(entry).fingerprint,
    observesWindow: true,
    run,
  };
}

async function compileEntry(
  dependencies: CompileDependencies,
  entry: RecurringEntry,
  compile: SweepCompiler,
  session: QueryExecutor,
): Promise<CompiledEntry> {
  const job = resolveEntryJob(dependencies, entry);
  if (isSweep(entry)) {
    const sweepJob = job as SweepJob | undefined;
    const sweep = await (entry.sweep.schemas
      ? validateSchemaSweep(dependencies.appDatabase, entry, sweepJob)
      : compile(entry, sweepJob, session));
    return { entry, task: createSweepTask(entry), sweep };
  }
  const run = await buildTaskRun(entry, job as Job<never> | undefined).catch((error: unknown) => {
    throw error instanceof DuesweepError ? new ConfigError(error.message) : error;
  });
  return {
    entry,
    task: { ...pickScheduleFields(entry), run: () => run },
    job: job as Job<never> | undefined,
  };
}

function pickScheduleFields({
  name,
  schedule,
  catchUp,
}: RecurringEntry): Pick<RecurringTask, "name" | "schedule" | "catchUp"> {
  return { name, schedule, catchUp };
}

export function getJob(jobs: JobsByName, name: string): AnyJob {
  const job = jobs.get(name);
  if (job) return job;
  const hint = formatSuggestion(name, jobs.keys()) || ' Add it to "jobs" in createDuesweep().';
  throw new ConfigError(`The app has no job "${name}".${hint}`);
}

function resolveEntryJob(
  { settings: { jobs } }: CompileDependencies,
  { work, sweep }: RecurringEntry,
): AnyJob | undefined {
  for (const { job: name } of Object.values(("enqueue" in work && work.enqueue) || {})) {
    if (getJob(jobs, name).kind !== "job")
      throw new ConfigError(`"enqueue" needs a plain job(), but "${name}" handles due records.`);
  }
  if (work.kind !== "job") return undefined;
  const job = getJob(jobs, work.name);
  if (sweep && job.kind === "job") {
    throw new ConfigError(`A sweep needs a recordJob() or a bulkJob(), but "${job.name}" is a plain job().`);
  }
  if (!sweep && job.kind !== "job") {
    throw new ConfigError(`"${job.name}" handles due records, so the entry needs a "sweep" that finds them.`);
  }
  return job;
}

/** Runs of an entry share the lane's slot key, unless the job's own concurrency limit supplies one. */
async function buildTaskRun(entry: RecurringEntry, job: Job<never> | undefined): Promise<InsertBatch> {
  const lane = formatRunLane(entry.name);
  const { name = PRUNE_JOB, queue = "default", priority = 0, expiresIn } = job?.insertParams ?? {};
  if (job?.schema) await validateArguments(job.name, job.schema, entry.args);
  const row = job ? buildInsertRow(job, entry.args) : { args: "null" };
  return {
    placement: { name, lane, queue: entry.queue ?? queue, priority: entry.priority ?? priority, expiresIn },
    items: [{ ...row, slotKey: row.slotKey ?? lane }],
  };
}
