import { expect, test } from "vitest";
import { job } from "../../src/index.ts";
import { createLatch } from "../support/app.ts";
import { collectEvents } from "../support/observe.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { createQueue, FAST_START_OPTIONS, waitForAbort } from "./fixture.ts";

const createFailingJob = (name, options = { attempts: 1 }) =>
  job(name, (message) => Promise.reject(new Error(message)), options);

describeIfAvailable("postgres", "retry, discard and cancel", () => {
  test("act on one job, or on all that match a filter", async () => {
    const [mail, sms] = [createFailingJob("mail"), createFailingJob("sms")];
    const { app, listStates, listJobs } = await createQueue([mail, sms]);
    const [retried, discarded] = [collectEvents("jobs:retried", app), collectEvents("jobs:discarded", app)];
    const [first] = await app.enqueueMany(mail, ["Bounced", "Timeout", "100% full"]);
    await app.enqueue(sms, "Timeout", { queue: "phones" });
    await app.run();

    expect(await app.retry({ name: "mail", error: "timeOUT" })).toBe(1);
    expect(await app.discard({ error: "%" })).toBe(1);
    expect(await listStates()).toEqual(["failed", "ready", "discarded", "failed"]);
    expect((await listJobs())[1]).toMatchObject({ attempts: 0, errors: [{ message: "Timeout" }] });
    expect(await app.retry({ ids: [first.id] })).toBe(1);
    expect(await app.discard({ ids: [] })).toBe(0);
    expect(await app.discard({ state: "failed", queue: "phones", args: "Time" })).toBe(1);
    expect(await listStates()).toEqual(["ready", "ready", "discarded", "discarded"]);
    expect([retried, discarded]).toEqual([
      [{ count: 1 }, { count: 1 }],
      [{ count: 1 }, { count: 1 }],
    ]);
  });

  test("retry skips a job's backoff, but skips an initial delay only when given the id", async () => {
    const flaky = createFailingJob("flaky", { backoff: "1 hour" });
    const { app, listStates } = await createQueue([flaky]);
    await app.enqueue(flaky, "Down");
    const delayed = await app.enqueue(flaky, "Later", { delay: "1 day" });
    await app.run();

    expect(await app.retry({})).toBe(1);
    expect(await listStates()).toEqual(["ready", "scheduled"]);
    await app.retry({ ids: [delayed.id] });
    expect(await listStates()).toEqual(["ready", "ready"]);
  });

  test("reject an invalid filter, and change nothing", async () => {
    const mail = createFailingJob("mail");
    const { app, listStates } = await createQueue([mail]);
    await app.enqueue(mail, "");
    await expect(app.cancel({ name: undefined })).rejects.toThrow(
      "given a value to match, or be {} for all jobs",
    );
    await expect(app.discard({ id: "1" })).rejects.toThrow('no option "id"');
    await expect(app.discard({ ids: "1" })).rejects.toThrow('"ids" must be an array');
    await expect(app.discard({ ids: ["1,2"] })).rejects.toThrow("a string of digits");
    await expect(app.retry({ state: "dead" })).rejects.toThrow("one of scheduled, ready");
    for (const filter of [undefined, [], new Set(["1"]), Promise.resolve({ ids: [] })]) {
      for (const action of ["retry", "discard", "cancel"])
        await expect(app[action](filter)).rejects.toThrow("must be an object");
    }
    expect(await listStates()).toEqual(["ready"]);
  });

  test("cancel finishes waiting jobs, and aborts one that another process is running", async () => {
    const reasons = [];
    const longJob = job("long", (_, { signal }) =>
      waitForAbort(signal).finally(() => reasons.push(signal.reason.reason)),
    );
    const { app, createSecondApp, waitForStates } = await createQueue([longJob]);
    const started = collectEvents("job:started", app);
    await app.enqueueMany(longJob, [1, 2]);
    await app.enqueue(longJob, 3, { delay: "1 day" });
    await app.start({ concurrency: 1 });
    await waitUntil(() => started.length);

    const operator = await createSecondApp();
    const cancelled = collectEvents("jobs:cancelled", operator);
    expect(await operator.discard({ state: "running" })).toBe(0);
    expect(await operator.cancel({ name: "long" })).toBe(3);
    await waitForStates("cancelled", "cancelled", "cancelled");
    expect(reasons).toEqual(["cancelled"]);
    expect(cancelled).toEqual([{ count: 3 }]);
  });

  test("a handler that returns early on its signal has not succeeded", async () => {
    const longJob = job("long", (_, { signal }) => waitForAbort(signal).catch(() => {}));
    const { app, waitForStates } = await createQueue([longJob]);
    await app.enqueue(longJob);
    await app.start(FAST_START_OPTIONS);
    await waitForStates("running");
    await app.stop();
    await waitForStates("ready");
  });

  test("cancel applies to a job that fails before the notification arrives", async () => {
    const [started, fail] = [createLatch(), createLatch()];
    const flaky = job(
      "flaky",
      async () => {
        started.open();
        await fail.opened;
        throw new Error("Down.");
      },
      { backoff: "1 hour" },
    );
    const { app, database, waitForStates } = await createQueue([flaky]);
    await app.enqueue(flaky);
    await app.start(FAST_START_OPTIONS);
    await started.opened;

    // What cancel() writes, without the notification that follows.
    await database.query("update duesweep.live_jobs set cancelled = true");
    fail.open();
    await waitForStates("cancelled");
  });
});
