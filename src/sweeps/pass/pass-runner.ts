// The steps that every pass takes, over one table (pass.ts) or over the schemas of an entry (schema-pass.ts).

import { NotifiedLoop } from "../../database/notifier.ts";
import { markPrepared, NOW, sql } from "../../database/sql.ts";
import { type AttemptResult, RELEASED, SUCCEEDED } from "../../queue/attempt-result.ts";
import { formatRecordLane } from "../../queue/lanes.ts";
import { RetryPolicy } from "../../queue/retry-policy.ts";
import { type Attempt, createStoppingError, JobAbortedError } from "../../queue/worker/attempt.ts";
import type { Runner } from "../../queue/worker/runner.ts";
import type { Service } from "../../util/polling-loop.ts";
import type { SweepDefinition } from "../compiled-sweep.ts";
import type { CompiledSweepCache } from "../compiled-sweep-cache.ts";
import { logHold } from "../holds/hold-message.ts";
import { buildRowCondition } from "../holds/hold-state.ts";
import type { ReviewResult } from "../holds/review-transaction.ts";
import { insertPassResult, type PassResult } from "../pass-history.ts";
import { InactiveRuleError } from "../record/record-transactions.ts";
import type { SweepContext } from "../sweep-context.ts";
import { createEmptyProgress, PassCheckpoints } from "./checkpoints.ts";
import type { Cutoff } from "./due-key-scanner.ts";
import { buildRecentStartSql } from "./full-scan-schedule.ts";
import type { PageProcessor } from "./page-processor.ts";
import type { RecordJobEnqueuer } from "./record-job-enqueuer.ts";
import type { RecordSelectionInput } from "./select-records.ts";

/** The stored arguments of a pass's job. `at` is when the pass was requested. */
export interface PassArguments {
  at: string;
  /** Set if the pass selects only the records that became due shortly before `at`. */
  isRecent?: true;
}

export interface PassStart {
  cutoff: Cutoff;
  /** Whether an interrupted pass has stored its progress. */
  hasCheckpoints: boolean;
}

/** One attempt of a pass. `runPass` calls its methods. */
export interface Pass {
  readonly start: PassStart;
  readonly jobEnqueuer: RecordJobEnqueuer;
  /** Empty if each record becomes a job. */
  readonly pageProcessors: readonly PageProcessor[];
  /** Skips stale jobs, and resumes or rolls back unfinished deletions. */
  reconcileEarlierWork(): Promise<void>;
  /** The running jobs of `otherLanes` may still be under the previous rule. */
  reviewDueRecords(otherLanes: string[]): Promise<ReviewResult>;
  selectRecords(input: RecordSelectionInput): Promise<void>;
  /** Reports the invalid rows or the schemas that the pass has left out. Also called for a held sweep. */
  reportProblems(): Promise<{ skippedSchemas: string[] }>;
}

export interface PassStrategy {
  /** Must call `beginPass`. */
  createPass(attempt: Attempt): Promise<Pass>;
  /** Returns undefined if `error` fails the attempt. */
  handleError(error: unknown): Promise<AttemptResult | undefined>;
}

const PASS_RETRY_POLICY = new RetryPolicy("a pass", {});
const PAUSE_POLL_INTERVAL_MS = 200;

/** Runs a sweep's passes, one at a time. An interrupted pass scans again from the beginning. */
export function createPassRunner(
  context: SweepContext,
  sweepCache: CompiledSweepCache,
  strategy: PassStrategy,
): Runner {
  const sweep = sweepCache.definition;

  async function perform(attempt: Attempt): Promise<AttemptResult> {
    let pass: Pass | undefined;
    const pausePoller = createPausePoller(context, attempt, sweepCache);
    pausePoller.start();
    try {
      await attempt.controller.runWithTimeout(async () => {
        using _scans = context.lockGate.monitor.monitorScans();
        pass = await strategy.createPass(attempt);
        await runPass(context, sweep, attempt, pass);
      });
      return SUCCEEDED;
    } catch (error) {
      if (error instanceof JobAbortedError)
        for (const pageProcessor of pass?.pageProcessors ?? []) pageProcessor.abandonPages(error);
      const result = await strategy.handleError(error);
      if (result) return result;
      if (!(error instanceof InactiveRuleError)) throw error;
      context.reconciler.invalidateRule(sweep.name);
      return RELEASED;
    } finally {
      void pausePoller.stop();
    }
  }

  return { perform, retries: PASS_RETRY_POLICY, concurrency: { count: 1 }, background: true };
}

export async function beginPass(
  { appDatabase, events, laneStore }: Pick<SweepContext, "appDatabase" | "events" | "laneStore">,
  sweep: SweepDefinition,
  { job }: Attempt,
): Promise<PassStart> {
  const { schema, longRunningPool: pool } = appDatabase;
  // An edited rule is not in force until it is accepted, but its pass must start, because the pass reviews it.
  const [row] = await pool.query<{ timestamp: string; hasCheckpoints: boolean }>(
    markPrepared(sql`
    select to_json(${NOW}) as timestamp,
      exists (select from ${schema}.pass_checkpoints where sweep = name) as "hasCheckpoints"
    from ${schema}.sweeps
    where ${buildRowCondition(sweep)} and (in_force or fingerprint is distinct from accepted_fingerprint)`),
  );
  if (!row) throw new InactiveRuleError();
  events.emit("pass:started", { name: sweep.name });

  // This pass supersedes the failed ones, so a persistent error shows as a single failed job.
  await laneStore.discardFailedRuns(job.lane);

  const { at, isRecent } = JSON.parse(job.args) as PassArguments;
  const pass = sweep.entry.sweep.repeat === "every_pass" ? (Date.parse(at) / 1000).toFixed(3) : undefined;
  const dueSince = isRecent && buildRecentStartSql(sql`${at}::timestamptz`);
  return { cutoff: { timestamp: row.timestamp, pass, dueSince }, hasCheckpoints: row.hasCheckpoints };
}

async function runPass(
  context: SweepContext,
  sweep: SweepDefinition,
  { job }: Attempt,
  pass: Pass,
): Promise<void> {
  const { appDatabase, logger, events, reportError } = context;
  const { start, jobEnqueuer } = pass;
  const { timestamp } = start.cutoff;
  const checkpoints = new PassCheckpoints(appDatabase, sweep.name, job.id, timestamp);
  const previous = start.hasCheckpoints ? await checkpoints.load() : createEmptyProgress(timestamp);
  const review = await reconcileAndReview(context, sweep, pass);
  if (!review.hold || review.approvedHoldIds !== null) {
    try {
      await pass.selectRecords({ review, checkpoints, previous: previous.selection, jobEnqueuer });
    } catch (error) {
      if (jobEnqueuer.enqueuedCount + countHandledRecords(pass) > 0)
        await checkpoints
          .save(jobEnqueuer.enqueuedCount)
          .catch((saveError) => reportError(`Pass of "${sweep.name}"`, saveError));
      throw error;
    }
  }
  const { skippedSchemas } = await pass.reportProblems();

  const enqueued = previous.enqueued + jobEnqueuer.enqueuedCount;
  const handled = previous.handled + countHandledRecords(pass);
  const result: PassResult = { name: sweep.name, enqueued, handled, held: review.hold?.count };
  await insertPassResult(appDatabase, previous.startedAt, result);
  if (enqueued + handled > 0) logger.info("A pass has ended", { entry: sweep.name, enqueued, handled });
  const holdMessage = review.hold && logHold(logger, sweep, review.hold);
  events.emit("pass:finished", {
    ...result,
    ...(holdMessage && { holdMessage }),
    ...(skippedSchemas.length > 0 && { skippedSchemas }),
  });
}

async function reconcileAndReview(
  { reconciler }: SweepContext,
  sweep: SweepDefinition,
  pass: Pass,
): Promise<ReviewResult> {
  // A rule that is not accepted may be a typo, under which every failed job would look stale.
  const wasInForce = reconciler.isInForce(sweep);
  if (wasInForce) await pass.reconcileEarlierWork();
  const review = await pass.reviewDueRecords([formatRecordLane(sweep.name)]);
  if (wasInForce) return review;
  await reconciler.reconcile();
  if (reconciler.isInForce(sweep)) await pass.reconcileEarlierWork();
  return review;
}

function countHandledRecords({ pageProcessors }: Pass): number {
  return pageProcessors.reduce((sum, { handledCount }) => sum + handledCount, 0);
}

/**
 * Aborts a pass whose entry or queue is paused. A pause only prevents claims, so a pass that is already claimed
 * would keep deleting for as long as it finds records. Also aborts the pass of a broken sweep, which could wait
 * indefinitely for capacity in its backlog.
 */
function createPausePoller(
  { pauseStore, notifier, reportError }: Pick<SweepContext, "pauseStore" | "notifier" | "reportError">,
  { job, controller }: Attempt,
  sweepCache: CompiledSweepCache,
): Service {
  return new NotifiedLoop(
    notifier,
    "paused",
    async () => {
      if (sweepCache.error || (await pauseStore.pollIsPaused(job.queue, job.lane)))
        controller.abort(createStoppingError());
      return PAUSE_POLL_INTERVAL_MS;
    },
    (error) => reportError(`Pause poller of lane "${job.lane}"`, error),
  );
}
