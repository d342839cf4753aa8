import { expect, test } from "vitest";
import { job } from "../../src/index.ts";
import { createLatch } from "../support/app.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { createQueue, FAST_START_OPTIONS, range, waitForAbort } from "./fixture.ts";

const debounce = "key";

/** Starts a job with the argument 1. Its handler blocks until `finish` is called, and then runs `onResume`. */
async function startDebouncedJob({
  onResume = () => {},
  options = {},
  firstOptions = { debounce },
  queues,
} = {}) {
  const latch = createLatch();
  const received = [];
  const index = job(
    "index",
    async (version, context) => {
      await context.step("note", () => received.push(version));
      if (version === 1) await latch.opened.then(() => onResume(context));
    },
    options,
  );
  const queue = await createQueue([index]);
  await queue.app.enqueue(index, 1, firstOptions);
  await queue.app.start({ ...FAST_START_OPTIONS, queues });
  await waitUntil(
    async () =>
      (await queue.database.query("select from duesweep.live_jobs where progress is not null")).length,
  );
  return { ...queue, index, received, finish: latch.open };
}

describeIfAvailable("postgres", "debounced jobs", () => {
  test("take the latest arguments and the latest delay", async () => {
    const index = job("index", (_) => {});
    const { app, listJobs, waitForStates } = await createQueue([index]);
    const results = await app.enqueueMany(index, [1, 2], { debounce });
    results.push(await app.enqueue(index, 3, { debounce, delay: "1 hour" }));
    expect(results.map(({ isNew }) => isNew)).toEqual([true, false, false]);
    expect(await listJobs()).toMatchObject([{ id: results[0].id, args: 3, state: "scheduled" }]);

    await app.start({ pollingInterval: "1 hour" });
    await app.enqueue(index, 0);
    await waitForStates("scheduled", "succeeded");
    await app.enqueue(index, 4, { debounce });
    await expect.poll(listJobs).toMatchObject([{ args: 4, outcome: "succeeded" }, {}]);
  });

  test.each([
    ["succeeds", () => {}],
    ["fails", () => Promise.reject(new Error("Down."))],
  ])("run once more, from the first step, if enqueued during a run that %s", async (_, onResume) => {
    const { app, index, received, finish, waitForStates } = await startDebouncedJob({
      onResume,
      options: { attempts: 1 },
    });
    await app.enqueue(index, 2, { debounce });
    await app.enqueue(index, 3, { debounce });
    expect(received).toEqual([1]);
    finish();
    await waitForStates("succeeded");
    expect(received).toEqual([1, 3]);
  });

  test("run once more, from the first step, if enqueued during a run that crashes", async () => {
    const calls = [];
    const { app, index, received, simulateCrash, waitUntilDrained } = await startDebouncedJob();
    app.on("job:started", ({ job }) => calls.push(job.args));
    await app.enqueue(index, 2, { debounce });
    await simulateCrash();
    await waitUntilDrained();
    expect({ calls, received }).toEqual({ calls: [2], received: [1, 2] });
  });

  test("keep a request whose transaction is still open when the run finishes", async () => {
    const { app, index, received, finish, beginTransaction, waitUntilDrained, waitForStates } =
      await startDebouncedJob();
    const tx = await beginTransaction();
    await app.enqueue(index, 2, { debounce, tx });
    finish();
    await app.enqueue(index, 100);
    // Results are stored in order, so the first job's has met the lock by now.
    await waitForStates("running", "succeeded");
    expect(received).toEqual([1, 100]);

    await tx.query("commit");
    await waitUntilDrained();
    expect(received).toEqual([1, 100, 2]);
  });

  test("keep a request that conflicts with a running unique job with the same key", async () => {
    const { app, index, received, finish, waitUntilDrained } = await startDebouncedJob({
      firstOptions: { unique: debounce },
    });
    await app.enqueue(index, 2, { debounce });
    finish();
    await waitUntilDrained();
    expect(received).toEqual([1, 2]);
  });

  test("drop a request made before a cancel, and keep one made after", async () => {
    const { app, index, received, finish, waitForStates } = await startDebouncedJob({
      onResume: ({ signal }) => waitForAbort(signal),
    });
    await app.enqueue(index, 2, { debounce });
    await app.cancel({ name: "index" });
    finish();
    await waitForStates("cancelled");
    await app.enqueue(index, 3, { debounce });
    await waitForStates("cancelled", "succeeded");
    expect(received).toEqual([1, 3]);
  });

  test("wait under the concurrency key of their latest arguments", async () => {
    const concurrency = { limit: 1, key: (version) => (version === 1 ? "old" : "new") };
    const { app, database, index, received, finish, waitForStates } = await startDebouncedJob({
      options: { concurrency },
      queues: ["default"],
    });
    await app.enqueue(index, 100, { queue: "unserved" });
    await waitForStates("running", "ready");
    await app.enqueue(index, 2, { debounce });
    finish();

    const countSlotKeys = () =>
      database.query("select count(distinct slot_key)::integer from duesweep.live_jobs");
    await expect.poll(countSlotKeys).toEqual([{ count: 1 }]);
    await waitForStates("blocked", "ready");
    await app.stop();
    await app.start(FAST_START_OPTIONS);
    await expect.poll(() => received).toEqual([1, 100, 2]);
  });

  test("never overlap, and always finish with the last request, under continuous enqueues", async () => {
    const lastVersions = new Map();
    const running = new Set();
    let overlapCount = 0;
    const index = job("index", async ({ key, version }) => {
      if (running.has(key)) overlapCount++;
      running.add(key);
      await new Promise(setImmediate);
      lastVersions.set(key, version);
      running.delete(key);
    });
    const { app, createSecondApp, waitUntilDrained } = await createQueue([index]);
    for (const worker of [app, await createSecondApp()]) await worker.start(FAST_START_OPTIONS);
    const keys = ["a", "b", "c"];
    await Promise.all(
      keys.map(async (key) => {
        for (const version of range(60)) await app.enqueue(index, { key, version }, { debounce: key });
      }),
    );
    await waitUntilDrained();
    expect({ overlapCount, lastVersions }).toEqual({
      overlapCount: 0,
      lastVersions: new Map(keys.map((key) => [key, 59])),
    });
  });
});
