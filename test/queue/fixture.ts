import type pg from "pg";
import { expect } from "vitest";
import type { DuesweepOptions, StartOptions } from "../../src/index.ts";
import { createApp, type TestApp } from "../support/app.ts";
import { createDatabase, type TestDatabase } from "../support/database.ts";
import { waitForLockWaiter } from "../support/observe.ts";

type AppOptions = Partial<DuesweepOptions> & { yaml?: string };

export interface QueueFixture {
  app: TestApp;
  database: TestDatabase;
  /** Creates an app that shares only the database with `app`. */
  createSecondApp(overrides?: AppOptions): Promise<TestApp>;
  /** Returns the rows of the `jobs` view, ordered by id. */
  listJobs(): Promise<pg.QueryResultRow[]>;
  /** Returns each job's state, or its outcome once it has finished. */
  listStates(): Promise<string[]>;
  waitForStates(...expected: string[]): Promise<void>;
  /** Waits until every job has finished. */
  waitUntilDrained(): Promise<void>;
  waitForLockWaiter(): Promise<void>;
  beginTransaction(): Promise<pg.Client>;
  /** Reassigns the running jobs to a process whose lease has expired, so that they are rescued. */
  simulateCrash(): Promise<unknown>;
}

export const FAST_START_OPTIONS: StartOptions = { pollingInterval: "20 ms", gracePeriod: "100 ms" };

/** Creates a migrated app on an empty database. */
export async function createQueue(
  jobs: DuesweepOptions["jobs"],
  options: AppOptions = {},
): Promise<QueueFixture> {
  const database = await createDatabase();
  const createQueueApp = (overrides: AppOptions = {}) =>
    createApp({ database: database.url, jobs, ...options, ...overrides });
  const app = await createQueueApp();
  await app.migrate();

  const listJobs = () => database.query("select * from duesweep.jobs order by id");
  const listStates = async () => (await listJobs()).map(({ state, outcome }) => outcome ?? state);
  const countLiveJobs = async () => (await listJobs()).filter(({ state }) => state !== "finished").length;
  return {
    app,
    database,
    createSecondApp: createQueueApp,
    listJobs,
    listStates,
    waitForStates: (...expected) => expect.poll(listStates).toEqual(expected),
    waitUntilDrained: () => expect.poll(countLiveJobs).toBe(0),
    waitForLockWaiter: () => waitForLockWaiter(database),
    async beginTransaction() {
      const client = await database.connect();
      await client.query("begin");
      return client;
    },
    simulateCrash: () =>
      database.query(`
        with dead as (
          insert into duesweep.processes (host, pid, connection_name, heartbeat_at, lease, declaration)
          select host, 0, 'dead', '2000-01-01', lease, declaration from duesweep.processes limit 1 returning id)
        update duesweep.live_jobs set process_id = (select id from dead) where claim is not null;
        notify duesweep, '["roster"]'`),
  };
}

/** Rejects with the signal's reason, as a handler that supports cancellation does. */
export function waitForAbort(signal: AbortSignal): Promise<never> {
  return new Promise((_, reject) => {
    signal.throwIfAborted();
    signal.addEventListener("abort", () => reject(signal.reason));
  });
}

export function range(length: number): number[] {
  return Array.from({ length }, (_, index) => index);
}
