import { expect, test } from "vitest";
import { ChunkSizer } from "../../src/sweeps/deletion/chunk-sizer.ts";

/** Records `chunkCount` chunks, and returns the size after each. */
function recordChunks(
  sizer: ChunkSizer,
  chunkCount: number,
  getDurationMs: (size: number, index: number) => number,
): number[] {
  return Array.from({ length: chunkCount }, (_, index) => {
    sizer.recordChunk(getDurationMs(sizer.size, index));
    return sizer.size;
  });
}

function createWarmSizer(): ChunkSizer {
  const sizer = new ChunkSizer(4000);
  recordChunks(sizer, 20, (size) => 1 + size * 0.4);
  expect(sizer.size).toBeGreaterThan(90);
  return sizer;
}

test("chunks of cheap rows stay large when most round trips are slow", () => {
  const latenciesMs = [10, 90, 150, 60, 200];
  const sizes = recordChunks(
    new ChunkSizer(4000),
    60,
    (size, index) => (latenciesMs[index % latenciesMs.length] as number) + size * 0.2,
  );
  expect(Math.min(...sizes.slice(30))).toBeGreaterThan(100);
});

test.each([[[300]], [[2000]], [[300, 900, 1100, 700]]])(
  "chunks of cheap rows grow when the round trips take %j ms",
  (latenciesMs) => {
    const sizes = recordChunks(
      new ChunkSizer(4000),
      60,
      (size, index) => (latenciesMs[index % latenciesMs.length] as number) + size * 0.2,
    );
    expect(Math.min(...sizes.slice(30))).toBeGreaterThan(100);
  },
);

test.each([60, 150, 600])(
  "chunks of cheap rows recover after the round trips slow down to %i ms",
  (latencyMs) => {
    const sizes = recordChunks(createWarmSizer(), 150, (size) => latencyMs + size * 0.2);
    expect(sizes.at(-1)).toBeGreaterThan(100);
  },
);

test.each([0, 5])("a chunk of slow rows has at most two, with round trips of %i ms", (latencyMs) => {
  const sizes = recordChunks(new ChunkSizer(4000), 30, (size) => latencyMs + size * 1000);
  expect(Math.max(...sizes)).toBeLessThanOrEqual(2);
});

test("chunks shrink when their rows stay slower", () => {
  const sizes = recordChunks(createWarmSizer(), 8, (size) => 1 + size * 4);
  expect(sizes.at(-1)).toBeLessThanOrEqual(10);
});

test("one very slow chunk shrinks the next", () => {
  expect(recordChunks(createWarmSizer(), 1, (size) => size * 100)).toEqual([1]);
});
