import { expect, test } from "vitest";
import { job } from "../../src/index.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { createQueue, FAST_START_OPTIONS, range } from "./fixture.ts";

const noop = job("noop", (_: unknown) => {});

describeIfAvailable("postgres", "enqueuing", () => {
  test("runs a job with its arguments and context, and shows each state in the view", async () => {
    const received = [];
    const greet = job("greet", async (args, { id, attempt }) => {
      received.push({ args, id, attempt, rowWhileRunning: (await listJobs())[0] });
    });
    const { app, listJobs } = await createQueue([greet]);

    const { id, isNew } = await app.enqueue(greet, { to: "world" });
    expect(isNew).toBe(true);
    expect(await listJobs()).toMatchObject([
      {
        id,
        name: "greet",
        queue: "default",
        state: "ready",
        args: { to: "world" },
        attempts: 0,
        error: null,
      },
    ]);
    await app.run();
    expect(received).toMatchObject([
      { args: { to: "world" }, id, attempt: 1, rowWhileRunning: { state: "running", attempts: 1 } },
    ]);
    expect(await listJobs()).toMatchObject([{ id, state: "finished", outcome: "succeeded", attempts: 1 }]);
  });

  test("stores a long list in order and atomically", async () => {
    const { app, database } = await createQueue([noop]);
    const listStoredJobs = () => database.query("select id, args from duesweep.jobs order by id");
    await database.query("alter table duesweep.live_jobs add check (args::text <> '-1')");

    await expect(app.enqueueMany(noop, [...range(6000), -1])).rejects.toThrow("check constraint");
    expect(await listStoredJobs()).toEqual([]);
    expect(await app.enqueueMany(noop, [])).toEqual([]);
    const results = await app.enqueueMany(noop, range(6000));
    expect(await listStoredJobs()).toEqual(results.map(({ id }, args) => ({ id, args })));
  });

  test("batches concurrent calls, and an invalid one fails no other", async () => {
    const { app, database, listJobs } = await createQueue([noop]);
    await Promise.all(range(50).map((number) => app.enqueue(noop, number)));
    expect(await database.query("select distinct xmin::text from duesweep.live_jobs")).toHaveLength(1);

    await database.query(
      "truncate duesweep.live_jobs; alter table duesweep.live_jobs add check (args::text <> '2')",
    );
    const results = await Promise.allSettled([0, 1, 2, Number.NaN, 4].map((args) => app.enqueue(noop, args)));
    expect(results.map(({ status }) => status === "fulfilled")).toEqual([true, true, false, false, true]);
    expect(new Map((await listJobs()).map(({ args, id }) => [args, id]))).toEqual(
      new Map([0, 1, 4].map((index) => [index, results[index].value.id])),
    );
  });

  test("does not run a job before its `delay` or `at`", async () => {
    const dueChecks = [];
    const timed = job("timed", async (_, { id }) => {
      dueChecks.push(
        ...(await database.query("select now() >= run_at as due from duesweep.jobs where id = $1", [id])),
      );
    });
    const { app, database, listJobs, waitForStates } = await createQueue([timed]);
    const at = new Date("2999-01-02T03:04:05.678Z");
    await app.start({ pollingInterval: "1 hour" });
    await app.enqueue(timed, null, { at });
    await app.enqueue(timed, null, { delay: "30 days" });
    await app.enqueue(timed, null, { delay: "150 ms" });
    await app.enqueue(timed, null, { at: new Date(0) });

    await waitForStates("scheduled", "scheduled", "succeeded", "succeeded");
    expect(dueChecks).toEqual([{ due: true }, { due: true }]);
    const [first, second] = await listJobs();
    expect(first.run_at).toEqual(at);
    expect((second.run_at - Date.now()) / 86_400_000).toBeCloseTo(30, 2);
  });

  test("serves queues in the worker's order, then by priority, then oldest first", async () => {
    const order = [];
    const note = job("note", (label) => order.push(label), { queue: "mail_bulk", priority: 5 });
    const { app, listJobs } = await createQueue([note]);
    await app.enqueue(note, "not served", { queue: "mailXbulk" });
    await app.enqueueMany(note, ["third", "fourth"]);
    await app.enqueue(note, "second", { priority: -1 });
    await app.enqueue(note, "first", { queue: "urgent", priority: 100 });

    await app.start({ concurrency: 1, queues: ["urgent", "mail_*"] });
    await expect.poll(() => order).toEqual(["first", "second", "third", "fourth"]);
    expect((await listJobs())[0]).toMatchObject({ state: "ready" });
  });

  test("leaves a job of an unknown name waiting, and runs the others", async () => {
    const { app, listStates } = await createQueue([noop]);
    await app.enqueue(job("fromTheNextDeploy", () => {}));
    await app.enqueue(noop, 1);
    await app.run();
    expect(await listStates()).toEqual(["ready", "succeeded"]);
  });

  test("prunes a long history completely, although many jobs share a timestamp", async () => {
    const { app, database, listJobs } = await createQueue([noop], { history: "1 hour" });
    await app.migrate();
    await database.query(`
      insert into duesweep.finished_jobs (id, run_at, finished_at, attempts, outcome, queue, lane, name, args)
      select n, now(), now() - interval '2 hours' - n % 3 * interval '1 microsecond', 1, 'succeeded', '', '', '', '0'
      from generate_series(1, 45000) n`);
    await app.run();
    expect(await listJobs()).toEqual([]);
  });

  test("prunes old history, and keeps recent and failed jobs", async () => {
    const fails = job("fails", () => Promise.reject(new Error("No.")), { attempts: 1 });
    const { app, database, listJobs } = await createQueue([noop, fails], { history: "1 hour" });
    await app.enqueueMany(noop, [61, 59]);
    await app.enqueue(fails);
    await app.run();
    await database.query(`
      update duesweep.finished_jobs set finished_at = now() - args::text::integer * interval '1 minute';
      update duesweep.live_jobs set run_at = now() - interval '1 year'`);

    await app.start(FAST_START_OPTIONS);
    await expect.poll(listJobs).toMatchObject([{ args: 59 }, { state: "failed" }]);
  });
});
