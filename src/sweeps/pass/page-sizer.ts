import type { EntryAction } from "../../config/entry.ts";
import type { SweepJob } from "../record-job.ts";

interface PageSample {
  recordCount: number;
  durationMs: number;
}

/** Below `efficientSize`, the duration of a page of fast rows is mostly round trips. */
const PAGE_SIZES = {
  action: { initialSize: 1, efficientSize: 10, maxSize: 5000 },
  bulk: { initialSize: 10, efficientSize: 100, maxSize: 1000 },
};
/** Up to this size pages grow faster. A new pass starts with at most this size. */
const SMALL_PAGE_SIZE = 100;
const GROWTH_FACTORS = { small: 10, large: 4 };
// A page's rows stay locked for its whole duration, and the application may be waiting for one of them.
// A cascade's page has several statements for each table, whose fixed cost a longer page spreads.
const TARGET_PAGE_DURATION_MS = { cascade: 50, other: 25 };
const MAX_TARGET_PAGE_DURATION_MS = 500;
/** A page shrinks below `efficientSize` if its rows would take longer than this. */
const SLOW_PAGE_DURATION_MS = 1000;
const MIN_STATEMENT_TIMEOUT_MS = 5000;

/** Chooses the number of records in a sweep's next page, from the durations of its previous pages. */
export class PageSizer {
  size: number;
  readonly #limits: (typeof PAGE_SIZES)["action"];
  readonly #holdsLocks: boolean;
  readonly #minTargetDurationMs: number;
  #targetDurationMs: number;
  #previous: PageSample | undefined;
  /** The latest page whose size differs from that of `#previous` by a factor of 2 or more. */
  #reference: PageSample | undefined;

  /** `job` is undefined for an action. */
  constructor(job: Pick<SweepJob, "transaction"> | undefined, work?: EntryAction) {
    this.#minTargetDurationMs =
      TARGET_PAGE_DURATION_MS[work?.kind === "delete" && work.cascade ? "cascade" : "other"];
    this.#targetDurationMs = this.#minTargetDurationMs;
    this.#limits = job ? PAGE_SIZES.bulk : PAGE_SIZES.action;
    this.#holdsLocks = job?.transaction !== false;
    this.size = this.#holdsLocks ? this.#limits.initialSize : SMALL_PAGE_SIZE;
  }

  /** The `statement_timeout` of an action's page. It bounds a page whose rows are much slower than earlier ones. */
  get statementTimeoutMs(): number {
    return Math.ceil(Math.max(MIN_STATEMENT_TIMEOUT_MS, 4 * (this.#previous?.durationMs ?? 0)));
  }

  /** The size outlives a pass, since a continuous sweep's passes are too short to reach a large one. */
  beginPass(): void {
    this.size = Math.min(this.size, SMALL_PAGE_SIZE);
  }

  /** Starts at the size of another schema's pages, since a small backlog would end before its pages have grown. */
  inheritSize({ size }: PageSizer): void {
    this.size = Math.min(size, SMALL_PAGE_SIZE);
  }

  recordTimeout(): void {
    this.size = 1;
    this.#previous = this.#reference = undefined;
  }

  /** Without growth, a sweep whose rows all fail would run one page for each record. */
  recordFailure(durationMs: number): void {
    if (durationMs < SLOW_PAGE_DURATION_MS && this.size < SMALL_PAGE_SIZE)
      this.size = Math.min(this.size * GROWTH_FACTORS.small, SMALL_PAGE_SIZE);
  }

  recordPage(recordCount: number, durationMs: number): void {
    const { efficientSize, maxSize } = this.#limits;
    const { minSize, rowMs } = this.#addSample({ recordCount, durationMs });
    if (recordCount === efficientSize)
      this.#targetDurationMs = Math.max(
        this.#minTargetDurationMs,
        Math.min(2 * durationMs, MAX_TARGET_PAGE_DURATION_MS),
      );
    // A page that was too slow shrinks in proportion. A fast one grows by the rows that fit into its spare time.
    const spareMs = this.#targetDurationMs - durationMs;
    const fittingSize = recordCount + spareMs / (spareMs > 0 ? rowMs : durationMs / recordCount);
    // Without a transaction no row is locked, so a slow handler needs no small pages.
    const targetSize = this.#holdsLocks ? Math.max(minSize, fittingSize) : maxSize;
    if (recordCount < this.size && targetSize > recordCount && minSize === efficientSize) return;
    const grownSize = Math.max(
      this.size * GROWTH_FACTORS.large,
      Math.min(this.size * GROWTH_FACTORS.small, SMALL_PAGE_SIZE),
    );
    this.size = Math.floor(Math.min(targetSize, grownSize, maxSize));
  }

  /**
   * Returns the smallest size worth using, and the cost of a row. Two pages of different sizes separate that from the
   * fixed cost of a page, such as one call to a slow service, which smaller pages would only multiply.
   */
  #addSample(sample: PageSample): { minSize: number; rowMs: number } {
    const { recordCount, durationMs } = sample;
    const previous = this.#previous;
    this.#previous = sample;
    if (previous) {
      const sizeRatio = recordCount / previous.recordCount;
      const haveRowsSlowed = durationMs > 2 * previous.durationMs * Math.max(sizeRatio, 1);
      if (haveRowsSlowed) this.#reference = undefined;
      else if (sizeRatio >= 2 || sizeRatio <= 1 / 2) this.#reference = previous;
    }
    const reference = this.#reference?.recordCount === recordCount ? undefined : this.#reference;
    const averageMs = durationMs / recordCount;
    const slopeMs = reference && (durationMs - reference.durationMs) / (recordCount - reference.recordCount);
    const rowMs = Math.max(Math.min(slopeMs ?? averageMs, averageMs), Number.EPSILON);
    const fixedMs = durationMs - rowMs * recordCount;
    // Pages of one record alone would never yield a reference.
    const lowerBound = !reference && recordCount === 1 ? 2 : 1;
    const affordableSize = Math.max(SLOW_PAGE_DURATION_MS, fixedMs) / rowMs;
    return { minSize: Math.min(Math.max(affordableSize, lowerBound), this.#limits.efficientSize), rowMs };
  }
}
