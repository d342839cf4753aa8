import { describe, expect, test } from "vitest";
import { getInternals } from "../../src/app/internals.ts";
import { createPruner } from "../../src/app/pruner.ts";
import { Runtime } from "../../src/app/runtime.ts";
import { createScheduleReconciler } from "../../src/app/schedule-reconciler.ts";
import { parseStartOptions } from "../../src/app/start-options.ts";
import { compileEntries } from "../../src/entries/compile-entries.ts";
import { job } from "../../src/index.ts";
import { PollingLoop } from "../../src/util/polling-loop.ts";
import { createApp, createLatch } from "../support/app.ts";
import { createDatabase } from "../support/database.ts";
import { collectEvents } from "../support/observe.ts";
import { queryOnce } from "../support/query.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";

const noopJob = job("work", () => {});

/** Calls `start` and `stop` in every order that a service must tolerate, and leaves it stopped. */
async function exerciseStartAndStop(service) {
  await service.stop();
  await Promise.all([service.start(), service.start()]);
  await Promise.all([service.stop(), service.stop()]);
  await service.stop();
  await service.start();
  await Promise.all([service.stop(), service.start()]);
  await Promise.all([service.start(), service.stop(), service.start(), service.stop()]);
}

describe("PollingLoop", () => {
  test("never runs two iterations concurrently, and none after stop", async () => {
    const counts = { running: 0, maxRunning: 0, iterations: 0 };
    const loop = new PollingLoop(async () => {
      counts.iterations++;
      counts.maxRunning = Math.max(counts.maxRunning, ++counts.running);
      await new Promise(setImmediate);
      counts.running--;
      return 0;
    }, expect.unreachable);
    await exerciseStartAndStop(loop);
    const { iterations } = counts;
    loop.wake();
    await new Promise(setImmediate);
    expect(counts).toEqual({ running: 0, maxRunning: 1, iterations });
  });

  test("reports a failed iteration and continues", async () => {
    const reportedErrors = [];
    const loop = new PollingLoop(
      () => Promise.reject("No."),
      (error) => reportedErrors.push(error),
    );
    loop.start();
    await waitUntil(() => reportedErrors.length >= 2);
    await loop.stop();
    expect(reportedErrors.slice(0, 2)).toEqual(["No.", "No."]);
  });
});

describeIfAvailable("postgres", "the lifecycle", () => {
  async function setUp() {
    const [database, queueDatabase] = [await createDatabase(), await createDatabase()];
    const app = await createApp({
      database: database.url,
      queueDatabase: queueDatabase.url,
      jobs: [noopJob],
      yaml: "{}",
    });
    return { app, database, queueDatabase, errors: collectEvents("error", app) };
  }

  test("each service tolerates any order of start and stop, and works afterwards", async () => {
    const { app, errors } = await setUp();
    const { appContext } = getInternals(app);
    await app.migrate();
    const runtime = new Runtime(appContext, await compileEntries(appContext), parseStartOptions({}));
    const { reconciler, scheduler, dispatcher, relay, worker } = runtime;
    for (const service of [
      appContext.notifier,
      reconciler,
      scheduler,
      dispatcher,
      relay,
      createPruner(appContext, appContext.settings.history),
      createScheduleReconciler(appContext, () => []),
      worker,
    ]) {
      await exerciseStartAndStop(service);
    }

    const finishedEvents = collectEvents("job:finished", app);
    await runtime.start();
    await app.db.transaction((tx) => app.enqueue(noopJob, undefined, { tx, delay: "1 ms" }));
    await waitUntil(() => finishedEvents.length === 1).finally(() => runtime.stop());
    expect(errors).toEqual([]);
  });

  test("the app tolerates any order of start and stop, and leaves no process row or open connection", async () => {
    const { app, database, queueDatabase, errors } = await setUp();
    await exerciseStartAndStop(app);
    expect(await queueDatabase.query("select from duesweep.processes")).toEqual([]);
    const listOpenConnections =
      "select from pg_stat_activity where datname = current_database() and application_name <> ''";
    for (const testDatabase of [database, queueDatabase])
      await expect.poll(() => testDatabase.query(listOpenConnections)).toEqual([]);

    await app.enqueue(noopJob);
    expect((await app.run()).jobs.done).toBe(1);
    expect(errors).toEqual([]);
  });

  test("stop interrupts a run, whose report is not ok", async () => {
    const entered = createLatch();
    const release = createLatch();
    const slowJob = job("slow", () => {
      entered.open();
      return release.opened;
    });
    const app = await createApp({ database: (await createDatabase()).url, jobs: [slowJob] });
    await app.enqueueMany(slowJob, [1, 2]);
    const report = app.run([], { concurrency: 1 });
    await entered.opened;
    const stopped = app.stop();
    release.open();
    await stopped;
    expect(await report).toMatchObject({ ok: false, jobs: { done: 1 } });
  });

  test("a start that cannot connect names the address, and can be retried", async () => {
    const database = await createDatabase();
    const app = await createApp({ database: database.url });
    await queryOnce(database.adminUrl, `alter role ${database.name} nologin`);
    await expect(app.start()).rejects.toThrow(/^Cannot connect to the database at .*duesweep_test/);
    await queryOnce(database.adminUrl, `alter role ${database.name} login`);
    await app.start();
    expect(await database.query("select from duesweep.processes")).toHaveLength(1);
  });
});
