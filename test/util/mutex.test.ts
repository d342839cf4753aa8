import { expect, test } from "vitest";
import { Mutex } from "../../src/util/mutex.ts";

test("a mutex runs callbacks one at a time in call order, also after a rejection", async () => {
  const mutex = new Mutex();
  const calls: string[] = [];
  const error = new Error("first failed");
  const results = Promise.allSettled([
    mutex.runExclusive(async () => {
      await new Promise(setImmediate);
      calls.push("first");
      throw error;
    }),
    mutex.runExclusive(async () => calls.push("second")),
  ]);
  await mutex.waitUntilIdle();
  expect(calls).toEqual(["first", "second"]);
  expect(await results).toEqual([
    { status: "rejected", reason: error },
    { status: "fulfilled", value: 2 },
  ]);
});
