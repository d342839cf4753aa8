import { sql } from "../../database/sql.ts";
import type { ProcessMetadata } from "../../entries/process-metadata.ts";
import type { RegisteredEntry } from "../../entries/registered-entry.ts";
import { canRunJob, QueueSelector } from "../../queue/capabilities.ts";
import { formatRecordLane, formatRunLane, getLaneOwner } from "../../queue/lanes.ts";
import { LIVE_STATES } from "../../queue/store/job-states.ts";
import type { HourWindow } from "../../schedule/hour-window.ts";
import { type JobCountRow, type LiveJobCounts, sumCounts } from "../jobs/job-counts.ts";
import type { PartialResultScope, ReadContext } from "../read-context.ts";
import type { ProcessStatus, QueueStatus, UnknownJobs } from "../types.ts";
import type { ClusterState } from "./cluster-state.ts";

type WorkerConfig = Pick<ProcessMetadata, "queues" | "jobs" | "entries">;

const MAX_SCANNED_FINISHED_JOBS = 10_000;

/** The queues of the most recently finished jobs. A queue that its workers keep up with has no live job. */
export async function readRecentQueueNames(scope: PartialResultScope): Promise<string[]> {
  const { schema, indexScanSession } = scope.queueTables;
  const rows = await scope.tryReadList("recent queues", () =>
    indexScanSession.query<{ queue: string }>(sql`
      select distinct queue from (
        select queue from ${schema}.finished_jobs order by finished_at desc, id desc limit ${MAX_SCANNED_FINISHED_JOBS}) recent`),
  );
  return rows.map(({ queue }) => queue);
}

/** Lists the default queue, `knownNames`, and every queue that has jobs, is paused, or is named by a live worker. */
export function buildQueueStatuses(
  liveCounts: LiveJobCounts,
  clusterState: ClusterState,
  now: Date,
  entries: RegisteredEntry[],
  knownNames: string[],
): QueueStatus[] {
  const byQueue = Map.groupBy(liveCounts.groups, ({ queue }) => queue);
  const windows = new Map(entries.map(({ name, rule, schedule }) => [name, rule && schedule?.window]));
  const pausedNames = (clusterState.pauses ?? [])
    .filter(({ kind }) => kind === "queue")
    .map(({ name }) => name);
  const selectors = clusterState.workers?.map(({ queues }) => new QueueSelector(queues));
  const servedNames = (selectors ?? []).flatMap(({ patterns }) =>
    patterns.filter((pattern) => !pattern.endsWith("*")),
  );
  return [...new Set(["default", ...knownNames, ...byQueue.keys(), ...pausedNames, ...servedNames])]
    .sort()
    .map((name) => {
      const groups = byQueue.get(name) ?? [];
      const ready = groups.filter(
        ({ state, lane }) => state === "ready" && !isLaneSuspended(clusterState, lane),
      );
      const maxWaitMs = ready.reduce(
        (maxMs, group) => Math.max(maxMs, getWaitMs(group, windows.get(getLaneOwner(group.lane) ?? ""), now)),
        0,
      );
      return {
        name,
        paused: clusterState.isPaused("queue", name),
        workers: selectors?.filter((selector) => selector.servesQueue(name)).length ?? null,
        scheduled: liveCounts.countJobs("scheduled", groups),
        ready: liveCounts.countJobs("ready", groups),
        blocked: liveCounts.countJobs("blocked", groups),
        running: liveCounts.countJobs("running", groups),
        failed: liveCounts.countJobs("failed", groups),
        latencySeconds: liveCounts.isKnown("ready") ? maxWaitMs / 1000 : null,
        capped: LIVE_STATES.filter((state) => liveCounts.isCapped(state, { queue: name })),
      };
    });
}

export function getQueueState({ paused, workers }: QueueStatus): "paused" | "unserved" | "active" | null {
  if (paused) return "paused";
  if (paused === null || workers === null) return null;
  return workers === 0 ? "unserved" : "active";
}

/** No worker claims from the lanes of a broken, waiting or paused entry, however idle their queue is. */
function isLaneSuspended(clusterState: ClusterState, lane: string): boolean {
  const entryName = getLaneOwner(lane);
  if (entryName === undefined) return false;
  return (
    clusterState.findBrokenMessage(entryName) !== undefined ||
    clusterState.isWaiting(entryName) ||
    clusterState.isPaused("lane", lane) === true
  );
}

/** Time outside a sweep's window is not latency, so the wait starts no earlier than the window's current opening. */
function getWaitMs({ earliestRunAt }: JobCountRow, window: HourWindow | undefined, now: Date): number {
  const readyAt = window ? (window.findOpenSince(earliestRunAt, now) ?? now) : earliestRunAt;
  return +now - +readyAt || 0;
}

export function buildProcessStatuses(
  liveCounts: LiveJobCounts,
  { processes = [] }: ClusterState,
): ProcessStatus[] {
  return processes.map(
    ({
      id,
      host,
      pid,
      startedAt,
      heartbeatAt,
      expired,
      connections,
      longRunningJobs,
      declaration: metadata,
    }) => ({
      id,
      host,
      pid,
      startedAt: startedAt.toISOString(),
      heartbeatAt: heartbeatAt.toISOString(),
      alive: !expired,
      worker: metadata.worker,
      scheduler: metadata.scheduler,
      concurrency: metadata.concurrency,
      queues: [...metadata.queues],
      queueWeights: metadata.queueWeights ?? null,
      longRunningJobs: longRunningJobs ?? [],
      connections: connections?.database ?? null,
      queueConnections: connections?.queueDatabase ?? null,
      running: liveCounts.countJobs(
        "running",
        liveCounts.groups.filter(({ processId }) => processId === id),
      ),
    }),
  );
}

export function listUnknownJobs(
  liveCounts: LiveJobCounts,
  { processes }: ClusterState,
  { dependencies }: ReadContext,
  entries: RegisteredEntry[],
): UnknownJobs[] {
  if (!processes) return [];
  const workers = processes.flatMap(({ expired, declaration: metadata }) =>
    !expired && metadata.worker ? [metadata] : [],
  );
  const localConfig = {
    queues: ["*"],
    jobs: [...dependencies.settings.jobs.keys()],
    entries: entries.map(({ name }) => name),
  };
  const workerConfigs = workers.length > 0 ? workers : [localConfig];
  const canRunPredicates = workerConfigs.map(createCanRunPredicate);
  const queueSelectors = workerConfigs.map(({ queues }) => new QueueSelector(queues));
  const unknownGroups = liveCounts.groups.filter(
    (group) =>
      group.state !== "running" &&
      group.state !== "failed" &&
      !canRunPredicates.some((canRun) => canRun(group)),
  );
  const groupsByKey = Map.groupBy(unknownGroups, ({ name, lane, queue }) =>
    JSON.stringify([name, lane, queue]),
  );
  return [...groupsByKey.keys()].sort().map((groupKey) => {
    const groups = groupsByKey.get(groupKey) as [JobCountRow];
    const [{ name, lane, queue }] = groups;
    const isCapped = groups.some(
      (group) => liveCounts.isCapped(group.state, group) || !liveCounts.isKnown(group.state),
    );
    const isServed = queueSelectors.some((selector) => selector.servesQueue(queue));
    const reason = isServed ? "unknown_job" : "unserved_queue";
    return { name, lane, queue, reason, count: sumCounts(groups), capped: isCapped ? ["count"] : [] };
  });
}

export function createCanRunPredicate({
  queues,
  jobs,
  entries,
}: WorkerConfig): (job: Pick<JobCountRow, "queue" | "lane" | "name">) => boolean {
  const queueSelector = new QueueSelector(queues);
  const lanes = new Set(entries.flatMap((name) => [formatRunLane(name), formatRecordLane(name)]));
  return ({ queue, lane, name }) =>
    queueSelector.servesQueue(queue) && canRunJob({ jobNames: jobs, lanes }, lane, name);
}
