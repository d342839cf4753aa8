import { expect, test } from "vitest";
import { job } from "../../src/index.ts";
import { collectEvents } from "../support/observe.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { createQueue, FAST_START_OPTIONS, range } from "./fixture.ts";

const part = job("part", (kind) => (kind === "fails" ? Promise.reject(new Error("Down.")) : undefined), {
  attempts: 1,
});

/** Creates a queue whose follow-up job appends its batch's progress to `reports`. */
async function createBatchQueue() {
  const reports = [];
  const report = job("report", async (_, { batchId }) =>
    reports.push({ batchId, ...(await queue.app.batch(batchId)) }),
  );
  const queue = await createQueue([part, report]);
  return { ...queue, reports, followUp: report.with() };
}

describeIfAvailable("postgres", "batches", () => {
  test("report their progress, and run the follow-up once, when every job has finished or failed", async () => {
    const { app, reports, followUp } = await createBatchQueue();
    const endedEvents = collectEvents("batch:ended", app);
    const calls = [part.with("succeeds"), part.with("fails"), part.with("waits", { delay: "1 day" })];
    const { id } = await app.enqueueBatch(calls, { followUp });
    expect(await app.batch(id)).toEqual({ total: 3, pending: 3, finished: 0, failed: 0 });
    await app.run();
    expect(await app.batch(id)).toEqual({ total: 3, pending: 1, finished: 1, failed: 1 });
    expect(reports).toEqual([]);

    await app.cancel({ state: "scheduled" });
    await app.run();
    await app.retry({ state: "failed" });
    await app.run();
    expect(reports).toEqual([{ batchId: id, total: 3, pending: 0, finished: 2, failed: 1 }]);
    expect(endedEvents).toEqual([{ id }]);
  });

  test("run each follow-up exactly once when processes finish the last jobs concurrently", async () => {
    const { app, createSecondApp, reports, followUp, waitUntilDrained } = await createBatchQueue();
    for (const worker of [app, await createSecondApp(), await createSecondApp()])
      await worker.start(FAST_START_OPTIONS);
    const calls = range(10).map((number) => part.with(number));
    const batches = await Promise.all(range(30).map(() => app.enqueueBatch(calls, { followUp })));
    await waitUntilDrained();
    expect(reports.map(({ batchId }) => batchId).sort()).toEqual(batches.map(({ id }) => id).sort());
    expect(reports.filter(({ finished }) => finished !== 10)).toEqual([]);
  });

  test("are inserted atomically, and an empty one runs its follow-up immediately", async () => {
    const { app, beginTransaction, listJobs, reports, followUp } = await createBatchQueue();
    await expect(app.enqueueBatch([part.with(1), part.with(new Map())], { followUp })).rejects.toThrow(
      "a Map",
    );
    const tx = await beginTransaction();
    const rolledBackBatch = await app.enqueueBatch([part.with(1)], { followUp, tx });
    await tx.query("rollback");
    expect(await listJobs()).toEqual([]);
    expect([await app.batch(rolledBackBatch.id), await app.batch("nonsense")]).toEqual([
      undefined,
      undefined,
    ]);

    const { id } = await app.enqueueBatch([], { followUp });
    await app.run();
    expect(reports).toEqual([{ batchId: id }]);
  });

  test("keep their count when history is pruned or the follow-up is cancelled", async () => {
    const { app, database, followUp } = await createBatchQueue();
    const { id } = await app.enqueueBatch([part.with(1), part.with(2, { delay: "1 day" })], { followUp });
    await app.cancel({ name: "report" });
    await app.run();
    await database.query("update duesweep.finished_jobs set finished_at = '2000-01-01'");
    await app.run();
    expect(await app.batch(id)).toEqual({ total: 2, pending: 1, finished: 1, failed: 0 });
  });
});
