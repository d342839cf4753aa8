import type { Database } from "../database/database.ts";
import type { QueueAdmin } from "../queue/admin.ts";
import { getLaneOwner, isRecordLane } from "../queue/lanes.ts";
import type { AdminStore, JobActionResult } from "../queue/store/admin-store.ts";
import type { JobFilter } from "../queue/store/job-filter.ts";
import { deleteMemory } from "../sweeps/memory.ts";
import { formatCount, formatNumber } from "../util/format.ts";

export type JobAction = "retry" | "discard" | "cancel";

export interface JobActionDependencies {
  appDatabase: Database;
  adminStore: AdminStore;
  queueAdmin: QueueAdmin;
  /** Returns a promise until the schema has been checked. */
  waitUntilReady(): Promise<void> | undefined;
}

/** Runs `retry()`, `discard()` or `cancel()`. Those return only `count`; the CLI and the dashboard report all. */
export async function runJobAction(
  dependencies: JobActionDependencies,
  action: JobAction,
  filter: JobFilter,
): Promise<JobActionResult> {
  const { adminStore, appDatabase, queueAdmin } = dependencies;
  await dependencies.waitUntilReady();
  if (action === "discard") return { count: await queueAdmin.discardJobs(filter) };
  if (action === "cancel") return queueAdmin.cancelJobs(filter);
  for (const { lane, keys } of await adminStore.listFailedKeys(filter)) {
    if (isRecordLane(lane))
      await deleteMemory(appDatabase, getLaneOwner(lane) as string, { keys, leftDueOnly: true });
  }
  return queueAdmin.retryJobs(filter);
}

/** The number of distinct `ids` that named no job in a state that allows the action. */
export function countSkippedIds({ count, duplicateCount = 0 }: JobActionResult, ids: string[] = []): number {
  return Math.max(new Set(ids.map(BigInt)).size - count - duplicateCount, 0);
}

/** Formats `result` as sentences. `verb` leads the first, and `noun` names the selected jobs. */
export function formatJobActionResult(verb: string, result: JobActionResult, noun = "job"): string {
  const { count, earlyCount = 0, pausedCount = 0, duplicateCount = 0, runningCount = 0 } = result;
  const remainingCount = count - earlyCount - runningCount;
  const sentences = [
    (remainingCount > 0 || count === 0) && `${verb} ${formatCount(remainingCount, noun)}.`,
    earlyCount > 0 && `Moved ${formatCount(earlyCount, "scheduled job")} to run now.`,
    pausedCount > 0 && `${formatNumber(pausedCount)} will wait until a paused queue or entry is resumed.`,
    duplicateCount > 0 &&
      `Discarded ${formatCount(duplicateCount, "failed job")} instead, because another job has the same unique key.`,
    runningCount > 0 &&
      `Requested the cancellation of ${formatCount(runningCount, "running job")}. A handler that ignores its signal may still succeed.`,
  ];
  return sentences.filter(Boolean).join(" ");
}
