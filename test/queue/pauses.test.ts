import { expect, test } from "vitest";
import { job, recordJob } from "../../src/index.ts";
import { createLatch } from "../support/app.ts";
import { collectEvents } from "../support/observe.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { createQueue, FAST_START_OPTIONS } from "./fixture.ts";

describeIfAvailable("postgres", "pausing", () => {
  test("stops a queue in every process, and lets a running job finish", async () => {
    const latch = createLatch();
    const work = job("work", () => latch.opened);
    const { app, createSecondApp, waitForStates } = await createQueue([work]);
    const operator = await createSecondApp();
    const events = [collectEvents("paused", operator), collectEvents("resumed", operator)];
    await app.enqueue(work);
    await app.start(FAST_START_OPTIONS);
    await waitForStates("running");

    await operator.pause({ queue: "default" });
    await operator.pause({ queue: "default" });
    await app.enqueue(work);
    await app.enqueue(work, null, { queue: "other" });
    latch.open();
    await waitForStates("succeeded", "ready", "succeeded");
    await operator.resume({ queue: "default" });
    await waitForStates("succeeded", "succeeded", "succeeded");
    expect(events.map((payloads) => payloads.at(-1))).toEqual([{ queue: "default" }, { queue: "default" }]);
  });

  test.for([{ concurrency: { limit: 1 } }, { rate: { limit: "1 per 50 ms" } }])(
    "leaves a limit's capacity to other queues: %j",
    async (limit) => {
      const sync = job("sync", () => {}, limit);
      const { app, waitForStates } = await createQueue([sync]);
      await app.enqueueMany(sync, [1, 2], { queue: "bulk" });
      await app.enqueue(sync, 3);
      await app.start({ ...FAST_START_OPTIONS, queues: ["default"] });
      await waitForStates("ready", "blocked", "blocked");

      await app.pause({ queue: "bulk" });
      await waitForStates("blocked", "blocked", "succeeded");
      await app.stop();
      await app.start({ pollingInterval: "1 hour" });
      await app.resume({ queue: "bulk" });
      await waitForStates("succeeded", "succeeded", "succeeded");
    },
  );

  test("stops a sweep's queued records", async () => {
    const latch = createLatch();
    const received = [];
    const purge = recordJob("purge", "notes", async ({ id }, { tx }) => {
      received.push(id);
      await latch.opened;
      await tx.execute(`delete from notes where id = ${id}`);
    });
    const yaml = "purge_notes: { schedule: every year, sweep: { table: notes, due: due_at }, job: purge }";
    const { app, database } = await createQueue([purge], { yaml });
    await database.query(`
      create table notes (id integer primary key, due_at timestamptz);
      insert into notes select id, now() - interval '1 day' from generate_series(1, 3) id`);
    await app.start({ ...FAST_START_OPTIONS, concurrency: 1 });
    await waitUntil(() => received.length);

    await app.pause({ entry: "purge_notes" });
    latch.open();
    await app.stop();
    expect((await app.run()).entries).toMatchObject([{ name: "purge_notes", paused: true }]);
    expect(received).toHaveLength(1);
    await app.resume({ entry: "purge_notes" });
    await app.run();
    expect(received.toSorted()).toEqual([1, 2, 3]);
  });

  test("collapses the runs of a paused task into one, and names a target that does not exist", async () => {
    let runCount = 0;
    const report = job("report", () => runCount++);
    const { app } = await createQueue([report], { yaml: "weekly: { schedule: every year, job: report }" });
    await app.pause({ entry: "weekly" });
    for (const _ of [1, 2, 3]) await app.trigger("weekly").then(() => app.run());
    expect(runCount).toBe(0);
    await app.resume({ entry: "weekly" });
    await app.run();
    expect(runCount).toBe(1);

    await expect(app.pause({ entry: "weekley" })).rejects.toThrow('Did you mean "weekly"?');
    await expect(app.pause({ queue: "mail*" })).rejects.toThrow("a whole name, not a pattern");
    await expect(app.pause({})).rejects.toThrow('Name either a "queue" or an "entry".');
  });
});
