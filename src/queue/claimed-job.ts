import { decodeArguments } from "./args-codec.ts";
import type { AttemptTiming, JobInfo } from "./events.ts";
import type { JobProgress } from "./job-progress.ts";

/** The fencing token that every write to a claimed job must match. */
export interface ClaimToken {
  processId: number;
  /** Counts the process's claims. */
  number: number;
  /** `performance.now()` when the claim returned. */
  claimedAtMs: number;
  /** The database's time at the claim, in epoch milliseconds. `ClaimStore.claimJobs` sets it. */
  databaseTimeMs?: number;
}

/** The columns that are null for most jobs. */
export interface OptionalJobFields {
  attempts?: number;
  slotKey?: string;
  rateKey?: string;
  batchId?: string;
  expired?: boolean;
  meta?: string;
  progress?: string;
  /** Zero after an interrupted attempt: see `HAS_NEVER_STARTED`. */
  crashes?: number;
  isolatedCrashes?: number;
  cancelled?: boolean;
  debounced?: boolean;
}

/**
 * Never build the objects of a batch with an object literal. They outlive a scavenge together, so V8 would pretenure
 * the literal: it would allocate every later job in the old space, where garbage stays until a full collection.
 * V8 does not pretenure class instances.
 */
export class ClaimedJob {
  id: string;
  queue: string;
  lane: string;
  name: string;
  priority: number;
  /** JSON text. */
  args: string;
  optionalFields: OptionalJobFields | null;
  claim: ClaimToken;
  /** From `run_at` to the claim, by the database's clock. */
  waitBeforeClaimMs: number;
  /** From the claim to the start of the attempt. It and `runTimeMs` are set when an attempt that started has ended. */
  startDelayMs: number | null = null;
  runTimeMs: number | null = null;
  // The attempt sets the remaining fields, and only for a job that uses their feature.
  /** The last value of `setProgress`, which the completion stores. */
  declare reportedProgress?: JobProgress;
  /** Whether its completion sends the notification `jobs_settled`. */
  declare notifiesWaiters?: true;
  declare hasAddedToBatch?: true;
  /** The JSON of the steps that this attempt has stored. */
  declare savedSteps?: string;
  /** Matches the secret keys of a job that has a `redact` list. */
  declare keyPattern?: RegExp;
  /** The secrets in the `args` of this process's entries, if there are any. */
  declare entrySecrets?: readonly string[];

  constructor(
    { queue, lane, name, priority }: Pick<ClaimedJob, "queue" | "lane" | "name" | "priority">,
    claim: ClaimToken,
    id: string,
    args: string,
    optionalFields: OptionalJobFields | null,
    waitBeforeClaimMs: number,
  ) {
    this.id = id;
    this.queue = queue;
    this.lane = lane;
    this.name = name;
    this.priority = priority;
    this.args = args;
    this.optionalFields = optionalFields;
    this.claim = claim;
    this.waitBeforeClaimMs = waitBeforeClaimMs;
  }
}

/** A job's position in the index of ready jobs. */
export type ReadyIndexKey = Pick<ClaimedJob, "queue" | "lane" | "priority" | "id">;

export function getAttemptNumber(job: ClaimedJob): number {
  return (job.optionalFields?.attempts ?? 0) + 1;
}

export function toAttemptTiming({ waitBeforeClaimMs, startDelayMs, runTimeMs }: ClaimedJob): AttemptTiming {
  return { runTimeMs, queueWaitMs: startDelayMs === null ? null : waitBeforeClaimMs + startDelayMs };
}

export function toJobInfo(job: ClaimedJob): JobInfo {
  const { id, name, queue, lane } = job;
  const meta = decodeArguments(job.optionalFields?.meta ?? "{}") as JobInfo["meta"];
  return {
    id,
    name,
    queue,
    lane,
    args: decodeArgumentsOrRaw(job.args),
    attempt: getAttemptNumber(job),
    meta,
  };
}

/** SQL may have stored arguments that cannot be decoded. That fails their job, and must not fail a report of it. */
export function decodeArgumentsOrRaw(text: string): unknown {
  try {
    return decodeArguments(text);
  } catch {
    return JSON.parse(text);
  }
}
