import { compileEntriesForRun, compileEntriesForStart } from "../entries/compile-entries.ts";
import { buildProcessMetadata } from "../entries/process-metadata.ts";
import { DuesweepError } from "../errors.ts";
import type { ShutdownTimeouts } from "../queue/worker/worker.ts";
import { runInRootContext } from "../util/async-context.ts";
import { Mutex } from "../util/mutex.ts";
import { isRecord, validateOptionKeys } from "../util/validation.ts";
import type { AppContext } from "./app-context.ts";
import { replaceEarlierCopies, unregisterStartedApp } from "./hot-reload.ts";
import { RunDeadline } from "./run-deadline.ts";
import { type RunOptions, runTasks, selectTasks, validateNoRuleConflicts } from "./run-once.ts";
import { buildUnstartedReport, type RunReport, RunReporter } from "./run-report.ts";
import { Runtime } from "./runtime.ts";
import { parseStartOptions, type StartOptions } from "./start-options.ts";

/** Starts, runs, reloads and stops one app, one operation at a time. */
export class Lifecycle {
  /** Set from `start` until `stop`, or for the duration of a `run`. */
  runtime: Runtime | undefined;
  /** A hook of `duesweep/testing`. Returns the lifecycle that receives the calls of this one, if there is one. */
  getRedirectTarget: (() => Lifecycle | undefined) | undefined;
  readonly #appContext: AppContext;
  readonly #mutex = new Mutex();
  #stopPromise: Promise<boolean> | undefined;
  #stopRequestCount = 0;

  constructor(appContext: AppContext) {
    this.#appContext = appContext;
  }

  start(options: StartOptions = {}): Promise<void> {
    const target = this.getRedirectTarget?.();
    if (target) return target.start(options);
    return runInRootContext(() => this.#runInAsyncContext(() => this.#start(options)));
  }

  run(names: readonly string[] | string | RunOptions = [], options: RunOptions = {}): Promise<RunReport> {
    if (isRunOptions(names)) return this.run([], names);
    const target = this.getRedirectTarget?.();
    return target ? target.run(names, options) : this.#runInAsyncContext(() => this.#run(names, options));
  }

  /** Rejects an invalid recurring.yml, and then keeps the old rules running. */
  reload(): Promise<void> {
    return (
      this.getRedirectTarget?.()?.reload() ??
      runInRootContext(() => this.#runInAsyncContext(() => this.#reload()))
    );
  }

  stop(): Promise<void> {
    return this.getRedirectTarget?.()?.stop() ?? this.#stop();
  }

  async #start(options: StartOptions): Promise<void> {
    const startOptions = parseStartOptions(options);
    // Registers this copy synchronously, so that of several concurrent calls the last one wins.
    const copiesStopped = replaceEarlierCopies(this.#appContext, startOptions, () => this.stop());
    await this.#mutex.runExclusive(async () => {
      await copiesStopped;
      if (this.runtime) return;
      const config = await compileEntriesForStart(this.#appContext);
      await this.#appContext.waitUntilReady();
      const runtime = new Runtime(this.#appContext, config, startOptions);
      await runtime.start();
      this.runtime = runtime;
    });
  }

  #reload(): Promise<void> {
    return this.#mutex.runExclusive(async () => {
      const config = await compileEntriesForStart(this.#appContext);
      await this.runtime?.applyConfig(config);
    });
  }

  async #run(names: readonly string[] | string, options: RunOptions): Promise<RunReport> {
    validateOptionKeys("run()", options, ["due", "concurrency", "timeout", "signal", "onProgress"]);
    using deadline = new RunDeadline(options);
    const startOptions = parseStartOptions({ concurrency: options.concurrency, scheduler: false });
    const initialStopRequestCount = this.#stopRequestCount;
    if (options.signal?.aborted) return buildUnstartedReport();
    // Until it has a runtime, the run waits for an earlier one or for the database, and has nothing to stop.
    const expiredBeforeStart = Promise.withResolvers<RunReport>();
    deadline.onExpired = () => expiredBeforeStart.resolve(buildUnstartedReport());
    const finished = this.#mutex.runExclusive<RunReport>(async () => {
      const appContext = this.#appContext;
      const startedRuntime = this.runtime;
      if (startedRuntime && !startedRuntime.startOptions.worker)
        throw new DuesweepError('run() needs a worker, and this app was started with "worker: false".');
      const config = startedRuntime?.config ?? (await compileEntriesForRun(appContext));
      const tasks = selectTasks(config, [names].flat(), options);
      await appContext.waitUntilReady();
      if (!startedRuntime)
        await validateNoRuleConflicts(appContext, buildProcessMetadata(appContext, config, startOptions));
      if (deadline.shutdownTimeouts) return buildUnstartedReport();
      deadline.onExpired = undefined;

      const runtime = startedRuntime ?? new Runtime(appContext, config, startOptions);
      const reporter = new RunReporter(appContext.events);
      try {
        if (!startedRuntime) await runtime.start();
        this.runtime = runtime;
        // A started app keeps working after the deadline, and only this call ends.
        if (!startedRuntime) deadline.onExpired = () => void this.#stopRuntime(deadline.shutdownTimeouts);
        const isStopped = (): boolean =>
          this.#stopRequestCount !== initialStopRequestCount || deadline.shutdownTimeouts !== undefined;
        if (!isStopped()) {
          const report = await runTasks(appContext, runtime, reporter, tasks, options, isStopped);
          if (!isStopped()) return report;
        }
        if (runtime.stopped) await this.#stopRuntime();
        return { ...reporter.buildReport(false), stoppedEarly: true };
      } finally {
        if (!startedRuntime) await this.#stopRuntime(deadline.shutdownTimeouts);
        reporter.close();
      }
    });
    return await Promise.race([finished, expiredBeforeStart.promise]);
  }

  /** Stops the runtime before it acquires the mutex, which a `run` holds until it is interrupted. */
  async #stop(): Promise<void> {
    this.#stopRequestCount++;
    unregisterStartedApp(this.#appContext);
    const pendingStop = this.#stopRuntime();
    await this.#mutex.runExclusive(async () => {
      const stoppedCleanly = (await pendingStop) && (await this.#stopRuntime());
      if (stoppedCleanly) await this.#appContext.inserter.waitUntilIdle();
      await this.#appContext.jobWaiter.stop();
      for (const database of this.#appContext.databases)
        await database.disconnect({ force: !stoppedCleanly });
    });
  }

  /** Returns whether the runtime stopped cleanly. */
  async #stopRuntime(timeouts?: ShutdownTimeouts): Promise<boolean> {
    this.#stopPromise ??= this.runtime?.stop(timeouts).finally(() => {
      this.runtime = undefined;
      this.#stopPromise = undefined;
    });
    return (await this.#stopPromise) ?? true;
  }

  #runInAsyncContext<Result>(callback: () => Promise<Result>): Promise<Result> {
    return this.#appContext.hooks.runInAsyncContext?.(callback) ?? callback();
  }
}

function isRunOptions(value: readonly string[] | string | RunOptions): value is RunOptions {
  return isRecord(value);
}
