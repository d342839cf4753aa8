import { afterEach, expect, test, vi } from "vitest";
import { setLongTimeout, waitWithTimeout } from "../../src/util/timeout.ts";

const DAY_MS = 86_400_000;

afterEach(() => vi.useRealTimers());

test("a timeout of over 24.8 days does not fire early, and can be cancelled at any point", () => {
  vi.useFakeTimers();
  const firedTimers = [];
  setLongTimeout(60 * DAY_MS, () => firedTimers.push("kept"));
  const cancel = setLongTimeout(60 * DAY_MS, () => firedTimers.push("cancelled"));
  vi.advanceTimersByTime(60 * DAY_MS - 1);
  expect(firedTimers).toEqual([]);
  cancel();
  vi.advanceTimersByTime(1);
  expect(firedTimers).toEqual(["kept"]);
});

test("waiting with a timeout returns whether the promise resolved or rejected in time", async () => {
  expect(await waitWithTimeout(DAY_MS, Promise.resolve())).toBe(true);
  expect(await waitWithTimeout(DAY_MS, Promise.reject(new Error("No.")))).toBe(true);
  expect(await waitWithTimeout(1, new Promise(() => {}))).toBe(false);
});
