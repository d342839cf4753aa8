import { millisecondsInterval, sql } from "../../database/sql.ts";
import { formatRecordLane, formatRunLane } from "../../queue/lanes.ts";
import { formatHoldMessage } from "../../sweeps/holds/hold-message.ts";
import {
  listLastPasses,
  readSweepStats,
  type SweepStatsRow,
} from "../../sweeps/inspection/history-queries.ts";
import { countRecordOutcomes } from "../../sweeps/record/record-outcomes.ts";
import { describeRule } from "../../sweeps/rule/rule.ts";
import { throwInvalidOption } from "../../util/validation.ts";
import { createUniqueKeyRange } from "../jobs/index-ranges.ts";
import { type JobCountRow, LiveJobCounts, sumCounts } from "../jobs/job-counts.ts";
import { describeLockWaits, readLockWaits } from "../lock-waits.ts";
import { isRowErrorGap, type PartialResultScope, type RegistryReadResult } from "../read-context.ts";
import { compareWithFile, diffRules } from "../rule-differences.ts";
import { readSchemaBacklog } from "../schemas/schema-status.ts";
import { type Backlog, readBacklog } from "../sweep-backlog.ts";
import { toPassSummary } from "../sweep-history.ts";
import type { Gap, Hold, OldTransaction, Status, SweepStatus } from "../types.ts";
import { getWindowStatus } from "../window-status.ts";
import { listAlerts } from "./alerts.ts";
import { ClusterState } from "./cluster-state.ts";
import { isFailedRun, LastRuns, readFinishedRuns } from "./last-runs.ts";
import { buildProcessStatuses, buildQueueStatuses, listUnknownJobs, readRecentQueueNames } from "./queues.ts";
import { ScheduleStatusBuilder } from "./schedule-status.ts";

const MIN_TRANSACTION_AGE_LEASES = 2;

export async function readStatus(
  { context, registry, gaps: registryGaps }: RegistryReadResult,
  sweepNames?: readonly string[],
): Promise<Status> {
  if (sweepNames !== undefined && !Array.isArray(sweepNames))
    throwInvalidOption('"sweeps"', "a list of names", sweepNames);
  const entries = registry.listEntries();
  const sweeps = sweepNames?.map((name) => registry.getSweep(name)) ?? registry.listSweeps();
  const names = sweeps.map(({ name }) => name);
  const scope = context.createScope();
  const reportedWaitsPromise = readLockWaits(scope, names);
  const runLanes = entries.map(({ name }) => formatRunLane(name));
  const historyPromise = Promise.all([readFinishedRuns(scope, runLanes), readRecentQueueNames(scope)]);
  const [clusterState, ticks, sweepStats, outcomes, passes, transaction, liveCounts, recordJobs, backlogs] =
    await Promise.all([
      ClusterState.read(scope),
      ScheduleStatusBuilder.readTicks(scope),
      scope.tryReadRows("holds and tallies", () => readSweepStats(scope.sweepTables, names)),
      scope.tryReadRows("record outcomes", () => countRecordOutcomes(scope.sweepTables, names)),
      scope.tryReadList("passes", () => listLastPasses(scope.sweepTables, names, 1)),
      scope.tryRead("oldestTransaction", () => findOldestTransaction(scope)),
      LiveJobCounts.read(scope),
      LiveJobCounts.read(scope, {}, [createUniqueKeyRange(names.map(formatRecordLane))]),
      Promise.all(
        sweeps.map((entry) =>
          (entry.rule.sweep.schemas ? readSchemaBacklog : readBacklog)(context.createScope(), entry),
        ),
      ),
    ]);
  const reportedWaits = await reportedWaitsPromise;
  const [finishedRuns, recentQueueNames] = await historyPromise;
  const lastRuns = new LastRuns(finishedRuns, liveCounts);
  const lockWaits = await Promise.all(
    sweeps.map((entry, index) =>
      describeLockWaits(
        context,
        entry,
        reportedWaits.get(entry.name) ?? [],
        (backlogs[index] as Backlog).gaps,
      ),
    ),
  );
  const scheduleStatus = new ScheduleStatusBuilder(ticks, clusterState, context.now);
  const statsByName = new Map(sweepStats?.map((stats) => [stats.name, stats]));
  const outcomesByName = new Map(outcomes?.map((counts) => [counts.name, counts]));
  const lastPassByName = new Map(passes.map((pass) => [pass.name, toPassSummary(pass)]));
  const jobsByLane = Map.groupBy(liveCounts.groups, ({ lane }) => lane);
  const recordJobsByLane = Map.groupBy(recordJobs.groups, ({ lane }) => lane);

  const statuses = sweeps.map((entry, index): SweepStatus => {
    const { name } = entry;
    const lane = formatRecordLane(name);
    const { due, capped, gaps, ...backlog } = backlogs[index] as Backlog;
    const brokenMessage = clusterState.findBrokenMessage(name);
    const lastRun = lastRuns.findRun(formatRunLane(name));
    const passFails = isFailedRun(lastRun);
    // An invalid row fails its own record. It breaks the sweep only if passes fail too.
    const isBrokenBy = (gap: Gap): boolean => gap.reason === "error" && (passFails || !isRowErrorGap(gap));
    if (brokenMessage !== undefined && !gaps.some(isBrokenBy))
      gaps.push({ part: "rule", reason: "error", message: brokenMessage });
    const stats = statsByName.get(name);
    const { held = null, handled = 0, skipped = 0 } = stats ?? {};
    if (recordJobs.isCapped("ready", { lane })) capped.push("queued", "retrying");
    if (liveCounts.isCapped("failed", { lane })) capped.push("failed");
    const queuedJobs = recordJobsByLane.get(lane)?.filter(({ state }) => state !== "failed") ?? [];
    const state = gaps.some(isBrokenBy) ? "broken" : clusterState.getSweepState(entry, sweepStats && held);
    const runState = passFails ? "failing" : lastRuns.isKnown ? "active" : null;
    return {
      name,
      due,
      queued: recordJobs.isKnown("ready") ? sumCounts(queuedJobs) : null,
      retrying: recordJobs.isKnown("ready")
        ? queuedJobs.reduce((sum, { errors }) => sum + (errors?.jobCount ?? 0), 0)
        : null,
      recordError: findLatestError([...queuedJobs, ...(jobsByLane.get(lane) ?? [])]),
      failed: liveCounts.countJobs("failed", jobsByLane.get(lane) ?? []),
      ...backlog,
      state: state === "active" ? runState : state,
      throttled: clusterState.isThrottled(name),
      held,
      hold: stats ? describeHold(stats) : null,
      lockWaits: lockWaits[index] ?? [],
      handled: sweepStats ? handled : null,
      skipped: sweepStats ? skipped : null,
      partial: outcomes ? (outcomesByName.get(name)?.partial ?? 0) : null,
      intercepted: outcomes ? (outcomesByName.get(name)?.intercepted ?? 0) : null,
      lastPass: lastPassByName.get(name) ?? null,
      lastRun,
      ...scheduleStatus.buildEntryTiming(entry),
      description: entry.description ?? null,
      table: entry.rule.sweep.table,
      queue: entry.queue ?? "default",
      rule: describeRule(entry.rule),
      fileDifference: compareWithFile(registry, entry),
      window: getWindowStatus(entry.schedule, context.now),
      capped,
      gaps,
    };
  });
  const queuesByJobName = new Map(
    context.dependencies.settings.jobs
      .values()
      .flatMap((job): [string, string][] => (job.kind === "job" ? [[job.name, job.insertParams.queue]] : [])),
  );
  const tasks = scheduleStatus.buildTaskStatuses(entries, lastRuns, queuesByJobName);
  const knownQueueNames = [
    ...[...entries, ...tasks].map(({ queue }) => queue),
    ...queuesByJobName.values(),
    ...recentQueueNames,
  ];
  const status: Omit<Status, "alerts"> = {
    now: context.now.toISOString(),
    migrated: context.migrated,
    fileError: registry.fileError?.message ?? null,
    sweeps: statuses,
    tasks,
    queues: buildQueueStatuses(
      liveCounts,
      clusterState,
      context.now,
      entries,
      knownQueueNames.flatMap((name) => name ?? []),
    ),
    processes: buildProcessStatuses(liveCounts, clusterState),
    disputes: clusterState.disputes,
    renames: clusterState.renames,
    unknownJobs: listUnknownJobs(liveCounts, clusterState, context, entries),
    oldestTransaction: transaction ?? null,
    replication: clusterState.replication,
    gaps: [...registryGaps, ...scope.gaps],
  };
  const hasEntries = entries.length + tasks.length > 0;
  return { ...status, alerts: listAlerts(status, { hasEntries, liveCounts, recordJobsByLane }) };
}

function findLatestError(groups: JobCountRow[]): SweepStatus["recordError"] {
  const summaries = groups.flatMap(({ errors }) => errors ?? []);
  const [newest] = summaries.sort((a, b) => Number(b.jobId) - Number(a.jobId));
  return newest ? { jobId: newest.jobId, error: newest.message } : null;
}

/** Null if the sweep is not held. */
function describeHold({ name, held, holdId, rule, baselineRule }: SweepStatsRow): Hold | null {
  if (held === null || rule === null) return null;
  return {
    id: holdId,
    reason: baselineRule ? "rule_change" : "hold_above",
    message: formatHoldMessage({ name, count: held, id: holdId, rule, baselineRule }),
    differences: diffRules(baselineRule, rule),
  };
}

/** PostgreSQL shows other roles' transactions only to members of `pg_read_all_stats`. */
async function findOldestTransaction(scope: PartialResultScope): Promise<OldTransaction | undefined> {
  const { databases, settings } = scope.context.dependencies;
  const rowsByDatabase = await Promise.all(
    databases.map((database, index) =>
      scope.createSession(database).query<OldTransaction>(sql`
        select pid, ${index === 0 ? "database" : "queueDatabase"}::text as database, application_name as application,
          state, extract(epoch from now() - xact_start)::float8 as seconds
        from pg_stat_activity
        where datname = current_database() and backend_type = 'client backend'
          and coalesce(backend_xmin, backend_xid) is not null
          and xact_start < now() - ${millisecondsInterval(settings.lease * MIN_TRANSACTION_AGE_LEASES)}
        order by xact_start limit 1`),
    ),
  );
  return rowsByDatabase.flat().sort((a, b) => b.seconds - a.seconds)[0];
}
