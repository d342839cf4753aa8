import { DateTime } from "luxon";
import type { RegisteredSweep } from "../entries/registered-entry.ts";
import { type BacklogCount, countDueBacklog } from "../sweeps/inspection/backlog-counts.ts";
import type { CountOptions } from "../sweeps/inspection/counts.ts";
import { countUpcoming, estimateUpcoming } from "../sweeps/inspection/forecast-queries.ts";
import type { DuePredicate } from "../sweeps/rule/predicate.ts";
import { throwInvalidOption, validateInteger } from "../util/validation.ts";
import { QueryTimeoutError } from "./query-scheduler.ts";
import type { PartialResultScope, RegistryReadResult } from "./read-context.ts";
import { compareWithFile } from "./rule-differences.ts";
import { forecastSchemas } from "./schemas/schema-status.ts";
import type { Bucket, Forecast, ForecastOptions, SweepForecast } from "./types.ts";

const DEFAULT_BUCKET_COUNT = { hour: 24, day: 30 };
const MAX_INITIAL_COUNT = 10_000;
/** Without `countUpTo`, the exact counts of one sweep's buckets read about this many records in total. */
const DEFAULT_MAX_REFINED_COUNT = 50_000;
const MAX_BUCKET_COUNT = 366;

export async function forecastSweeps(
  { context, registry, gaps }: RegistryReadResult,
  name: string | undefined,
  { by = "day", count, countUpTo }: ForecastOptions,
): Promise<Forecast> {
  const entries = name === undefined ? registry.listSweeps() : [registry.getSweep(name)];
  if (by !== "hour" && by !== "day") throwInvalidOption('"by"', '"hour" or "day"', by);
  const length = validateInteger('"count"', count ?? DEFAULT_BUCKET_COUNT[by], 1, MAX_BUCKET_COUNT) + 1;
  const { timeZone } = context.dependencies.settings;
  const now = DateTime.fromJSDate(context.now, { zone: timeZone });
  const edges = Array.from({ length }, (_, index) =>
    now
      .plus({ [by]: index })
      .startOf(by)
      .toJSDate(),
  );
  // Estimate every sweep before refining any, so that one slow sweep cannot use up the time limit of the others.
  const drafts = await Promise.all(
    entries.map((entry) => estimateForecast(context.createScope(), entry, edges)),
  );
  const sweeps = await Promise.all(
    drafts.map(async (draft): Promise<SweepForecast> => {
      const sweep = await (draft.entry.rule.sweep.schemas
        ? forecastSchemas(draft.scope, draft.entry, edges)
        : refineForecast(
            draft,
            countUpTo === undefined ? DEFAULT_MAX_REFINED_COUNT : Number.POSITIVE_INFINITY,
          ));
      return {
        ...sweep,
        fileDifference: compareWithFile(registry, draft.entry),
        gaps: [...gaps, ...sweep.gaps],
      };
    }),
  );
  return { now: context.now.toISOString(), by, timeZone, sweeps };
}

interface BucketRange {
  from: number;
  to: number;
  /** The estimated number of records. */
  size: number;
}

interface ForecastDraft {
  entry: RegisteredSweep;
  scope: PartialResultScope;
  due: BacklogCount | undefined;
  histogram: Histogram | undefined;
}

async function estimateForecast(
  scope: PartialResultScope,
  entry: RegisteredSweep,
  edges: Date[],
): Promise<ForecastDraft> {
  if (entry.rule.sweep.schemas) return { entry, scope, due: undefined, histogram: undefined };
  const { appTables } = scope;
  const predicate = await scope.tryRead("rule", () => scope.compileRule(entry.name, entry.rule));
  const [histogram, due] = await Promise.all([
    predicate?.rule.dueColumn &&
      scope.tryRead("buckets", () => Histogram.estimate(appTables, predicate, edges)),
    predicate && scope.tryRead("due", () => countDueBacklog(appTables, predicate)),
  ]);
  return { entry, scope, due, histogram };
}

async function refineForecast(
  { entry: { name }, scope, due, histogram }: ForecastDraft,
  maxRefinedCount: number,
): Promise<Omit<SweepForecast, "fileDifference">> {
  if (histogram) await scope.tryRead("buckets", () => histogram.refine(maxRefinedCount));
  const capped: SweepForecast["capped"] = due?.isCapped ? ["due"] : [];
  return { name, due: due?.count ?? null, buckets: histogram?.buckets ?? [], capped, gaps: scope.gaps };
}

/** The number of a sweep's records that fall due between each pair of consecutive `edges`. */
class Histogram {
  readonly buckets: Bucket[];
  readonly #countOptions: CountOptions;
  readonly #predicate: DuePredicate;
  readonly #edges: Date[];

  /** Counts exactly below `MAX_INITIAL_COUNT` records, and otherwise estimates from a table sample. */
  static async estimate(
    countOptions: CountOptions,
    predicate: DuePredicate,
    edges: Date[],
  ): Promise<Histogram> {
    const histogram = new Histogram(countOptions, predicate, edges);
    const isComplete = await histogram.#countRange(
      0,
      edges.length - 1,
      Math.min(countOptions.countLimit, MAX_INITIAL_COUNT),
    );
    if (!isComplete)
      applyLowerBounds(histogram.buckets, await estimateUpcoming(countOptions, predicate, edges));
    return histogram;
  }

  private constructor(countOptions: CountOptions, predicate: DuePredicate, edges: Date[]) {
    this.buckets = edges.slice(0, -1).map((edge) => ({ at: edge.toISOString(), count: 0, estimated: true }));
    this.#countOptions = countOptions;
    this.#predicate = predicate;
    this.#edges = edges;
  }

  /** Replaces estimates below the count limit with exact counts, earliest first, up to `maxCount` records or the time limit. */
  async refine(maxCount: number): Promise<void> {
    let remainingCount = maxCount;
    const { countLimit } = this.#countOptions;
    try {
      for (const { from, to, size } of groupCountableRanges(this.buckets, countLimit)) {
        remainingCount -= size;
        if (remainingCount < 0) return;
        await this.#countRange(from, to, countLimit);
      }
    } catch (error) {
      if (!(error instanceof QueryTimeoutError)) throw error;
    }
  }

  /** Returns whether the count stayed below `countLimit`. A capped count is still a lower bound for the estimates. */
  async #countRange(from: number, to: number, countLimit: number): Promise<boolean> {
    const edges = this.#edges.slice(from, to + 1);
    const counts = await countUpcoming({ ...this.#countOptions, countLimit }, this.#predicate, edges);
    const buckets = this.buckets.slice(from, to);
    const isComplete = counts.reduce((sum, count) => sum + count) < countLimit;
    if (isComplete) for (const bucket of buckets) Object.assign(bucket, { count: 0, estimated: false });
    applyLowerBounds(buckets, counts);
    return isComplete;
  }
}

function applyLowerBounds(buckets: Bucket[], counts: number[]): void {
  for (const [index, bucket] of buckets.entries()) bucket.count = Math.max(bucket.count, counts[index] ?? 0);
}

/**
 * Groups adjacent estimated buckets into ranges that one query counts. A range stays below half of `countLimit`,
 * as a margin for underestimates.
 */
function groupCountableRanges(buckets: Bucket[], countLimit: number): BucketRange[] {
  const ranges: BucketRange[] = [];
  for (const [index, { count, estimated }] of buckets.entries()) {
    if (!estimated || count >= countLimit) continue;
    const last = ranges.at(-1);
    if (last?.to === index && last.size + count < countLimit / 2) {
      last.to++;
      last.size += count;
    } else {
      ranges.push({ from: index, to: index + 1, size: count });
    }
  }
  return ranges;
}
