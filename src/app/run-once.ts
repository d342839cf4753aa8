import { hostname } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import type { Database } from "../database/database.ts";
import type { Notifier } from "../database/notifier.ts";
import { type CompiledConfig, findEntry } from "../entries/compile-entries.ts";
import type { ProcessMetadata } from "../entries/process-metadata.ts";
import { ConfigError, DuesweepError, type ErrorReporter } from "../errors.ts";
import { formatRecordLane, formatRunLane, getLaneOwner } from "../queue/lanes.ts";
import type { ClaimStore } from "../queue/store/claim-store.ts";
import type { PauseStore } from "../queue/store/pause-store.ts";
import type { ProcessStore } from "../queue/store/process-store.ts";
import { enqueueRunsNow, type RunDependencies } from "../scheduler/enqueue-runs.ts";
import type { RecurringTask } from "../scheduler/recurring-task.ts";
import { syncTicks } from "../scheduler/schedule-store.ts";
import { finalizeDeletions } from "../sweeps/deletion/archive/finalizer.ts";
import { getSweepQueueName } from "../sweeps/record-job-queries.ts";
import { findRuleConflicts } from "../sweeps/rule-conflicts.ts";
import { type PruneDependencies, pruneExpiredData } from "./pruner.ts";
import type { RunReport, RunReporter } from "./run-report.ts";
import type { Runtime } from "./runtime.ts";

export interface RunOptions {
  /** Runs every entry whose tick is due, including tasks, instead of one pass of every sweep. */
  due?: boolean;
  concurrency?: number;
  /** The run ends within this period. The next run continues its work. */
  timeout?: string;
  signal?: AbortSignal;
  /** Called a few times a second with the report so far. */
  onProgress?(report: RunReport): void;
}

interface IdleCheckDependencies extends Pick<PruneDependencies, "appDatabase" | "inserter" | "settings"> {
  claimStore: ClaimStore;
  notifier: Notifier;
}

type RunOnceDependencies = RunDependencies &
  PruneDependencies &
  IdleCheckDependencies & { pauseStore: PauseStore; reportError: ErrorReporter };

const MIN_POLL_INTERVAL_MS = 2;
const MAX_POLL_INTERVAL_MS = 50;
const PROGRESS_INTERVAL_MS = 250;

export function selectTasks(
  { recurring, entries }: CompiledConfig,
  names: readonly string[],
  { due }: RunOptions,
): RecurringTask[] {
  if (names.length > 0 && due)
    throw new ConfigError(
      `run() takes either entry names or "due", but received both (${names.join(", ")}).`,
    );
  if (names.length > 0) return [...new Set(names)].map((name) => findEntry(recurring, entries, name).task);
  return [...entries.values()].filter(({ sweep }) => due || sweep).map(({ task }) => task);
}

/** Call it before registering: a conflicting rule would suspend that sweep in the live processes. */
export async function validateNoRuleConflicts(
  { queueDatabase, processStore }: { queueDatabase: Database; processStore: ProcessStore },
  metadata: ProcessMetadata,
): Promise<void> {
  if (queueDatabase.isEmbedded || !metadata.rules) return;
  const liveProcesses = (await processStore.listProcesses<ProcessMetadata>()).filter(
    ({ expired }) => !expired,
  );
  const conflicts = findRuleConflicts([
    ...liveProcesses,
    { host: `this run on ${hostname()}`, pid: process.pid, declaration: metadata },
  ]);
  if (conflicts.size === 0) return;
  const differences = [...conflicts].map(([name, difference]) => `\n  ${name}: ${difference}`);
  throw new DuesweepError(
    `Nothing was run, because running processes have different rules:${differences.join("")}`,
  );
}

/** Enqueues the tasks' runs, and waits until they have finished and no job is ready. */
export async function runTasks(
  dependencies: RunOnceDependencies,
  runtime: Runtime,
  reporter: RunReporter,
  tasks: RecurringTask[],
  { due, onProgress }: RunOptions,
  isStopped: () => boolean,
): Promise<RunReport> {
  const { queueDatabase, pauseStore } = dependencies;
  await runtime.brokenSweepMonitor.recompileBrokenSweeps();
  const pausedLanes = new Set(
    (await pauseStore.listPauses()).filter(({ kind }) => kind === "lane").map(({ name }) => name),
  );
  const activeTasks = tasks.filter(({ name }) => !pausedLanes.has(formatRunLane(name)));
  for (const { name } of tasks)
    if (pausedLanes.has(formatRunLane(name))) reporter.getEntryReport(name).paused = true;

  using _bypass = runtime.windowGate.bypassWindows(due ? [] : await listSweepsToBypass(runtime, activeTasks));
  let lanes = activeTasks.map(({ name }) => formatRunLane(name));
  if (due) {
    await syncTicks(queueDatabase, runtime.tasks);
    lanes = await runtime.scheduler.enqueueDueTasks(activeTasks);
  } else {
    await enqueueRunsNow(dependencies, activeTasks);
  }
  const entryNames = lanes.map((lane) => reporter.getEntryReport(getLaneOwner(lane) as string).name);

  const reportProgress = (): void =>
    void Promise.try(() => onProgress?.(reporter.buildReport(false))).catch((error: unknown) =>
      dependencies.reportError('"onProgress"', error),
    );
  const progressTimer = setInterval(reportProgress, PROGRESS_INTERVAL_MS);
  try {
    await workUntilIdle(dependencies, runtime, [...lanes, ...entryNames.map(formatRecordLane)], isStopped);
  } finally {
    clearInterval(progressTimer);
  }
  for (const { name } of activeTasks) {
    const error = runtime.runners.sweeps.get(name)?.error;
    const reason = error ? `it is broken: ${error.message}` : runtime.reconciler.waitReasons.get(name);
    if (reason) reporter.getEntryReport(name).waiting = reason;
  }
  await pruneExpiredData(dependencies, isStopped);
  return reporter.buildReport(!isStopped());
}

/** A manual run bypasses windows in this process only, so this process must serve the sweep's queue. */
async function listSweepsToBypass(
  { config, startOptions, windowGate }: Runtime,
  tasks: RecurringTask[],
): Promise<string[]> {
  await windowGate.refreshWindows();
  return tasks.flatMap(({ name }) => {
    const sweep = config.entries.get(name)?.sweep;
    if (!sweep) return [];
    if (startOptions.queueSelector.servesQueue(getSweepQueueName(sweep))) return [name];
    if (!windowGate.isClosed(name)) return [];
    throw new DuesweepError(
      `run() cannot run "${name}" outside its window: this app was started without the queue "${getSweepQueueName(sweep)}". ` +
        `Use "duesweep run ${name}".`,
    );
  });
}

/** Resolves when no job that the runtime could run is ready, and none in `awaitedLanes` is in progress. */
export async function workUntilIdle(
  { claimStore, notifier, appDatabase, inserter, settings }: IdleCheckDependencies,
  runtime: Runtime,
  awaitedLanes: string[],
  isStopped = (): boolean => runtime.stopped,
): Promise<void> {
  const { worker, heartbeat, reconciler, runners, dispatcher, relay, windowGate } = runtime;
  const checkIdle = async (): Promise<boolean> => {
    const initialStartedCount = worker.executor.startedCount;
    if (!worker.isIdle || heartbeat.hasExpiredPeers) return false;
    await windowGate.refreshWindows();
    const openLanes = [...runners.lanes].filter((lane) => !windowGate.isLaneClosed(lane));
    if (reconciler.waitReasons.size > 0 || openLanes.some((lane) => !runners.isLaneEnabled(lane)))
      await reconciler.reconcile();
    // The jobs that a deletion has deferred are work of this run, if its period has ended.
    await finalizeDeletions(
      { appDatabase, inserter, jobs: settings.jobs },
      { waitsForLocked: true, isStopped: () => runtime.stopped },
    );
    while (await relay?.relayBatch());
    await dispatcher.dispatchAll();
    const pendingLanes = await claimStore.listLanesWithPendingWork(runners, awaitedLanes);
    if (pendingLanes.some((lane) => runners.isLaneEnabled(lane))) {
      notifier.emitLocal("pending_work_found");
      return false;
    }
    // A job that ran in the meantime may have made others ready.
    return worker.isIdle && worker.executor.startedCount === initialStartedCount;
  };
  let delayMs = MIN_POLL_INTERVAL_MS;
  while (!isStopped() && !(await checkIdle())) {
    await sleep(delayMs);
    delayMs = Math.min(delayMs * 1.5, MAX_POLL_INTERVAL_MS);
  }
}
