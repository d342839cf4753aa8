import { expect, test } from "vitest";
import { DutyCycleLimiter } from "../../src/util/duty-cycle-limiter.ts";

function getDelayAfterRuns(durationsMs) {
  const limiter = new DutyCycleLimiter(0.05);
  for (const durationMs of durationsMs) limiter.recordRun(durationMs);
  return limiter.getDelayMs(250);
}

test("consistently slow runs are limited to the duty cycle", () => {
  expect(getDelayAfterRuns([10_000, 10_000, 10_000])).toBeGreaterThan(180_000);
});

test("a single slow run does not delay the next", () => {
  expect(getDelayAfterRuns([10_000])).toBeLessThanOrEqual(250);
  expect(getDelayAfterRuns([1, 1, 1, 10_000])).toBeLessThanOrEqual(250);
});
