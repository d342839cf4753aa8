import { expect, test } from "vitest";
import { job } from "../../src/index.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { createQueue, range } from "./fixture.ts";

const sync = job("sync", (fails) => (fails === true ? Promise.reject(new Error("Down.")) : undefined), {
  attempts: 1,
});
const listIsNew = (results) => results.map(({ isNew }) => isNew);

describeIfAvailable("postgres", "unique jobs", () => {
  test("hold their key, within their name, until they have finished", async () => {
    const other = job("other", () => {});
    const { app, listJobs } = await createQueue([sync, other]);
    const unique = (key) => key;
    expect(listIsNew(await app.enqueueMany(sync, ["b", "a", "b"], { unique }))).toEqual([true, true, false]);
    const results = await app.enqueueMany(sync, ["c", "a"], { unique, queue: "elsewhere" });
    expect(results).toEqual([
      { id: (await listJobs()).at(-1).id, isNew: true },
      { id: null, isNew: false },
    ]);
    expect(await app.enqueue(other, null, { unique: "a" })).toMatchObject({ isNew: true });
    expect((await listJobs()).map(({ args }) => args).slice(0, 3)).toEqual(["b", "a", "c"]);

    await app.run();
    expect(await app.enqueue(sync, "a", { unique })).toMatchObject({ isNew: true });
  });

  test("are added once when processes race with overlapping lists", async () => {
    const { app, createSecondApp, listJobs } = await createQueue([sync]);
    const apps = [app, await createSecondApp(), await createSecondApp()];
    const keys = range(300).map(String);
    const unique = (key) => key;
    const results = await Promise.all(
      apps.flatMap((producer) => [
        producer.enqueueMany(sync, keys, { unique }),
        producer.enqueueMany(sync, keys.toReversed(), { unique }),
        Promise.all(keys.map((key) => producer.enqueue(sync, key, { unique }))),
      ]),
    );
    expect(listIsNew(results.flat()).filter(Boolean)).toHaveLength(300);
    expect(await listJobs()).toHaveLength(300);
  });

  test.each([
    ["rollback", true, "second"],
    ["commit", false, "first"],
  ])(
    "wait for an open transaction's %s, and block no other enqueue",
    async (statement, isNew, expectedArgs) => {
      const { app, beginTransaction, listJobs, waitForLockWaiter } = await createQueue([sync]);
      const tx = await beginTransaction();
      await app.enqueue(sync, "first", { tx, unique: "key" });
      const second = app.enqueue(sync, "second", { unique: "key" });
      await app.enqueue(sync, "concurrent");
      await waitForLockWaiter();

      await tx.query(statement);
      expect(await second).toMatchObject({ isNew });
      expect((await listJobs()).map(({ args }) => args).sort()).toEqual(["concurrent", expectedArgs]);
    },
  );

  test("leave connections for other enqueues while many wait for a key in an open transaction", async () => {
    const { app, beginTransaction, waitForLockWaiter } = await createQueue([sync]);
    const tx = await beginTransaction();
    await app.enqueue(sync, 1, { unique: "held", tx });
    const waiting = Promise.all(range(8).map(() => app.enqueue(sync, 2, { unique: "held" })));
    await waitForLockWaiter();

    for (const n of range(3)) expect((await app.enqueue(sync, n)).isNew).toBe(true);
    await tx.query("rollback");
    expect(listIsNew(await waiting).filter(Boolean)).toEqual([true]);
  });

  test("release their key when they fail, and a retry yields to the newer job", async () => {
    const { app, listStates } = await createQueue([sync]);
    for (const unique of ["a", "a", "b"]) {
      expect(await app.enqueue(sync, true, { unique })).toMatchObject({ isNew: true });
      await app.run();
    }
    await app.enqueue(sync, false, { unique: "b" });

    expect(await app.retry({ state: "failed" })).toBe(1);
    expect(await listStates()).toEqual(["discarded", "ready", "discarded", "ready"]);
    await app.run();
    expect(await listStates()).toEqual(["discarded", "failed", "discarded", "succeeded"]);
  });
});
