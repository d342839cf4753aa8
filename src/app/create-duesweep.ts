import type { Db } from "../database/driver/drizzle.ts";
import { createMonitoringApi } from "../monitoring/monitoring-api.ts";
import type { Reads } from "../monitoring/types.ts";
import type { Enqueuer } from "../queue/enqueue/enqueuer.ts";
import type { Enqueue, EnqueueMany, JobSpec } from "../queue/job.ts";
import type { WaitForJob } from "../queue/job-waiter.ts";
import type { BatchProgress } from "../queue/store/admin-store.ts";
import { type AdminApi, createAdminApi } from "./admin-api.ts";
import { AppContext, type DuesweepEvents } from "./app-context.ts";
import { addDynamicSchedule, removeDynamicSchedule, type ScheduleOptions } from "./dynamic-schedules.ts";
import { validateEventName } from "./event-names.ts";
import { INTERNALS, type Internals } from "./internals.ts";
import { runJobAction } from "./job-actions.ts";
import { Lifecycle } from "./lifecycle.ts";
import type { RunOptions } from "./run-once.ts";
import type { RunReport } from "./run-report.ts";
import type { DuesweepOptions } from "./settings.ts";
import type { StartOptions } from "./start-options.ts";

export interface Duesweep extends AdminApi, Reads {
  /** Drizzle on the app's database. */
  readonly db: Db;
  enqueue: Enqueue;
  /** All of the jobs are stored, or none. */
  enqueueMany: EnqueueMany;
  enqueueBatch: Enqueuer["enqueueBatch"];
  batch(id: string): Promise<BatchProgress | undefined>;
  /** Resolves with the job's stored result, or rejects with `JobFailedError`. The app need not be started. */
  waitForJob: WaitForJob;
  /** Adds or replaces a schedule at run time, and returns its next tick. */
  schedule(name: string, when: string, call: JobSpec, options?: ScheduleOptions): Promise<Date>;
  unschedule(name: string): Promise<boolean>;
  /** Starts the scheduler and a worker, and resolves once they are running. */
  start(options?: StartOptions): Promise<void>;
  /** Stops gracefully and closes the app's own connections. It can be started or used again. */
  stop(): Promise<void>;
  /** Reads recurring.yml again. An invalid file is refused, and leaves the old rules running. */
  reload(): Promise<void>;
  /** Runs one pass of every sweep, or the named entries, and works until no job is ready. */
  run(names?: readonly string[] | string, options?: RunOptions): Promise<RunReport>;
  run(options: RunOptions): Promise<RunReport>;
  /** Returns the names of the migrations that it applied. */
  migrate(): Promise<string[]>;
  /** Returns the function that removes the listener. */
  on<Name extends keyof DuesweepEvents>(
    event: Name,
    listener: (event: DuesweepEvents[Name]) => unknown,
  ): () => void;
}

/** Creates the app. It connects on first use, and never installs signal handlers or exits the process. */
export function createDuesweep(options: DuesweepOptions): Duesweep {
  const appContext = new AppContext(options);
  const lifecycle = new Lifecycle(appContext);
  const { enqueue, enqueueMany, enqueueBatch } = appContext.enqueuer;
  const app: Duesweep = {
    db: appContext.appDatabase.db,
    enqueue,
    enqueueMany,
    enqueueBatch,
    batch: async (id) => {
      await appContext.waitUntilReady();
      return appContext.adminStore.getBatchProgress(id);
    },
    waitForJob: (async (id, waitOptions) =>
      appContext.getEffectiveContext().jobWaiter.waitForJob(id, waitOptions)) as WaitForJob,
    schedule: (...args) => addDynamicSchedule(appContext, ...args),
    unschedule: (name) => removeDynamicSchedule(appContext, name),
    start: (startOptions) => lifecycle.start(startOptions),
    stop: () => lifecycle.stop(),
    reload: () => lifecycle.reload(),
    run: (names?: readonly string[] | string | RunOptions, runOptions?: RunOptions) =>
      lifecycle.run(names, runOptions),
    migrate: () => appContext.migrate(),
    on: (event, listener) => appContext.events.on(validateEventName(event), listener),
    ...createAdminApi(appContext),
    ...createMonitoringApi(appContext, () => lifecycle.runtime),
  };
  const internals: Internals = {
    appContext,
    lifecycle,
    isMasked: false,
    runRead: (read) => read(),
    runJobAction: (action, filter) => runJobAction(appContext, action, filter),
  };
  return Object.defineProperty(app, INTERNALS, { value: internals });
}
