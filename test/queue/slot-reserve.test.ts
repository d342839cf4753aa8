import { expect, test } from "vitest";
import { QueueSelector } from "../../src/queue/capabilities.ts";
import { SlotReserve } from "../../src/queue/worker/slot-reserve.ts";
import { SlotShares } from "../../src/queue/worker/slot-shares.ts";

const CONCURRENCY = 10;
const LONG_DURATION_MS = 2000;

/** A round that begins at 0 ms, in which overdue long jobs hold `longJobCount` slots and a short lane is active. */
function beginRound(longJobCount: number, queues = ["*"]) {
  const shares = new SlotShares(new QueueSelector(queues), CONCURRENCY);
  const reserve = new SlotReserve(CONCURRENCY);
  const [long, short] = ["long", "short"].map((queue) => shares.getShare({ queue, lane: "" }));
  long.slowJobCount = longJobCount;
  reserve.recordActivity(short);
  const candidates = [-1, 0].map((priority) => ({
    share: long,
    priority: 0,
    range: { queue: "long", lane: "", priority, id: "0", until: priority },
  }));
  reserve.beginRound(candidates, 0);
  const getSlotLimit = (nowMs = 0) =>
    reserve.getSlotLimit(candidates[0], LONG_DURATION_MS, CONCURRENCY - longJobCount, {
      nowMs,
      nextReleaseAtMs: -1,
      lastChangeAtMs: 0,
    });
  return { shares, reserve, short, candidates, getSlotLimit };
}

test("a reservation outlasts a slow round, and ends in the next", () => {
  const { reserve, candidates, getSlotLimit } = beginRound(9);
  expect(getSlotLimit(5000)).toBe(0);
  reserve.beginRound(candidates, 5000);
  expect(getSlotLimit(5000)).toBeUndefined();
});

test("a short lane's activity lasts into the next round, however late it begins", () => {
  const { reserve, short, candidates, getSlotLimit } = beginRound(9);
  reserve.recordActivity(short);
  reserve.beginRound(candidates, 5000);
  expect(getSlotLimit(5000)).toBe(0);
});

test.each([2, 9])(
  "a lane with %i long jobs leaves a slot to a short lane that has used more slot time",
  (count) => {
    const { shares, short, getSlotLimit } = beginRound(count);
    shares.recordSlotTime(short, 9000);
    expect(getSlotLimit()).toBe(CONCURRENCY - count - 1);
  },
);

test("one claim takes every free slot for an earlier queue", () => {
  expect(beginRound(2, ["long", "short"]).getSlotLimit()).toBeUndefined();
});

test("a lane's backlog includes the ranges that the round did not reach", async () => {
  const { reserve, getSlotLimit } = beginRound(9);
  expect(getSlotLimit()).toBe(0);
  const mayTakeLastSlot = await reserve.checkBacklogs({
    countUnclaimedJobs: async (ranges) => ranges.map(({ priority }) => (priority === 0 ? CONCURRENCY : 0)),
  });
  expect(mayTakeLastSlot).toBe(false);
  expect(getSlotLimit()).toBe(0);
});
