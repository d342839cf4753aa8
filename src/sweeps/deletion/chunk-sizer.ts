const TARGET_DURATION_MS = 15;
// A chunk smaller than this spends most of its time on planning and round trips, so it may take longer.
const MIN_EFFICIENT_SIZE = 250;
const SMALL_CHUNK_TARGET_DURATION_MS = 40;
const MAX_GROWTH_FACTOR = 4;
// Latency spikes slow a chunk of any size. So a small chunk shrinks only after this many slow ones in a row, or after
// one that takes longer than both `MAX_SPIKE_MS` and twice its target duration.
const ESTIMATE_COUNT = 8;
const MAX_SPIKE_MS = 500;

/** Adapts the number of rows that a batch locks and changes at once, through one foreign key. */
export class ChunkSizer {
  size = 1;
  readonly #maxSize: number;
  #minDurationMs = Number.POSITIVE_INFINITY;
  /** For each of the latest chunks, the size that would have taken the target duration. */
  #sizeEstimates: number[] = [];

  constructor(maxSize: number) {
    this.#maxSize = maxSize;
  }

  /** `durationMs` is the time that a full chunk has taken, without its descendants. */
  recordChunk(durationMs: number): void {
    // No chunk is faster than one of a single row, so a shorter duration dates from when the server was less busy.
    this.#minDurationMs = this.size === 1 ? durationMs : Math.min(this.#minDurationMs, durationMs);
    const isSmall = this.size < MIN_EFFICIENT_SIZE;
    const baseMs = isSmall ? SMALL_CHUNK_TARGET_DURATION_MS : TARGET_DURATION_MS;
    // The shortest duration is mostly round trips, which a smaller chunk would not save. The first chunk has one row,
    // which bounds the target. A constant bound would keep every chunk at one row if the round trips exceeded it.
    const targetMs = Math.max(baseMs, 2 * this.#minDurationMs);
    const factor = Math.min(targetMs / durationMs, MAX_GROWTH_FACTOR);
    const maxSpikeMs = Math.max(MAX_SPIKE_MS, 2 * targetMs);
    const earlierEstimates =
      isSmall && durationMs <= maxSpikeMs ? this.#sizeEstimates.slice(1 - ESTIMATE_COUNT) : [];
    // Rounding up would add a whole slow row to a chunk that already takes the target duration.
    const estimate = Math.max(Math.floor(this.size * factor), 1);
    this.#sizeEstimates = [...earlierEstimates, estimate];
    this.size = Math.min(Math.max(...this.#sizeEstimates), this.#maxSize);
  }
}
