import { expect, test } from "vitest";
import { job, snooze } from "../../src/index.ts";
import { collectEvents } from "../support/observe.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { createQueue, FAST_START_OPTIONS, waitForAbort } from "./fixture.ts";

class BusyError extends Error {}
class GoneError extends Error {}

const createThrowingHandler = (error) => () => {
  throw error;
};

describeIfAvailable("postgres", "outcomes", () => {
  test("retries by default, after about three seconds", async () => {
    const flaky = job("flaky", createThrowingHandler(new Error("Not yet.")));
    const { app, listJobs } = await createQueue([flaky]);
    const retries = collectEvents("job:retrying", app);
    await app.enqueue(flaky);
    await app.run();

    const [row] = await listJobs();
    expect(row).toMatchObject({ state: "scheduled", attempts: 1, error: "Not yet." });
    expect(Math.abs(retries[0].delayMs - 3000)).toBeLessThanOrEqual(450);
    expect(Math.abs(row.run_at - new Date(row.errors[0].at) - retries[0].delayMs)).toBeLessThan(2);
  });

  test("fails a job that exhausts its attempts, and keeps each error", async () => {
    const backoffCalls = [];
    const backoff = (attempt, error) => backoffCalls.push([attempt, error.message]) && "1 ms";
    const failing = job("failing", (_, { attempt }) => Promise.reject(new RangeError(`Try ${attempt}`)), {
      attempts: 3,
      backoff,
    });
    const { app, listJobs, waitForStates } = await createQueue([failing]);
    await app.enqueue(failing);
    await app.start();
    await waitForStates("failed");

    const errors = [1, 2, 3].map((attempt) => ({ attempt, name: "RangeError", message: `Try ${attempt}` }));
    const [row] = await listJobs();
    expect(row).toMatchObject({ attempts: 3, error: "Try 3", errors });
    expect(row.errors[0].stack).toContain("outcomes.test.ts");
    expect(backoffCalls).toEqual([
      [1, "Try 1"],
      [2, "Try 2"],
    ]);
  });

  test("classifies an error by discardOn, then by retryOn", async () => {
    const errors = {
      busy: new BusyError(),
      slow: new Error("429"),
      gone: new GoneError("Deleted."),
      bug: new TypeError(),
    };
    const call = job("call", (name) => Promise.reject(errors[name]), {
      retryOn: [BusyError, GoneError, (error) => error.message === "429"],
      discardOn: GoneError,
      backoff: "1 hour",
    });
    const { app, listJobs, listStates } = await createQueue([call]);
    await app.enqueueMany(call, Object.keys(errors));
    await app.run();
    expect(await listStates()).toEqual(["scheduled", "scheduled", "discarded", "failed"]);
    expect((await listJobs())[2].error).toBe("Deleted.");
  });

  test("stores whatever is thrown, by a handler or by its options' functions", async () => {
    const jobs = [
      job("text", createThrowingHandler("a\0b\ud83d"), { attempts: 1 }),
      job("nothing", createThrowingHandler(undefined), { attempts: 1 }),
      job("badBackoff", createThrowingHandler(new Error("Down.")), { backoff: () => 5 }),
      job("badTest", createThrowingHandler(new Error("Down.")), {
        discardOn: createThrowingHandler(new Error("In discardOn.")),
      }),
    ];
    const { app, listJobs } = await createQueue(jobs);
    for (const definition of jobs) await app.enqueue(definition);
    await app.run();
    expect((await listJobs()).map(({ state, error }) => [state, error])).toEqual([
      ["failed", "a\uFFFDb\uFFFD"],
      ["failed", "undefined"],
      ["failed", expect.stringMatching(/^Down\..*"backoff".*bare number 5/)],
      ["failed", expect.stringMatching(/^Down\. It was not retried.*In discardOn\.$/)],
    ]);
  });

  test("times out a handler, aborts its signal, and does not wait for it", async () => {
    const signals = [];
    const stuck = job("stuck", (_, { signal }) => new Promise(() => signals.push(signal)), {
      timeout: "30 ms",
      attempts: 2,
      backoff: "1 ms",
    });
    const { app, listJobs } = await createQueue([stuck]);
    await app.enqueue(stuck);
    await app.start({ concurrency: 1 });
    await expect
      .poll(listJobs)
      .toMatchObject([{ state: "failed", attempts: 2, error: "The handler timed out after 0.03 seconds." }]);
    expect(signals.map(({ reason }) => reason.reason)).toEqual(["timeout", "timeout"]);
  });

  test("drops a job that has expired, counting from its run time", async () => {
    const received = [];
    const code = job("code", (label) => received.push(label), { expiresIn: "1 hour" });
    const { app, listStates } = await createQueue([code]);
    const twoHoursAgo = new Date(Date.now() - 7_200_000);
    await app.enqueue(code, "stale", { at: twoHoursAgo });
    await app.enqueue(code, "extended", { at: twoHoursAgo, expiresIn: "3 hours" });
    await app.run();
    expect(await listStates()).toEqual(["expired", "succeeded"]);
    expect(received).toEqual(["extended"]);
  });

  test("snoozes without counting an attempt", async () => {
    const attempts = [];
    const wait = job("wait", (_, { attempt }) => snooze(attempts.push(attempt) < 3 ? "1 ms" : "1 day"), {
      attempts: 1,
    });
    const { app, listJobs } = await createQueue([wait]);
    const snoozes = collectEvents("job:snoozed", app);
    await app.enqueue(wait);
    await app.start();
    await expect.poll(() => snoozes.map(({ delayMs }) => delayMs)).toEqual([1, 1, 86_400_000]);
    expect(attempts).toEqual([1, 1, 1]);
    expect(await listJobs()).toMatchObject([{ state: "scheduled", attempts: 0, error: null }]);
  });

  test("releases a job that a shutdown interrupts, without counting an attempt", async () => {
    const longJob = job("long", (_, { signal }) => waitForAbort(signal), { attempts: 1 });
    const { app, listJobs, waitForStates } = await createQueue([longJob]);
    await app.enqueue(longJob);
    await app.start(FAST_START_OPTIONS);
    await waitForStates("running");
    await app.stop();
    expect(await listJobs()).toMatchObject([{ state: "ready", attempts: 0, error: null }]);
  });
});
