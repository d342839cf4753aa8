import type { AppContext } from "../../app/app-context.ts";
import { createDuesweep, type Duesweep } from "../../app/create-duesweep.ts";
import { getInternals, type Internals } from "../../app/internals.ts";
import { embedded } from "../../database/embedded/config.ts";
import type { InterceptablePool } from "../../database/interceptable-pool.ts";
import { ConfigError, DuesweepError } from "../../errors.ts";
import { AppRedirect } from "./app-redirect.ts";
import { rewriteEntryClockCalls } from "./clock-functions.ts";
import {
  createTransactionValidator,
  validateNoLiveProcesses,
  validateSeparateDatabase,
} from "./database-isolation.ts";
import { Drainer } from "./drainer.ts";
import { type RequestedExtensions, validateServerExtensions } from "./extensions.ts";
import { TestClock } from "./test-clock.ts";
import { createTestDatabase } from "./test-database.ts";

/** A copy of the real app, with another database and a clock of its own. */
export interface Sandbox {
  app: Duesweep;
  appContext: AppContext;
  /** The pool behind `app.db`. */
  dbPool: InterceptablePool;
  clock: TestClock;
  drainer: Drainer;
  /** Runs `callback` with the real app redirected to this sandbox. Rejects while another operation is running. */
  runOperation<Result>(operationName: string, callback: () => Promise<Result>): Promise<Result>;
  close(): Promise<void>;
}

export async function openSandbox(
  realApp: Internals,
  extensions: RequestedExtensions,
  databaseOption: unknown = embedded(),
): Promise<Sandbox> {
  validateNotRunning(realApp);
  await validateSeparateDatabase(databaseOption, realApp.appContext.options);
  const { queueDatabase: _, logger = false, ...options } = realApp.appContext.options;
  const jobs = [...realApp.appContext.settings.jobs.values()];
  const testDatabase = createTestDatabase(databaseOption, realApp.appContext.appDatabase, extensions);
  const app = createDuesweep({ ...options, database: testDatabase.option, jobs, logger, migrate: true });
  const internals = getInternals(app);
  const { appContext } = internals;
  const database = appContext.appDatabase;
  // Either the embedded pool or the one that `createTestDatabase` created.
  const dbPool = database.dbPool as InterceptablePool;
  const pools = [...new Set([dbPool, ...database.ownedPools])];
  const clock = new TestClock(database.longRunningPool, pools);
  const disconnect = async (): Promise<void> => {
    await app.stop();
    for (const pool of pools) pool.connectInterceptor = rejectAsClosed;
    await database.disconnect({ force: true });
    await testDatabase.close();
  };
  let openedAt: Date;
  try {
    await appContext.waitUntilReady();
    if (!database.isEmbedded) {
      await validateNoLiveProcesses(appContext.processStore);
      await validateServerExtensions(database.longRunningPool, extensions);
    }
    await clock.installFunctions();
    appContext.hooks.rewriteEntry = rewriteEntryClockCalls;
    appContext.hooks.validateTransaction = await createTransactionValidator(database);
    openedAt = await clock.getTime();
    // A start() that was not awaited may have completed since the first check.
    validateNotRunning(realApp);
  } catch (error) {
    await disconnect();
    throw error;
  }

  const drainer = new Drainer(appContext, openedAt);
  const redirect = AppRedirect.forApp(realApp);
  redirect.addTarget(internals);
  let runningOperationName: string | undefined;
  let closePromise: Promise<void> | undefined;
  return {
    app,
    appContext,
    dbPool,
    clock,
    drainer,
    async runOperation(operationName, callback) {
      if (runningOperationName) {
        throw new DuesweepError(
          `${operationName} was called while ${runningOperationName} is in progress. Await that first.`,
        );
      }
      runningOperationName = operationName;
      try {
        return await redirect.runWithTarget(internals, callback);
      } finally {
        runningOperationName = undefined;
      }
    },
    close() {
      closePromise ??= drainer
        .stop()
        .then(disconnect)
        .finally(() => redirect.removeTarget(internals));
      return closePromise;
    },
  };
}

function validateNotRunning({ lifecycle }: Internals): void {
  if (!lifecycle.runtime) return;
  throw new ConfigError("testApp() was given an app that is running. Omit start(), or call stop() first.");
}

function rejectAsClosed(): Promise<never> {
  return Promise.reject(new DuesweepError("This test app has been closed."));
}
