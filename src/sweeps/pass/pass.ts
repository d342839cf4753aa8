import { setTimeout as sleep } from "node:timers/promises";
import { isWorkerNodeFailure } from "../../database/citus.ts";
import { isStatementError } from "../../database/errors.ts";
import { sql } from "../../database/sql.ts";
import { type AttemptResult, RELEASED, RETRY_SHORTLY } from "../../queue/attempt-result.ts";
import type { Attempt } from "../../queue/worker/attempt.ts";
import type { Runner } from "../../queue/worker/runner.ts";
import type { CompiledSweepCache } from "../compiled-sweep-cache.ts";
import { maintainDeletions } from "../deletion/pass-maintenance.ts";
import { reviewSweep } from "../holds/review.ts";
import { enqueueInvalidRecords } from "../invalid-rows/invalid-records.ts";
import { InvalidRowFilter } from "../invalid-rows/invalid-row-filter.ts";
import { LOCK_RETRY_DELAY_MS } from "../locks/lock-timeout.ts";
import { pruneMemory } from "../memory.ts";
import { LockConflictError } from "../record/record-transactions.ts";
import type { SweepContext } from "../sweep-context.ts";
import { scanDueKeys } from "./due-key-scanner.ts";
import { OutdatedSweepError, PageProcessor } from "./page-processor.ts";
import { PageSizer } from "./page-sizer.ts";
import { type PassContext, throwIfPassAborted } from "./pass-context.ts";
import { beginPass, createPassRunner, type Pass } from "./pass-runner.ts";
import { RecordJobEnqueuer } from "./record-job-enqueuer.ts";
import { selectRecords } from "./select-records.ts";
import { skipStaleJobs, skipStaleJobsByKey } from "./stale-jobs.ts";

type FullPassContext = PassContext<keyof SweepContext>;

/** Runs the passes of a sweep over one table. */
export function createTablePassRunner(context: SweepContext, sweepCache: CompiledSweepCache): Runner {
  const { entry, job } = sweepCache.definition;
  const pageSizer = new PageSizer(job, entry.work);
  return createPassRunner(context, sweepCache, {
    createPass: (attempt) => createTablePass(context, sweepCache, pageSizer, attempt),
    handleError: (error) => handlePassError(context, sweepCache, error),
  });
}

async function createTablePass(
  context: SweepContext,
  sweepCache: CompiledSweepCache,
  pageSizer: PageSizer,
  attempt: Attempt,
): Promise<Pass> {
  const { appDatabase, queueDatabase, laneStore } = context;
  const sweep = await sweepCache.getForPass();
  const start = await beginPass(context, sweep, attempt);
  const { cutoff } = start;
  const throwIfAborted = (): void => throwIfPassAborted(pass);
  const now = sql`${cutoff.timestamp}::timestamptz`;
  const invalidRows = new InvalidRowFilter(appDatabase, sweep, now, throwIfAborted);
  const pass: FullPassContext = { ...context, sweep, attempt, cutoff, invalidRows };
  const jobEnqueuer = new RecordJobEnqueuer(pass);
  const pageProcessor =
    sweep.job?.kind === "record" ? undefined : new PageProcessor(pass, jobEnqueuer, pageSizer, sweepCache);
  return {
    start,
    jobEnqueuer,
    pageProcessors: pageProcessor ? [pageProcessor] : [],
    reconcileEarlierWork: () => reconcileEarlierWork(pass),
    reviewDueRecords: (otherLanes) =>
      reviewSweep({
        appDatabase,
        queueDatabase,
        laneStore,
        sweep,
        cutoff,
        invalidRows,
        otherLanes,
        throwIfAborted,
      }),
    async selectRecords(input) {
      // The approvals expire with this pass, so it must reach all of their records.
      const dueSince = input.review.approvedHoldIds === null ? cutoff.dueSince : undefined;
      await selectRecords({ ...pass, cutoff: { ...cutoff, dueSince } }, input, pageProcessor);
      await pruneMemory(pass).catch(createStatementErrorHandler(pass));
    },
    async reportProblems() {
      await enqueueInvalidRecords(pass);
      return { skippedSchemas: [] };
    },
  };
}

async function handlePassError(
  { lockGate, reportError }: SweepContext,
  sweepCache: CompiledSweepCache,
  error: unknown,
): Promise<AttemptResult | undefined> {
  const { name, entry } = sweepCache.definition;
  if (error instanceof OutdatedSweepError) return RELEASED;
  if (error instanceof LockConflictError) {
    lockGate.blockSweep(name, error.conflict);
    return RELEASED;
  }
  if (lockGate.isLockError(error)) {
    // Not a snooze, since `run` does not wait for a scheduled job.
    if (!(await lockGate.blockOnTableLock(entry))) await sleep(LOCK_RETRY_DELAY_MS);
    return RELEASED;
  }
  // A backoff would outlast the outage, and a continuous sweep has no next scheduled pass.
  if (entry.schedule.continuous && isWorkerNodeFailure(error)) {
    reportError(`Pass of "${name}"`, error);
    return RETRY_SHORTLY;
  }
  // No worker claims the pass of a broken sweep, so the retry starts when the sweep has recovered.
  return (await sweepCache.isBrokenBy(error)) ? { kind: "retry", error, delayMs: 0 } : undefined;
}

export async function reconcileEarlierWork(pass: FullPassContext): Promise<void> {
  if (pass.cutoff.dueSince) {
    for await (const { keys } of scanDueKeys(pass.appDatabase, pass.invalidRows, pass.cutoff, () => []))
      await skipStaleJobsByKey(pass, keys).catch(createStatementErrorHandler(pass));
    return;
  }
  await maintainDeletions(pass).catch(createStatementErrorHandler(pass));
  await skipStaleJobs(pass).catch(createStatementErrorHandler(pass));
}

// Stored keys that cannot be cast after the key column's type has changed must not stop the sweep.
function createStatementErrorHandler({
  sweep,
  reportError,
  lockGate,
}: PassContext<"reportError" | "lockGate">): (error: unknown) => void {
  return (error) => {
    if (!isStatementError(error) || lockGate.isLockError(error)) throw error;
    reportError(`Pass of "${sweep.name}"`, error);
  };
}
