import { ConfigError } from "../errors.ts";
import { formatDuration, parseDuration } from "../schedule/duration.ts";
import { parseOption, throwInvalidOption, validateInteger, validateName } from "../util/validation.ts";

export interface InsertOptions {
  queue?: string;
  /** Smaller runs first. Default 0. */
  priority?: number;
  /** A period to wait, by the database's clock. */
  delay?: string;
  at?: Date;
  /** No attempt starts later than this period after the job's time. */
  expiresIn?: string;
}

export const INSERT_OPTIONS = ["queue", "priority", "delay", "at", "expiresIn"] as const;
export const LOWEST_PRIORITY = 2 ** 31 - 1;
export const HIGHEST_PRIORITY = -(2 ** 31);

/** Where and when jobs are queued. Jobs with equal parameters are inserted by one statement. */
export interface InsertParams {
  name: string;
  queue: string;
  /** As `formatLane` returns it. */
  lane: string;
  priority: number;
  /** Durations are strings that PostgreSQL parses as an interval. */
  delay?: string;
  at?: Date;
  expiresIn?: string;
  meta?: string;
  batchId?: string;
  /** Wait until the other jobs of the batch have ended. */
  followsBatch?: boolean;
  /** With `followsBatch`, run only if all of those jobs succeeded, or only if one did not. */
  batchCondition?: "success" | "failure" | undefined;
}

export function resolveInsertParams(
  owner: string,
  options: InsertOptions,
  defaults: InsertParams,
): InsertParams {
  const { queue, priority, delay, at, expiresIn } = options;
  if ((queue ?? priority ?? delay ?? at ?? expiresIn) === undefined) return defaults;
  if (delay !== undefined && at !== undefined)
    throw new ConfigError(`${owner} takes "delay" or "at", not both.`);

  const params = { ...defaults };
  const parseInterval = (name: string, period: string): string =>
    parseOption(`"${name}" of ${owner}`, () => formatDuration(parseDuration(period)));
  if (queue !== undefined) params.queue = validateName(`"queue" of ${owner}`, queue);
  if (priority !== undefined) {
    params.priority = validateInteger(`"priority" of ${owner}`, priority, HIGHEST_PRIORITY, LOWEST_PRIORITY);
  }
  if (delay !== undefined) params.delay = parseInterval("delay", delay);
  if (expiresIn !== undefined) params.expiresIn = parseInterval("expiresIn", expiresIn);
  if (at !== undefined) {
    const year = at instanceof Date ? at.getUTCFullYear() : Number.NaN;
    params.at = year >= 1 && year <= 9999 ? at : throwInvalidOption(`"at" of ${owner}`, "a valid Date", at);
  }
  return params;
}

/** The columns that differ between jobs with the same `InsertParams`. A class for the same reason as `ClaimedJob`. */
export class InsertRow {
  /** JSON text. */
  args: string;
  uniqueKey?: string | undefined;
  slotKey?: string | undefined;
  rateKey?: string | undefined;
  /** For a debounce request, `performance.now()` at its call. */
  calledAtMs?: number | undefined;

  constructor(args: string, slotKey: string | undefined, rateKey: string | undefined, uniqueKey?: string) {
    this.args = args;
    this.uniqueKey = uniqueKey;
    this.slotKey = slotKey;
    this.rateKey = rateKey;
  }
}

/** Dynamic schedules and process metadata store this as JSON, so its keys and those of its parts must not change. */
export interface InsertBatch {
  placement: InsertParams;
  items: InsertRow[];
  /** What to do if a live job has a row's unique key. Undefined if the rows have no keys. */
  onConflict?: "skip" | "replace" | undefined;
}

/** A job's id, which carries the type of its stored result to `waitForJob`. `resultType` does not exist at run time. */
export type JobId<Result = unknown> = string & { readonly resultType?: Result };

export interface EnqueueResult<Result = unknown> {
  /** Null for a duplicate, and for a job in the outbox of a separate queue database. */
  id: (unknown extends Result ? string : JobId<Result>) | null;
  isNew: boolean;
}
