import { expect, test } from "vitest";
import { job } from "../../src/index.ts";
import { createDatabase } from "../support/database.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { createQueue, FAST_START_OPTIONS, range } from "./fixture.ts";

async function createOutboxQueue(jobs) {
  const queueDatabase = await createDatabase();
  return createQueue(jobs, { queueDatabase: queueDatabase.url });
}

describeIfAvailable("postgres", "jobs that go through the outbox", () => {
  test("keep their arguments, keys, delays and limits", async () => {
    const received = [];
    const note = job("note", (args) => received.push(args));
    const rare = job("rare", () => received.push("rare"), { rate: { limit: "1 per hour" } });
    const { app, database } = await createOutboxQueue([note, rare]);
    await app.enqueue(note, "first", { unique: "key" });
    await app.enqueue(note, "stale", { debounce: "key" });
    await app.db.transaction(async (tx) => {
      expect(await app.enqueueMany(note, [undefined, 5n, "text"], { tx })).toEqual(
        Array(3).fill({ id: null, isNew: true }),
      );
      await app.enqueue(note, "duplicate", { tx, unique: "key" });
      await app.enqueueMany(note, ["newer", "latest"], { tx, debounce: "key" });
      await app.enqueue(note, "tomorrow", { tx, delay: "1 day" });
      await app.enqueueMany(rare, [1, 2], { tx });
    });
    await database.query(`select duesweep.enqueue('note', '"from SQL"')`);

    await app.start({ worker: false });
    await expect.poll(() => database.query("select from duesweep.live_jobs")).toEqual([]);
    await app.stop();
    await app.run();
    expect(received.toSorted()).toEqual([5n, "first", "from SQL", "latest", "rare", "text", undefined]);
  });

  test("leave old receipts only for jobs that may still be in it, though it is never empty", async () => {
    const queueDatabase = await createDatabase();
    const { app, database, beginTransaction } = await createQueue([], { queueDatabase: queueDatabase.url });
    await database.query("select setval('duesweep.job_ids', 4); select duesweep.enqueue('stuck')");
    await (await beginTransaction()).query("select from duesweep.live_jobs for update");
    await queueDatabase.query(`
      insert into duesweep.outbox_receipts values ('4@', '2000-01-01'), ('5@', '2000-01-01'), ('3@', now())`);
    await app.start(FAST_START_OPTIONS);
    await expect
      .poll(() => queueDatabase.query("select receipt from duesweep.outbox_receipts order by 1"))
      .toEqual([{ receipt: "3@" }, { receipt: "5@" }]);
  });

  test("are all run before their batch's follow-up, although they are relayed in several pages", async () => {
    let finishedPartCount = 0;
    const reports = [];
    const part = job("part", (_) => finishedPartCount++);
    const report = job("report", () => reports.push(finishedPartCount));
    const { app } = await createOutboxQueue([part, report]);
    await app.start(FAST_START_OPTIONS);
    const calls = range(2100).map((number) => part.with(number));
    await app.db.transaction((tx) => app.enqueueBatch(calls, { tx, followUp: report.with() }));
    await expect.poll(() => reports).toEqual([2100]);
  });
});
