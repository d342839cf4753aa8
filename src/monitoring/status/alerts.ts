// The one list of alerts, which `duesweep status`, its `--check`, the metrics and the dashboard all show.

import { formatRecordLane, isRecordLane, PASS_JOB } from "../../queue/lanes.ts";
import { formatCount, formatNumber, formatSeconds, truncateText } from "../../util/format.ts";
import { type JobCountRow, type LiveJobCounts, sumCounts } from "../jobs/job-counts.ts";
import { describeSchemaProblems, isPersistentProblem } from "../schemas/schema-reads.ts";
import type { Alert, AlertKind, Gap, Status, SweepStatus, TaskStatus } from "../types.ts";
import { isFailedRun } from "./last-runs.ts";
import { isPartMissing } from "./missing-parts.ts";
import { describeUnknownJobs, listLongRunningJobWarnings } from "./process-descriptions.ts";
import { listReplicationWarnings } from "./replication-warnings.ts";

type StatusFields = Omit<Status, "alerts">;
type AlertSubject = Partial<Pick<Alert, "entry" | "jobs" | "jobId">>;

/** What alerts depend on, and `Status` omits. */
interface AlertInputs {
  /** Also true for the sweeps that the read leaves out. */
  hasEntries: boolean;
  liveCounts: LiveJobCounts;
  recordJobsByLane: Map<string, JobCountRow[]>;
}

/** Fewer failed attempts of a record count as transient, and are only a warning. */
const MIN_PERSISTENT_FAILURE_ATTEMPTS = 3;
const MAX_QUOTED_ERROR_LENGTH = 300;

export function listAlerts(status: StatusFields, inputs: AlertInputs): Alert[] {
  const alerts = [
    ...listProcessAlerts(status, inputs),
    ...listEntryAlerts(status),
    ...status.sweeps.flatMap((sweep) => [
      ...listSweepAlerts(sweep),
      ...listRecordAlerts(sweep, inputs.recordJobsByLane.get(formatRecordLane(sweep.name)) ?? []),
    ]),
    ...listJobAlerts(status, inputs),
    ...listDatabaseAlerts(status),
  ];
  return alerts.sort((a, b) => a.level.localeCompare(b.level));
}

/** A timeout counts, because the part that is missing could hide an error. */
export function failsCheck({ level, kind }: Alert): boolean {
  return level === "error" || kind === "read_timeout";
}

function* listProcessAlerts(status: StatusFields, { hasEntries }: AlertInputs): Iterable<Alert> {
  const { migrated, processes } = status;
  if (!migrated) {
    yield createError(
      "not_migrated",
      'Nothing has run on this database yet. Begin with "duesweep start" or "duesweep run".',
    );
    return;
  }
  if (isPartMissing(status, "processes")) return;
  if (!hasLiveWorker(status))
    yield createError(
      "no_worker",
      'No worker is running. Due records and jobs wait for "duesweep start" or "duesweep run".',
    );
  else if (hasEntries && !processes.some(({ alive, scheduler }) => alive && scheduler))
    yield createError("no_scheduler", "No scheduler is running, so no pass or task starts by itself.");
  for (const { alive, host, pid, running } of processes) {
    if (alive || !running) continue;
    const message = `The lease of ${host}:${pid} has expired, with ${formatCount(running, "job")} left for another process to rescue.`;
    yield createWarning("lease_expired", message);
  }
  for (const message of listLongRunningJobWarnings(status)) yield createWarning("long_running_jobs", message);
}

function* listEntryAlerts(status: StatusFields): Iterable<Alert> {
  const { fileError, disputes, renames, tasks, unknownJobs } = status;
  if (fileError !== null) yield createError("file_invalid", `recurring.yml cannot be loaded. ${fileError}`);
  for (const { name, difference } of disputes)
    yield createError("waiting", `${name} waits until its processes agree. ${difference}`, { entry: name });
  for (const { name, reason } of renames)
    yield createError("waiting", `${name} waits, because ${reason}`, { entry: name });
  // `no_worker` covers every task, and `unknownJobs` covers those with a waiting run.
  const reportsUnserved = hasLiveWorker(status);
  const reportedLanes = new Set(unknownJobs.map(({ lane }) => lane));
  for (const task of tasks) {
    const { name, state, lane, queue } = task;
    if (state === "failing") yield* listRunAlerts(task, "run");
    if (state === "unserved" && reportsUnserved && !reportedLanes.has(lane))
      yield createError("unserved", `No worker can run ${name} on the queue ${queue ?? "default"}.`, {
        entry: name,
      });
  }
}

function* listRunAlerts({ name, lastRun }: SweepStatus | TaskStatus, noun: "run" | "pass"): Iterable<Alert> {
  if (!isFailedRun(lastRun)) return;
  const message = `The last ${noun} of ${name} failed: ${formatError(lastRun.error)}`;
  yield createError("run_failed", message, { entry: name, jobId: lastRun.jobId });
}

function* listSweepAlerts(sweep: SweepStatus): Iterable<Alert> {
  const { name, state, hold, gaps, fileDifference, lockWaits } = sweep;
  const subject = { entry: name };
  yield* listGapAlerts(gaps, name);
  const schemaMessage = sweep.schemas && describeSchemaProblems(sweep.schemas);
  if (schemaMessage) {
    const createAlert = sweep.schemas?.worst.some(isPersistentProblem) ? createError : createWarning;
    yield createAlert("schemas", `${name}: ${schemaMessage}`, subject);
  }
  if (hold) yield createError("held", hold.message, subject);
  if (state !== "paused") yield* listRunAlerts(sweep, "pass");
  if (fileDifference && fileDifference.kind !== "invalid")
    yield createWarning("file_differs", fileDifference.message, subject);
  for (const { message } of lockWaits) yield createWarning("lock_wait", message, subject);
}

function* listRecordAlerts(sweep: SweepStatus, recordJobs: JobCountRow[]): Iterable<Alert> {
  const { name, failed, retrying, partial, intercepted, unusablePeriods, recordError, capped } = sweep;
  const subject = { entry: name };
  const lane = formatRecordLane(name);
  const formatRecords = (field: "failed" | "retrying", count: number): string =>
    `${capped.includes(field) ? "at least " : ""}${formatCount(count, `${field} record`)}`;
  const jobId = recordError?.jobId ?? null;
  const cause = recordError === null ? "" : ` Latest error: ${formatError(recordError.error)}`;
  if (failed) {
    const message = `${name} has ${formatRecords("failed", failed)}.${cause}`;
    yield createError("records_failed", message, { ...subject, jobId, jobs: { lane, state: "failed" } });
  }
  if (retrying) {
    const isPersistent = recordJobs.some(
      ({ state, errors }) =>
        state !== "failed" && (errors?.maxAttempts ?? 0) >= MIN_PERSISTENT_FAILURE_ATTEMPTS,
    );
    const message = `${name} has ${formatRecords("retrying", retrying)}.${failed ? "" : cause}`;
    yield (isPersistent ? createError : createWarning)("records_retrying", message, {
      ...subject,
      jobId: failed ? null : jobId,
      jobs: { lane },
    });
  }
  if (partial) {
    const message = `${name}: ${formatCount(partial, "record")} stopped being due in the last 24 hours, after earlier rounds had committed work.`;
    yield createWarning("partial", message, subject);
  }
  if (intercepted) {
    const message = `${name}: a trigger suppressed the action on ${formatCount(intercepted, "record")} in the last 24 hours.`;
    yield createWarning("intercepted", message, subject);
  }
  if (unusablePeriods) {
    const count = formatCappedCount(unusablePeriods, capped.includes("unusablePeriods"));
    const message = `${name}: records with a null, zero or negative period are never due: ${count}.`;
    yield createWarning("unusable_periods", message, subject);
  }
}

function* listJobAlerts({ unknownJobs }: StatusFields, { liveCounts }: AlertInputs): Iterable<Alert> {
  for (const jobs of unknownJobs) {
    const { name, queue, lane, count, capped } = jobs;
    const message = `${describeUnknownJobs(jobs)}: ${formatCappedCount(count, capped.length > 0)} waiting.`;
    yield createError("unserved", message, { jobs: { name, queue, ...(lane && { lane }) } });
  }
  // Records and passes are reported with their sweep.
  const failedJobs = liveCounts.groups.filter(
    ({ state, lane, name }) => state === "failed" && !isRecordLane(lane) && name !== PASS_JOB,
  );
  if (failedJobs.length === 0) return;
  const isCapped = failedJobs.some((group) => liveCounts.isCapped("failed", group));
  const message = `${isCapped ? "At least " : ""}${formatCount(sumCounts(failedJobs), "failed job")} must be retried or discarded.`;
  yield createError("jobs_failed", message, { jobs: { state: "failed" } });
}

function* listDatabaseAlerts(status: StatusFields): Iterable<Alert> {
  yield* listGapAlerts(status.gaps, null);
  for (const message of listReplicationWarnings(status)) yield createWarning("replication", message);
  if (!status.oldestTransaction) return;
  const { pid, application, state, seconds } = status.oldestTransaction;
  yield createWarning(
    "old_transaction",
    `A transaction has been open for ${formatSeconds(seconds)} and holds back vacuum: backend ${pid}${application && ` (${application})`}, ${state}.`,
  );
}

function listGapAlerts(gaps: Gap[], entry: string | null): Alert[] {
  const gapsByMessage = new Map(
    gaps.map((gap) => [`${entry === null ? "" : `${entry}: `}${gap.part}: ${gap.message}`, gap]),
  );
  return [...gapsByMessage].map(([message, { reason }]) =>
    reason === "slow"
      ? createWarning("read_timeout", message, { entry })
      : createError("read_error", message, { entry }),
  );
}

function hasLiveWorker({ processes }: StatusFields): boolean {
  return processes.some(({ alive, worker }) => alive && worker);
}

function formatCappedCount(count: number, isCapped: boolean): string {
  return `${formatNumber(count)}${isCapped ? "+" : ""}`;
}

function formatError(message: string | null): string {
  return truncateText(message?.replace(/\s+/g, " ") || "(no message)", MAX_QUOTED_ERROR_LENGTH);
}

function createError(
  kind: AlertKind,
  message: string,
  { entry = null, jobs = null, jobId = null }: AlertSubject = {},
): Alert {
  return { level: "error", kind, message, entry, jobs, jobId };
}

function createWarning(kind: AlertKind, message: string, subject?: AlertSubject): Alert {
  return { ...createError(kind, message, subject), level: "warning" };
}
