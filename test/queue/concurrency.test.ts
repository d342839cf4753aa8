import { setTimeout as sleep } from "node:timers/promises";
import { expect, test } from "vitest";
import { job, snooze } from "../../src/index.ts";
import { createLatch } from "../support/app.ts";
import { collectEvents } from "../support/observe.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { createQueue, FAST_START_OPTIONS, range, waitForAbort } from "./fixture.ts";

const ONE_PER_KEY = { limit: 1, key: (key) => key };

describeIfAvailable("postgres", "concurrency limits", () => {
  test("apply to each key across processes and across a group, through retries", async () => {
    const running = { a: 0, b: 0 };
    const maxRunning = { a: 0, b: 0 };
    const work = async (key, { attempt }) => {
      maxRunning[key] = Math.max(maxRunning[key], ++running[key]);
      await waitUntil(() => maxRunning[key] >= 2, { interval: 1 });
      await sleep(2);
      running[key]--;
      if (attempt === 1) throw new Error("Once more.");
    };
    const options = { concurrency: { limit: 2, key: (key) => key, group: "accounts" }, backoff: "1 ms" };
    const jobs = [job("pull", work, options), job("push", work, options)];
    const { app, database, createSecondApp, waitUntilDrained } = await createQueue(jobs);
    for (const worker of [app, await createSecondApp(), await createSecondApp()])
      await worker.start(FAST_START_OPTIONS);
    for (const definition of jobs)
      await app.enqueueMany(
        definition,
        range(16).map((number) => "ab"[number % 2]),
      );
    await database.query(`select duesweep.enqueue('pull', '"a"') from generate_series(1, 5)`);

    await waitUntilDrained();
    expect(maxRunning).toEqual({ a: 2, b: 2 });
  });

  test("unblock jobs by priority, then oldest first", async () => {
    const received = [];
    const single = job("single", (label) => received.push(label), { concurrency: { limit: 1 } });
    const { app, listStates } = await createQueue([single]);
    await app.enqueueMany(single, ["second", "third"]);
    await app.enqueue(single, "first", { priority: -1 });
    expect(await listStates()).toEqual(["blocked", "blocked", "blocked"]);
    await app.run();
    expect(received).toEqual(["first", "second", "third"]);
  });

  test("run a job whose insert was uncommitted when the slot was released", async () => {
    const latch = createLatch();
    const single = job("single", () => latch.opened, { concurrency: { limit: 1 } });
    const { app, beginTransaction, waitForStates } = await createQueue([single]);
    await app.enqueue(single);
    await app.start(FAST_START_OPTIONS);
    await waitForStates("running");
    const tx = await beginTransaction();
    await app.enqueue(single, undefined, { tx });
    latch.open();
    await waitForStates("succeeded");

    await tx.query("commit");
    await waitForStates("succeeded", "succeeded");
  });

  test("release the slot of a job that fails, snoozes or is cancelled", async () => {
    const handlers = {
      fails: () => Promise.reject(new Error("Down.")),
      snoozes: () => snooze("1 day"),
      hangs: (signal) => waitForAbort(signal),
      succeeds: () => {},
    };
    const single = job("single", (name, { signal }) => handlers[name](signal), {
      attempts: 1,
      concurrency: { limit: 1 },
    });
    const { app, waitForStates } = await createQueue([single]);
    await app.enqueueMany(single, Object.keys(handlers));
    await app.start(FAST_START_OPTIONS);
    await waitForStates("failed", "scheduled", "running", "blocked");
    await app.cancel({ state: "running" });
    await waitForStates("failed", "scheduled", "cancelled", "succeeded");
  });

  test("discard a new job on conflict, but not one that has run before", async () => {
    const latch = createLatch();
    const single = job("single", (kind) => (kind === "blocks" ? latch.opened : snooze("1 day")), {
      concurrency: { limit: 1, onConflict: "discard" },
    });
    const { app, waitForStates } = await createQueue([single]);
    const [discards, snoozes] = [collectEvents("jobs:discarded", app), collectEvents("job:snoozed", app)];
    const snoozedJob = await app.enqueue(single, "snoozes");
    await app.start(FAST_START_OPTIONS);
    await waitUntil(() => snoozes.length);
    await app.enqueueMany(single, ["blocks", "blocks"]);
    await waitForStates("scheduled", "running", "discarded");
    await expect.poll(() => discards).toEqual([{ count: 1 }]);

    await app.retry({ ids: [snoozedJob.id] });
    await waitForStates("blocked", "running", "discarded");
    await app.enqueue(single, "blocks");
    await waitForStates("blocked", "running", "discarded", "discarded");
    latch.open();
    await waitUntil(() => snoozes.length === 2);
  });

  test("reach a job behind 10,000 failed ones and 10,000 that are blocked, on one key and on many", async () => {
    const received = [];
    const keyed = job("keyed", (key) => received.push(key), { concurrency: ONE_PER_KEY });
    const { app, database } = await createQueue([keyed]);
    await app.enqueueMany(keyed, range(10_000).map(String));
    await database.query("update duesweep.live_jobs set stage = 'failed'");
    const occupiedKeys = range(2500).map((number) => `taken ${number}`);
    await app.enqueueMany(keyed, occupiedKeys, { queue: "unserved" });
    await app.enqueueMany(keyed, ["the last key", ...occupiedKeys, ...Array(7500).fill(occupiedKeys[0])]);

    await app.start({ ...FAST_START_OPTIONS, queues: ["default"] });
    await expect.poll(() => received).toEqual(["the last key"]);
    await app.enqueue(keyed, "a new key");
    await expect.poll(() => received).toEqual(["the last key", "a new key"]);
  });

  test("skip a group's jobs that no worker defines, until one does", async () => {
    const options = { concurrency: { limit: 1, group: "accounts" } };
    const [pull, push] = [job("pull", () => {}, options), job("push", () => {}, options)];
    const { app, createSecondApp, waitForStates } = await createQueue([push]);
    await app.enqueueMany(pull, [1, 2]);
    await app.enqueue(push, 3);
    await app.start(FAST_START_OPTIONS);
    await waitForStates("blocked", "blocked", "succeeded");
    await (await createSecondApp({ jobs: [pull] })).start(FAST_START_OPTIONS);
    await waitForStates("succeeded", "succeeded", "succeeded");
  });

  test("keep a group's order among workers that each define only some of its jobs", async () => {
    const received = [];
    const options = { concurrency: { limit: 1, group: "accounts" } };
    const [pull, push] = ["pull", "push"].map((name) =>
      job(name, (number) => received.push(number), options),
    );
    const { app, createSecondApp, waitUntilDrained } = await createQueue([pull]);
    for (const worker of [app, await createSecondApp({ jobs: [push] })])
      await worker.start(FAST_START_OPTIONS);
    await app.enqueueBatch(range(6).map((number) => [pull, push][number % 2].with(number)));
    await waitUntilDrained();
    expect(received).toEqual(range(6));
  });

  test("apply to a group whose first blocked job has since left it", async () => {
    const options = { concurrency: { limit: 1, group: "accounts" } };
    const push = job("push", (_, { signal }) => waitForAbort(signal), options);
    const { app, waitForStates } = await createQueue([job("pull", () => {}), push]);
    await app.enqueue(job("pull", () => {}, options));
    await app.enqueueMany(push, [1, 2]);
    await app.start(FAST_START_OPTIONS);
    await waitForStates("succeeded", "running", "blocked");
  });

  test("follow the limit of the code that is running, not of the code that enqueued", async () => {
    const latch = createLatch();
    const limited = job("sync", () => {}, { concurrency: { limit: 1 } });
    const { app, waitForStates } = await createQueue([job("sync", () => latch.opened)]);
    await app.enqueueMany(limited, [1, 2]);
    await app.start(FAST_START_OPTIONS);
    await waitForStates("running", "running");
    latch.open();
  });
});
