import { setTimeout as sleep } from "node:timers/promises";
import { expect, test, vi } from "vitest";
import { job, recordJob } from "../../src/index.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { createQueue, FAST_START_OPTIONS } from "./fixture.ts";
import { buildItemsSql, createBlockingHandler, getRuntime, SWEEP_YAML } from "./slot-fixture.ts";

describeIfAvailable("postgres", "sharing worker slots", () => {
  test.each(["default", "other"])(
    "a sweep's backlog leaves a slot to the first quick jobs on the queue %s, and takes it when alone",
    async (queue) => {
      const blocking = createBlockingHandler();
      let quickCount = 0;
      const quick = job("quick", () => quickCount++, { queue });
      const { app, database } = await createQueue([quick, recordJob("handle", "items", blocking.handle)], {
        yaml: SWEEP_YAML,
      });
      await database.query(buildItemsSql(50));
      await app.start({ ...FAST_START_OPTIONS, concurrency: 4, maxConnections: 20 });
      await app.trigger("tidy");
      await waitUntil(() => blocking.runningCount >= 3);

      await app.enqueueMany(quick, Array(30).fill(undefined));
      await expect.poll(() => quickCount).toBe(30);
      await expect.poll(() => blocking.runningCount).toBe(4);
      blocking.finishAll();
    },
  );

  test("long jobs without a backlog take the last slot at once", async () => {
    const blocking = createBlockingHandler();
    const long = job("long", blocking.handle);
    const { app } = await createQueue([long]);
    await app.enqueueMany(long, Array(4).fill(undefined));
    // With a frozen clock, a reservation would never end.
    const clock = vi.spyOn(performance, "now").mockReturnValue(performance.now());
    try {
      await app.start({ concurrency: 4, gracePeriod: "100 ms" });
      await expect.poll(() => blocking.runningCount).toBe(4);
    } finally {
      clock.mockRestore();
      blocking.finishAll();
    }
  });

  test("two backlogs of long jobs divide the slots, whatever the priority of another queue", async () => {
    const handlers = [createBlockingHandler(), createBlockingHandler()];
    const jobs = handlers.map(({ handle }, index) =>
      job(`long${index}`, handle, { queue: `queue${index}`, priority: index }),
    );
    const { app } = await createQueue(jobs);
    for (const long of jobs) await app.enqueueMany(long, Array(40).fill(undefined));
    await app.start({ ...FAST_START_OPTIONS, concurrency: 6 });
    await expect.poll(() => handlers.map(({ runningCount }) => runningCount)).toEqual([3, 3]);
    for (const { finishAll } of handlers) finishAll();
  });

  test("a backlog of quick jobs drains beside a backlog of jobs that never end", async () => {
    const blocking = createBlockingHandler();
    let quickCount = 0;
    const long = job("long", blocking.handle, { queue: "long" });
    const quick = job("quick", () => quickCount++);
    const { app } = await createQueue([long, quick]);
    await app.enqueueMany(long, Array(100).fill(undefined));
    await app.enqueueMany(quick, Array(5000).fill(undefined));
    await app.start(FAST_START_OPTIONS);
    await expect.poll(() => quickCount).toBe(5000);
    expect(blocking.runningCount).toBeGreaterThan(0);
    blocking.finishAll();
  });

  test("two backlogs of long jobs leave a slot to quick jobs that have used more slot time", async () => {
    const blocking = createBlockingHandler();
    let quickCount = 0;
    const longJobs = [0, 1].map((index) => job(`long${index}`, blocking.handle, { queue: `long${index}` }));
    // The last 100 jobs start after the long jobs have taken every slot that they may.
    const quick = job("quick", () => sleep(++quickCount > 600 ? 30 : 5));
    const { app } = await createQueue([...longJobs, quick]);
    for (const long of longJobs) await app.enqueueMany(long, Array(100).fill(undefined));
    await app.enqueueMany(quick, Array(700).fill(undefined));
    await app.start(FAST_START_OPTIONS);
    await expect.poll(() => quickCount).toBe(700);
    blocking.finishAll();
  });

  test("long jobs do not take the last slot while the release of prefetched quick jobs is slow", async () => {
    const blocking = createBlockingHandler();
    let quickCount = 0;
    const long = job("long", blocking.handle, { queue: "long" });
    const quick = job("quick", () => {
      // Blocks the event loop until the prefetched jobs, which are the last of their queue, are stale.
      if (++quickCount === 4950) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 150);
    });
    const { app, database } = await createQueue([long, quick]);
    await database.query(`
      create sequence release_numbers;
      create function delay_release() returns trigger language plpgsql as $$
        begin
          if exists (
            select from old_jobs join new_jobs using (id)
            where old_jobs.process_id is not null and new_jobs.process_id is null
              and id = (select max(id) from duesweep.live_jobs)
          ) then
            perform pg_sleep(1.5) where nextval('release_numbers') <= 4;
          end if;
          return null;
        end $$;
      create trigger delay_release after update on duesweep.live_jobs
        referencing old table old_jobs new table new_jobs for each statement execute function delay_release()`);
    await app.enqueueMany(long, Array(100).fill(undefined));
    await app.enqueueMany(quick, Array(5000).fill(undefined));
    await app.start(FAST_START_OPTIONS);
    await expect.poll(() => quickCount).toBe(5000);
    blocking.finishAll();
  });

  test("a single slot is shared by time, and not by the number of jobs", async () => {
    const order: string[] = [];
    const long = job("long", () => sleep(100, order.push("long")), { queue: "long" });
    const quick = job("quick", () => order.push("quick"));
    const { app } = await createQueue([long, quick]);
    await app.enqueueMany(long, Array(100).fill(undefined));
    await app.enqueueMany(quick, Array(200).fill(undefined));
    await app.start({ ...FAST_START_OPTIONS, concurrency: 1 });
    await waitUntil(() => order.filter((name) => name === "quick").length === 200);
    expect(order.slice(0, order.lastIndexOf("quick")).filter((name) => name === "long").length).toBeLessThan(
      4,
    );
  });

  test.each([
    ["an earlier queue", { queue: "first" }, ["first", "default"]],
    ["a smaller priority", { priority: -1 }, ["*"]],
  ])("a backlog with %s takes every slot before other work", async (_, options, queues) => {
    const blocking = createBlockingHandler();
    let otherCount = 0;
    const long = job("long", blocking.handle, options);
    const { app, database } = await createQueue(
      [long, recordJob("handle", "items", () => void otherCount++)],
      {
        yaml: SWEEP_YAML,
      },
    );
    await database.query(buildItemsSql(5));
    await app.enqueueMany(long, Array(20).fill(undefined));
    await app.start({ ...FAST_START_OPTIONS, concurrency: 3, queues });
    await app.trigger("tidy");
    await waitUntil(() => blocking.runningCount === 3);
    expect(otherCount).toBe(0);

    blocking.finishAll();
    await expect.poll(() => otherCount).toBe(5);
  });

  test.each([1, 10, 2000])("claims 2,000 quick jobs on %i queues in few statements", async (queueCount) => {
    const noop = job("noop", () => {});
    const { app, database, waitUntilDrained } = await createQueue([noop]);
    const claimNumbers = new Set<number>();
    await app.start(FAST_START_OPTIONS);
    const { executor } = getRuntime(app).worker;
    const startJob = executor.startJob.bind(executor);
    executor.startJob = (claimed, nowMs) => {
      claimNumbers.add(claimed.claim.number);
      startJob(claimed, nowMs);
    };
    await database.query(
      "select duesweep.enqueue('noop', queue => 'q' || n % $1) from generate_series(1, 2000) n",
      [queueCount],
    );
    await waitUntilDrained();
    expect(claimNumbers.size).toBeLessThan(100);
  });
});
