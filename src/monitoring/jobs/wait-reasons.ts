import { sql } from "../../database/sql.ts";
import { QueueSelector } from "../../queue/capabilities.ts";
import { isRoutedByJobName, parseLane } from "../../queue/lanes.ts";
import { type Limit, ownsKey, parseScopedKey } from "../../queue/limits.ts";
import { IS_PENDING } from "../../queue/store/job-states.ts";
import type { LimitKind } from "../../queue/store/limit-store.ts";
import { formatCount, formatNumber, formatSeconds } from "../../util/format.ts";
import { type PartialResultScope, readRegistry } from "../read-context.ts";
import { ClusterState } from "../status/cluster-state.ts";
import { createCanRunPredicate } from "../status/queues.ts";
import type { JobSummary, LimitHolder, WaitReason } from "../types.ts";
import { getWindowStatus } from "../window-status.ts";

/** A live job, with the columns of `live_jobs` that the view `jobs` omits. */
export interface WaitingJob extends JobSummary {
  stage: string;
  slotKey: string | null;
  rateKey: string | null;
  batchId: string | null;
}

const MAX_LISTED_HOLDERS = 10;

/** Lists everything that keeps `job` from running. A part that cannot be read is a gap in `scope`. */
export async function listWaitReasons(scope: PartialResultScope, job: WaitingJob): Promise<WaitReason[]> {
  if (job.stage === "failed") return [];
  const cluster = await ClusterState.read(scope);
  if (job.state === "running") return listLeaseReasons(cluster, job);
  const reasons = [
    ...(await scope.tryReadList("wait reasons", () => listStageReasons(scope, job))),
    ...listPauseReasons(cluster, job),
    ...(await listSweepReasons(scope, cluster, job)),
    ...listWorkerReasons(cluster, job),
  ];
  if (reasons.length > 0 || scope.gaps.length > 0) return reasons;
  return [{ kind: "queued", message: `It waits for a free worker slot on the queue "${job.queue}".` }];
}

function listLeaseReasons({ processes }: ClusterState, { processId }: WaitingJob): WaitReason[] {
  if (!processes?.some(({ id, expired }) => id === processId && expired)) return [];
  const message = `The lease of its process, #${processId}, has expired. It waits for another process to rescue it.`;
  return [{ kind: "lease_expired", message }];
}

async function listStageReasons(scope: PartialResultScope, job: WaitingJob): Promise<WaitReason[]> {
  const { stage, state, slotKey, rateKey, batchId, error, runAt } = job;
  if (stage === "awaiting_slot" && slotKey !== null)
    return [await readConcurrencyReason(scope, job, slotKey)];
  if (stage === "awaiting_rate" && rateKey !== null) return [getRateReason(scope, job, rateKey)];
  if (stage === "awaiting_batch" && batchId !== null) return [await readBatchReason(scope, batchId)];
  if (state === "ready") return [];
  const message = error === null ? `It is scheduled for ${runAt}.` : `Its next attempt is at ${runAt}.`;
  return [{ kind: "scheduled", message }];
}

async function readConcurrencyReason(
  scope: PartialResultScope,
  job: WaitingJob,
  storedKey: string,
): Promise<WaitReason> {
  const { schema, indexScanSession } = scope.queueTables;
  const rows = await indexScanSession.query<LimitHolder & { total: number }>(sql`
    select id, name, claim is not null as "isRunning", process_id as "processId", count(*) over ()::integer as total
    from ${schema}.live_jobs where stage in ('awaiting_rate', 'ready') and slot_key = ${storedKey}
    order by claim is null, id limit ${MAX_LISTED_HOLDERS}`);
  const { group, key, limit, subject } = resolveLimit(scope, "concurrency", job, storedKey);
  const holderCount = rows[0]?.total ?? 0;
  const holders = rows.map(({ total, ...holder }) => holder);
  const holderTexts = holders.map(
    ({ id, name, isRunning }) => `#${id} (${name}, ${isRunning ? "running" : "not started"})`,
  );
  if (holderCount > holders.length) holderTexts.push(`${formatNumber(holderCount - holders.length)} more`);
  const usage = holderCount === 0 ? "No job holds it now." : `It is held by ${holderTexts.join(", ")}.`;
  const size = limit ? ` of ${formatNumber(limit.count)}` : "";
  const message = `It waits for the concurrency limit${size} of ${subject}. ${usage}`;
  return { kind: "concurrency", message, group, key, limit: limit?.count ?? null, holders, holderCount };
}

function getRateReason(scope: PartialResultScope, job: WaitingJob, storedKey: string): WaitReason {
  const { group, key, limit, subject } = resolveLimit(scope, "rate", job, storedKey);
  const rate = limit?.milliseconds
    ? `${formatNumber(limit.count)} per ${formatPeriod(limit.milliseconds)}`
    : null;
  const message = `It waits for the rate limit${rate ? ` of ${rate}` : ""} of ${subject}.`;
  return { kind: "rate", message, group, key, limit: rate };
}

function formatPeriod(milliseconds: number): string {
  return milliseconds % 1000 === 0 ? formatSeconds(milliseconds / 1000) : `${milliseconds}ms`;
}

/** The limit's size is not stored. It is known only if this process has the job's definition. */
function resolveLimit(
  { context }: PartialResultScope,
  kind: LimitKind,
  { name, entry }: WaitingJob,
  storedKey: string,
): { group: string; key: string | null; limit: Limit | undefined; subject: string } {
  const scoped = parseScopedKey(storedKey);
  if (!scoped) {
    const group = entry ?? storedKey;
    return { group, key: null, limit: undefined, subject: `the entry "${group}"` };
  }
  const definition = context.dependencies.settings.jobs.get(name);
  const limit = definition?.kind === "job" ? definition[kind] : undefined;
  const key = scoped.key === "*" ? null : scoped.key;
  return {
    group: scoped.scope,
    key,
    limit: ownsKey(limit, storedKey) ? limit : undefined,
    subject: `"${scoped.scope}"${key === null ? "" : `, for the key "${key}"`}`,
  };
}

async function readBatchReason({ queueTables }: PartialResultScope, batchId: string): Promise<WaitReason> {
  const statement = sql`
    select count(*)::integer as count from ${queueTables.schema}.live_jobs where batch_id = ${batchId} and ${IS_PENDING}`;
  const [row] = await queueTables.indexScanSession.query<{ count: number }>(statement);
  const pendingCount = row?.count ?? 0;
  const message = `It waits for the batch ${batchId}, which has ${formatCount(pendingCount, "pending job")}.`;
  return { kind: "batch", message, batchId, pendingCount };
}

function listPauseReasons(cluster: ClusterState, { queue, lane, entry }: WaitingJob): WaitReason[] {
  const reasons: WaitReason[] = [];
  if (cluster.isPaused("queue", queue))
    reasons.push({ kind: "queue_paused", message: `Its queue, "${queue}", is paused.` });
  if (cluster.isPaused("lane", lane))
    reasons.push({ kind: "entry_paused", message: `Its entry, "${entry}", is paused.` });
  return reasons;
}

async function listSweepReasons(
  scope: PartialResultScope,
  cluster: ClusterState,
  job: WaitingJob,
): Promise<WaitReason[]> {
  const lane = parseLane(job.lane);
  if (lane.kind !== "run" && lane.kind !== "record") return [];
  const { registry, gaps } = await readRegistry(scope.context, undefined);
  scope.gaps.push(...gaps);
  const entry = registry.findEntry(lane.name);
  const window = getWindowStatus(entry?.rule && entry.schedule, scope.context.now);
  const brokenMessage = cluster.findBrokenMessage(lane.name);
  const isLaneOwner = ({ name }: { name: string }): boolean => name === lane.name;
  const conflict = cluster.disputes.some(isLaneOwner)
    ? "running processes have different rules for it."
    : cluster.renames.find(isLaneOwner)?.reason;
  const reasons: WaitReason[] = [];
  if (window?.isOpen === false)
    reasons.push({ kind: "window", message: `Its sweep's window is closed until ${window.opensAt}.` });
  if (brokenMessage) reasons.push({ kind: "sweep_broken", message: `Its sweep is broken: ${brokenMessage}` });
  if (conflict) reasons.push({ kind: "sweep_waiting", message: `Its sweep is waiting: ${conflict}` });
  return reasons;
}

function listWorkerReasons({ processes }: ClusterState, job: WaitingJob): WaitReason[] {
  if (!processes) return [];
  const workers = processes.flatMap(({ expired, declaration }) =>
    !expired && declaration.worker ? [declaration] : [],
  );
  if (workers.some((worker) => createCanRunPredicate(worker)(job))) return [];
  if (workers.length === 0) return [{ kind: "no_worker", message: "No worker is running." }];
  if (!workers.some(({ queues }) => new QueueSelector(queues).servesQueue(job.queue)))
    return [{ kind: "queue_unserved", message: `No running worker serves its queue, "${job.queue}".` }];
  const missing = isRoutedByJobName(job.lane)
    ? `a handler for "${job.name}"`
    : `the entry "${job.entry ?? job.lane}"`;
  return [{ kind: "unknown_job", message: `No worker on the queue "${job.queue}" has ${missing}.` }];
}
