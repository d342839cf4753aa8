import { expect, test } from "vitest";
import { job } from "../../src/index.ts";
import { collectEvents } from "../support/observe.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { createQueue, FAST_START_OPTIONS, range, waitForAbort } from "./fixture.ts";

describeIfAvailable("postgres", "rate limits", () => {
  test("allow no more starts in any window, across processes", async () => {
    const call = job("call", (_) => {}, { rate: { limit: "5 per 200 ms" } });
    const { app, database, createSecondApp, waitUntilDrained } = await createQueue([call]);
    // A trigger records the time of each claim, since a busy machine delays handlers unevenly.
    await database.query(`
      create table claims (id bigint, at timestamptz);
      create function record_claim() returns trigger language plpgsql as
        'begin insert into claims values (new.id, now()); return null; end';
      create trigger record_claim after update of claim on duesweep.live_jobs
        for each row when (new.claim is not null) execute function record_claim()`);
    for (const worker of [app, await createSecondApp()]) await worker.start({ pollingInterval: "1 hour" });
    await app.enqueueMany(call, range(20));
    await waitUntilDrained();

    const [{ claims, minSpanMs }] = await database.query(`
      select count(*)::integer as claims, extract(epoch from min(span))::float8 * 1000 as "minSpanMs"
      from (select at - lag(at, 5) over (order by at) as span from (select max(at) as at from claims group by id) last) spans`);
    expect(claims).toBe(20);
    expect(minSpanMs).toBeGreaterThanOrEqual(200);
  });

  test("count each key separately, persist starts across a restart, and unblock as the window slides", async () => {
    const call = job("call", (_) => {}, { rate: { limit: "2 per hour", key: (key) => key } });
    const { app, database, createSecondApp, listStates } = await createQueue([call]);
    await app.enqueueMany(call, ["a", "a", "a", "b"]);
    await app.run();
    await (await createSecondApp()).run();
    expect(await listStates()).toEqual(["succeeded", "succeeded", "blocked", "succeeded"]);

    await database.query("update duesweep.rate_starts set started_at = started_at - interval '61 minutes'");
    await app.run();
    expect(await listStates()).toEqual(Array(4).fill("succeeded"));
  });

  test("block a job that was rescued after a crash, and do not discard it", async () => {
    const call = job("call", (_, { signal }) => waitForAbort(signal), {
      rate: { limit: "1 per hour", onConflict: "discard" },
    });
    const { app, simulateCrash, waitForStates } = await createQueue([call]);
    const started = collectEvents("job:started", app);
    await app.enqueue(call);
    await app.start(FAST_START_OPTIONS);
    await waitUntil(() => started.length);
    await simulateCrash();
    await waitForStates("blocked");
    await app.enqueue(call);
    await waitForStates("blocked", "discarded");
  });

  test("block a job that a shutdown interrupted, and do not discard it", async () => {
    const call = job("call", (_, { signal }) => waitForAbort(signal), {
      rate: { limit: "1 per hour", onConflict: "discard" },
    });
    const { app, listStates } = await createQueue([call]);
    const started = collectEvents("job:started", app);
    await app.enqueue(call);
    await app.start(FAST_START_OPTIONS);
    await waitUntil(() => started.length);
    await app.stop();
    expect(await listStates()).toEqual(["blocked"]);
    await app.run();
    expect(await listStates()).toEqual(["blocked"]);
  });

  test("are not consumed by jobs that have expired", async () => {
    const call = job("call", () => {}, { rate: { limit: "1 per hour" }, expiresIn: "1 minute" });
    const { app, listStates } = await createQueue([call]);
    await app.enqueueMany(call, range(2), { at: new Date(0) });
    await app.enqueue(call, 2, { delay: "1 ms" });
    await app.start(FAST_START_OPTIONS);
    await expect.poll(listStates).toEqual(["expired", "expired", "succeeded"]);
  });

  test("discard a job under onConflict: discard", async () => {
    const alert = job("alert", (_) => {}, { rate: { limit: "2 per hour", onConflict: "discard" } });
    const { app, listStates } = await createQueue([alert]);
    await app.enqueueMany(alert, range(3));
    await app.run();
    expect(await listStates()).toEqual(["succeeded", "succeeded", "discarded"]);
  });

  test("count retries, and work together with a concurrency limit", async () => {
    const attempts = [];
    const call = job("call", (_, { attempt }) => Promise.reject(attempts.push(attempt)), {
      backoff: "1 ms",
      concurrency: { limit: 1 },
      rate: { limit: "3 per hour" },
    });
    const { app, listJobs } = await createQueue([call]);
    await app.enqueue(call, 1);
    await app.start(FAST_START_OPTIONS);
    await expect.poll(listJobs).toMatchObject([{ state: "blocked", attempts: 3 }]);
    await app.run();
    expect(attempts).toEqual([1, 2, 3]);
  });
});
