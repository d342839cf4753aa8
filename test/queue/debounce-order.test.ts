import { expect, test } from "vitest";
import { job } from "../../src/index.ts";
import { createLatch } from "../support/app.ts";
import { createDatabase } from "../support/database.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { createQueue, FAST_START_OPTIONS, range } from "./fixture.ts";

const debounce = "key";

async function createIndexQueue(options = {}, handle: (version: unknown) => unknown = () => {}) {
  const versions: unknown[] = [];
  const index = job(
    "index",
    async (version: unknown) => {
      versions.push(version);
      await handle(version);
    },
    { attempts: 1 },
  );
  return { ...(await createQueue([index], options)), index, versions };
}

describeIfAvailable("postgres", "a debounce request that backs off from a lock", () => {
  test.each(["the same", "another"])("yields to a newer one from %s process", async (process) => {
    const { app, createSecondApp, index, beginTransaction, listJobs, waitForLockWaiter } =
      await createIndexQueue();
    const other = process === "another" ? await createSecondApp() : app;
    const tx = await beginTransaction();
    await other.enqueue(index, "first", { debounce, tx });
    const older = app.enqueue(index, "older", { debounce });
    await waitForLockWaiter();
    await other.enqueue(index, "newer", { debounce, tx, delay: "1 hour" });
    await tx.query("commit");
    expect(await older).toEqual({ id: null, isNew: false });
    expect(await listJobs()).toMatchObject([{ args: "newer", state: "scheduled" }]);
  });

  test("replaces the older one that held the lock", async () => {
    const { app, createSecondApp, index, beginTransaction, listJobs, waitForLockWaiter } =
      await createIndexQueue();
    const tx = await beginTransaction();
    await (await createSecondApp()).enqueue(index, "older", { debounce, tx });
    const newer = app.enqueue(index, "newer", { debounce });
    await waitForLockWaiter();
    await tx.query("commit");
    await newer;
    expect(await listJobs()).toMatchObject([{ args: "newer" }]);
  });

  test("keeps its order among merged requests that are retried one by one", async () => {
    const { app, index, beginTransaction, listJobs } = await createIndexQueue();
    const tx = await beginTransaction();
    const keys = ["a", "b", "c"];
    await app.enqueueMany(index, keys, { debounce: String, tx });
    const requests = range(8).flatMap((version) =>
      keys.map((key) => app.enqueue(index, `${key}${version}`, { debounce: key })),
    );
    // Merged with the others, so it resolves only after the fallback has begun.
    await app.enqueue(index, "unblocked");
    await tx.query("commit");
    await Promise.all(requests);
    expect((await listJobs()).map(({ args }) => args)).toEqual(["a7", "b7", "c7", "unblocked"]);
  });

  test.each(["succeeded", "failed"])("adds no job after a newer one has %s", async (outcome) => {
    const { app, createSecondApp, index, versions, beginTransaction, waitForStates, waitForLockWaiter } =
      await createIndexQueue({}, () => {
        if (outcome === "failed") throw new Error("The index is down.");
      });
    const worker = await createSecondApp();
    await worker.start(FAST_START_OPTIONS);
    const tx = await beginTransaction();
    await app.enqueue(index, "a", { debounce: "a", tx });
    // The lock on "a" delays the request for "b" too.
    const older = app.enqueueMany(index, ["a", "b"], { debounce: String });
    await waitForLockWaiter();
    await worker.enqueue(index, "newer b", { debounce: "b" });
    await waitForStates(outcome);
    await tx.query("rollback");
    expect(await older).toMatchObject([{ isNew: true }, { id: null, isNew: false }]);
    await waitForStates(outcome, outcome);
    expect(versions).toEqual(["newer b", "a"]);
  });
});

describeIfAvailable("postgres", "a debounce request in the outbox", () => {
  async function createOutboxQueue(handle?: (version: unknown) => unknown) {
    const queueDatabase = await createDatabase();
    const queue = await createIndexQueue({ queueDatabase: queueDatabase.url }, handle);
    return { ...queue, queueDatabase, other: await queue.createSecondApp() };
  }

  test.each([
    ["outbox", "direct"],
    ["direct", "outbox"],
  ])("is ordered by its call: %s, then %s", async (...routes) => {
    const { app, other, index, versions } = await createOutboxQueue();
    for (const route of routes) {
      if (route === "direct") await other.enqueue(index, route, { debounce });
      else await app.db.transaction((tx) => app.enqueue(index, route, { debounce, tx }));
    }
    await app.start({ worker: false });
    await waitUntil(async () => (await app.db.execute("select from duesweep.live_jobs")).rows.length === 0);
    await app.stop();
    await app.run();
    expect(versions).toEqual([routes[1]]);
  });

  test.each(["running", "finished"])("repeats a newer request that is %s at its commit", async (state) => {
    const handler = createLatch();
    if (state === "finished") handler.open();
    const { app, other, index, versions, beginTransaction, database, queueDatabase } =
      await createOutboxQueue(() => handler.opened);
    await app.start(FAST_START_OPTIONS);
    const tx = await beginTransaction();
    await app.enqueue(index, "older", { debounce, tx });
    await other.enqueue(index, "newer", { debounce });
    await expect.poll(() => queueDatabase.query("select state from duesweep.jobs")).toEqual([{ state }]);
    await tx.query("commit");
    await expect.poll(() => database.query("select from duesweep.live_jobs")).toEqual([]);
    handler.open();
    await expect.poll(() => versions).toEqual(["newer", "newer"]);
  });
});
