import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { getInternals } from "../../src/app/internals.ts";
import { createDuesweep, type Duesweep, type DuesweepOptions, type Logger } from "../../src/index.ts";
import { distributeSweptTables } from "./citus-database.ts";
import { createTempDirectory, stopAfterTest } from "./fixtures.ts";

export interface LogLine {
  level: string;
  message: string;
  [field: string]: unknown;
}

export interface TestApp extends Duesweep {
  logs: LogLine[];
  /** Replaces recurring.yml. It takes effect at the next `start`, `run` or `reload`. */
  writeRecurringFile(yaml: string): Promise<void>;
}

/** The reads that return a partial result after `timeLimit`, each with the index of its `options` argument. */
const OPTIONS_INDEX_BY_READ = {
  status: 0,
  metrics: 0,
  runningJobs: 0,
  plan: 1,
  forecast: 1,
  failures: 1,
  jobs: 1,
  jobCounts: 1,
  why: 2,
};
// A dashboard page waits for a locked table twice, and must still render within ten seconds.
const READ_TIME_LIMIT = "2 seconds";

/** Creates an app that is stopped after the current test. Without `yaml` it has no entries. */
export async function createApp({ yaml, ...options }: DuesweepOptions & { yaml?: string }): Promise<TestApp> {
  const path = yaml === undefined ? false : join(await createTempDirectory(), "recurring.yml");
  const writeRecurringFile = async (text: string): Promise<void> => {
    await distributeSweptTables(options.database, text);
    await writeFile(path as string, text);
  };
  if (yaml !== undefined) await writeRecurringFile(yaml);

  const logs: LogLine[] = [];
  const createLogMethod =
    (level: string): Logger["info"] =>
    (message, fields) =>
      logs.push({ level, message, ...fields });
  const logger = {
    debug: createLogMethod("debug"),
    info: createLogMethod("info"),
    warn: createLogMethod("warn"),
    error: createLogMethod("error"),
  };
  const app = stopAfterTest(createDuesweep({ recurring: path, logger, ...options }));
  // The embedded database has a longer default.
  if (!getInternals(app).appContext.appDatabase.isEmbedded) extendDefaultTimeLimit(app);
  return Object.assign(app, { logs, writeRecurringFile });
}

/** Under the default of 500 ms, whether a read has gaps would depend on the machine's load. */
function extendDefaultTimeLimit(app: Duesweep): void {
  const reads = app as unknown as Record<string, (...args: unknown[]) => Promise<unknown>>;
  for (const [name, optionsIndex] of Object.entries(OPTIONS_INDEX_BY_READ)) {
    const read = reads[name] as (typeof reads)[string];
    reads[name] = (...args) => {
      const { [optionsIndex]: options = {} } = args;
      // Invalid options reach the app unchanged.
      if (options?.constructor === Object) args[optionsIndex] = { timeLimit: READ_TIME_LIMIT, ...options };
      return read(...args);
    };
  }
}

/** Creates a promise that the test resolves with `open`, to block a handler at a known point. */
export function createLatch(): { opened: Promise<void>; open(): void } {
  const { promise: opened, resolve: open } = Promise.withResolvers<void>();
  return { opened, open };
}
