import type { CompiledConfig, CompiledEntry } from "../entries/compile-entries.ts";
import { EXPIRED, SUCCEEDED } from "../queue/attempt-result.ts";
import { DEFAULT_LANE, formatRecordLane, formatRunLane, isRoutedByJobName } from "../queue/lanes.ts";
import { MaskingPolicy } from "../queue/masking-policy.ts";
import { RetryPolicy } from "../queue/retry-policy.ts";
import type { JobContextDependencies } from "../queue/worker/job-context.ts";
import { createJobRunner, type Runner, type RunnerRegistry } from "../queue/worker/runner.ts";
import { CompiledSweepCache } from "../sweeps/compiled-sweep-cache.ts";
import { createTablePassRunner } from "../sweeps/pass/pass.ts";
import { createRecordRunner } from "../sweeps/record/record-runner.ts";
import { createSchemaPassRunner } from "../sweeps/schemas/schema-pass.ts";
import { createSchemaRecordRunner } from "../sweeps/schemas/schema-record-runner.ts";
import type { SweepContext } from "../sweeps/sweep-context.ts";
import type { ReplicationThrottle } from "./replication-throttle.ts";
import type { AnyJob } from "./settings.ts";
import type { WindowGate } from "./window-gate.ts";

export interface RunnerRegistryDependencies {
  jobContextDependencies: JobContextDependencies;
  sweepContext: SweepContext;
  windowGate: WindowGate;
  throttle: ReplicationThrottle;
  pruneExpiredData(isStopped: () => boolean): Promise<void>;
  /** Called with each sweep of a new configuration, and after each recompilation. */
  onSweepCompiled(sweepCache: CompiledSweepCache): void;
}

/** The runners of the app's jobs, and of the lanes of this process's entries. */
export class AppRunnerRegistry implements RunnerRegistry {
  readonly jobNames: string[];
  lanes = new Set<string>();
  sweeps = new Map<string, CompiledSweepCache>();
  readonly #dependencies: RunnerRegistryDependencies;
  readonly #sweepContext: SweepContext;
  readonly #runnersByJobName = new Map<string, Runner>();
  readonly #scheduledRunnersByJobName = new Map<string, Runner>();
  #runnersByLane = new Map<string, { runner: Runner; canRun(): boolean }>();
  readonly #maskingPolicy = new MaskingPolicy();
  #entrySecrets: readonly string[] = [];

  constructor(dependencies: RunnerRegistryDependencies, jobs: Iterable<AnyJob>) {
    const { sweepContext, windowGate, jobContextDependencies } = dependencies;
    this.#dependencies = dependencies;
    this.#sweepContext = {
      ...sweepContext,
      recordProcessor: dependencies.throttle.wrapRecordProcessor(
        windowGate.wrapRecordProcessor(sweepContext.recordProcessor),
      ),
    };
    for (const job of jobs) {
      this.#maskingPolicy.addJobs([job]);
      if (job.kind !== "job") continue;
      const runner = this.#withEntrySecrets(createJobRunner(job, jobContextDependencies));
      this.#runnersByJobName.set(job.name, runner);
      this.#scheduledRunnersByJobName.set(job.name, toScheduledRunner(runner, 1));
    }
    this.jobNames = [...this.#runnersByJobName.keys()];
  }

  setConfig(config: CompiledConfig): void {
    this.#dependencies.windowGate.setConfig(config);
    const entries = config.entries.values().map(({ entry }) => entry);
    this.#entrySecrets = this.#maskingPolicy.addEntries(entries).entrySecrets;
    this.#runnersByLane = new Map();
    this.sweeps = new Map();
    for (const compiledEntry of config.entries.values()) this.#addEntry(compiledEntry);
    this.lanes = new Set(this.#runnersByLane.keys());
  }

  servesLane(lane: string): boolean {
    const { throttle, sweepContext } = this.#dependencies;
    return (
      this.isLaneEnabled(lane) && !throttle.isLanePaused(lane) && !sweepContext.lockGate.isLaneBlocked(lane)
    );
  }

  /** False for an entry that is absent or broken, whose rules conflict, or that waits for a rename or its window. */
  isLaneEnabled(lane: string): boolean {
    if (isRoutedByJobName(lane)) return true;
    return (
      !this.#dependencies.windowGate.isLaneClosed(lane) && (this.#runnersByLane.get(lane)?.canRun() ?? false)
    );
  }

  findRunner(lane: string, name: string): Runner | undefined {
    if (lane === DEFAULT_LANE) return this.#runnersByJobName.get(name);
    return (
      this.#runnersByLane.get(lane)?.runner ??
      (isRoutedByJobName(lane) ? this.#scheduledRunnersByJobName.get(name) : undefined)
    );
  }

  /** A job's error may repeat an entry's secret, and a span or a truncated text cannot be masked when it is read. */
  #withEntrySecrets(runner: Runner): Runner {
    const perform: Runner["perform"] = (attempt) => {
      if (this.#entrySecrets.length > 0) attempt.job.entrySecrets = this.#entrySecrets;
      return runner.perform(attempt);
    };
    return { ...runner, perform };
  }

  #addEntry(compiledEntry: CompiledEntry): void {
    const { entry, task, sweep } = compiledEntry;
    const { reconciler } = this.#sweepContext;
    if (sweep) {
      const { onSweepCompiled } = this.#dependencies;
      const sweepCache = new CompiledSweepCache(this.#sweepContext.appDatabase, sweep, () => {
        // A reload may have replaced this cache during its compilation.
        if (this.sweeps.get(entry.name) === sweepCache) onSweepCompiled(sweepCache);
      });
      const hasSchemas = sweep.entry.sweep.schemas !== undefined;
      this.sweeps.set(entry.name, sweepCache);
      onSweepCompiled(sweepCache);
      this.#runnersByLane.set(formatRunLane(entry.name), {
        runner: toScheduledRunner(
          this.#dependencies.windowGate.wrapPassRunner(
            entry.name,
            this.#withEntrySecrets(
              (hasSchemas ? createSchemaPassRunner : createTablePassRunner)(this.#sweepContext, sweepCache),
            ),
          ),
          1,
        ),
        canRun: () => !sweepCache.error && reconciler.isAgreed(sweep),
      });
      this.#runnersByLane.set(formatRecordLane(entry.name), {
        runner: this.#withEntrySecrets(
          (hasSchemas ? createSchemaRecordRunner : createRecordRunner)(this.#sweepContext, sweepCache),
        ),
        canRun: () => !sweepCache.error && reconciler.isInForce(sweep),
      });
      return;
    }
    const runner = compiledEntry.job
      ? (this.#runnersByJobName.get(compiledEntry.job.name) as Runner)
      : createPruneRunner(this.#dependencies);
    const scheduledRunner = toScheduledRunner(runner, entry.concurrency ?? 1);
    // A run that was enqueued before the entry changed gets the current arguments, which match the current job.
    const args = task.run(new Date()).items[0]?.args as string;
    const perform: Runner["perform"] = (attempt) => {
      attempt.job.args = args;
      return scheduledRunner.perform(attempt);
    };
    this.#runnersByLane.set(formatRunLane(entry.name), {
      runner: { ...scheduledRunner, perform },
      canRun: () => reconciler.isRegistered(entry.name),
    });
  }
}

/** A tick's expiry applies only to its first start: a run that started in time may retry and resume. */
function toScheduledRunner(runner: Runner, concurrency: number): Runner {
  const perform: Runner["perform"] = async (attempt) => {
    const { optionalFields } = attempt.job;
    if (
      optionalFields?.expired &&
      !(optionalFields.attempts ?? optionalFields.progress ?? optionalFields.crashes)
    )
      return EXPIRED;
    if (optionalFields) optionalFields.expired = false;
    return runner.perform(attempt);
  };
  return { ...runner, perform, concurrency: runner.concurrency ?? { count: concurrency } };
}

function createPruneRunner({ pruneExpiredData }: RunnerRegistryDependencies): Runner {
  const perform: Runner["perform"] = async ({ controller }) => {
    await controller.runWithTimeout(() => pruneExpiredData(() => controller.signal.aborted));
    return SUCCEEDED;
  };
  return { perform, retries: new RetryPolicy("pruning", {}) };
}
