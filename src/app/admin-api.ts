import type { Database } from "../database/database.ts";
import { sql } from "../database/sql.ts";
import { EntryRegistry } from "../entries/entry-registry.ts";
import type { RegistryDependencies } from "../entries/sources.ts";
import { type TriggerDependencies, triggerEntry } from "../entries/trigger-entry.ts";
import { ConfigError } from "../errors.ts";
import { type ShortenAuditOptions, shortenAuditLog } from "../monitoring/audit-log.ts";
import type { MonitoringDependencies } from "../monitoring/read-context.ts";
import { qualifyKey } from "../monitoring/schemas/schema-reads.ts";
import type { SchemaOption } from "../monitoring/types.ts";
import type { QueueAdmin } from "../queue/admin.ts";
import type { EventSink, PauseTarget } from "../queue/events.ts";
import { formatRecordLane, formatRunLane, formatScheduleLane } from "../queue/lanes.ts";
import type { AdminStore } from "../queue/store/admin-store.ts";
import type { JobFilter } from "../queue/store/job-filter.ts";
import type { PauseStore } from "../queue/store/pause-store.ts";
import { toRecurringTask } from "../scheduler/dynamic-schedules.ts";
import { enqueueRunsNow } from "../scheduler/enqueue-runs.ts";
import { readTicks, type ScheduleRow } from "../scheduler/schedule-store.ts";
import type { ShortenAuditResult } from "../sweeps/audit/audit-retention.ts";
import type { RestoreReport } from "../sweeps/deletion/archive/restorer.ts";
import { approveHold } from "../sweeps/holds/approval.ts";
import { normalizeKey } from "../sweeps/inspection/normalize-key.ts";
import { deleteMemory } from "../sweeps/memory.ts";
import { buildLiveRecordJobsSql } from "../sweeps/record-job-queries.ts";
import { toIndexKey } from "../sweeps/rule/index-key.ts";
import { isSweep, toFingerprintedRule } from "../sweeps/rule/rule.ts";
import { parseKeySchema } from "../sweeps/schemas/schema-key.ts";
import { validateInteger, validateName, validateOptionKeys, validateRecordKey } from "../util/validation.ts";
import { runJobAction } from "./job-actions.ts";
import { type RestoreTarget, restoreRecords } from "./restore.ts";
import { findSweptTable, scopeToSchema } from "./swept-table.ts";

export type { PauseTarget };

export interface ApproveOptions {
  /** The `hold.id` that was reviewed. The approval covers the records held up to then, under that rule. */
  hold?: number | undefined;
  /** Rejects a hold of more records than this. */
  upTo?: number | undefined;
}

/** The admin operations. Each takes effect for all processes. */
export interface AdminApi {
  /** Runs the matching failed and retrying jobs now. Returns their count. */
  retry(filter: JobFilter): Promise<number>;
  /** Runs a sweep on one record again, even if it is marked as processed. Returns whether the key was known. */
  retryRecord(name: string, key: string, options?: SchemaOption): Promise<boolean>;
  /** Moves the matching jobs that are not running to the history. Returns their count. */
  discard(filter: JobFilter): Promise<number>;
  /** Cancels the matching waiting jobs, and aborts the `signal` of running ones. Returns their count. */
  cancel(filter: JobFilter): Promise<number>;
  /** Pausing a sweep also pauses its record jobs. */
  pause(target: PauseTarget): Promise<void>;
  resume(target: PauseTarget): Promise<void>;
  /** Approves a sweep's held records, and returns their number. Throws if the options do not match the hold. */
  approve(name: string, options?: ApproveOptions): Promise<number>;
  /** Enqueues a run of the entry now, for any worker. A sweep's pass waits for its window. */
  trigger(name: string): Promise<void>;
  /** Restores records from the copies of `archive_for`. With a single key, throws if that record is not restored. */
  restore(name: string, target: RestoreTarget, options?: SchemaOption): Promise<RestoreReport>;
  /** Shortens the retention of a sweep's stored audit entries, and deletes those that are older. */
  shortenAudit(name: string, options: ShortenAuditOptions): Promise<ShortenAuditResult>;
}

export interface AdminApiDependencies extends RegistryDependencies, TriggerDependencies {
  adminStore: AdminStore;
  pauseStore: PauseStore;
  queueAdmin: QueueAdmin;
  events: EventSink;
  /** Returns a promise until the schema has been checked. */
  waitUntilReady(): Promise<void> | undefined;
}

export function createAdminApi(dependencies: AdminApiDependencies & MonitoringDependencies): AdminApi {
  const { queueAdmin, events } = dependencies;
  const withSchemaCheck =
    <Args extends unknown[], Result>(operation: (...args: Args) => Promise<Result>) =>
    async (...args: Args): Promise<Result> => {
      await dependencies.waitUntilReady();
      return operation(...args);
    };
  return {
    retry: async (filter) => (await runJobAction(dependencies, "retry", filter)).count,
    retryRecord: withSchemaCheck((name, key, options = {}) => retryRecord(dependencies, name, key, options)),
    discard: async (filter) => (await runJobAction(dependencies, "discard", filter)).count,
    cancel: async (filter) => (await runJobAction(dependencies, "cancel", filter)).count,
    pause: withSchemaCheck(async (target) => {
      await queueAdmin.pause(...(await resolvePauseTarget(dependencies, target)));
      events.emit("paused", target);
    }),
    resume: withSchemaCheck(async (target) => {
      await queueAdmin.resume(...(await resolvePauseTarget(dependencies, target)));
      events.emit("resumed", target);
    }),
    approve: withSchemaCheck((name, options = {}) => approveSweep(dependencies, name, options)),
    shortenAudit: (name, options) => shortenAuditLog(dependencies, name, options),
    trigger: withSchemaCheck((name) => triggerRun(dependencies, name)),
    restore: withSchemaCheck((name, target, options = {}) =>
      restoreRecords(dependencies, name, target, options),
    ),
  };
}

async function retryRecord(
  dependencies: AdminApiDependencies,
  name: string,
  givenKey: string,
  options: SchemaOption,
): Promise<boolean> {
  validateOptionKeys("retryRecord()", options, ["schema"]);
  const { rule } = (await loadRegistry(dependencies)).getEntry(name);
  const inputKey = qualifyKey(name, rule, givenKey, options.schema);
  // The key as typed goes first, since a stored key need not fit the table's current key columns.
  if (await retryStoredKey(dependencies, name, validateRecordKey(inputKey))) return true;
  const appDatabase = await scopeToSchema(dependencies.appDatabase, rule, parseKeySchema(inputKey));
  const sweptTable = rule && (await findSweptTable(appDatabase, rule));
  const key = sweptTable ? await normalizeKey(appDatabase.longRunningPool, sweptTable, inputKey) : inputKey;
  return key !== inputKey && retryStoredKey(dependencies, name, key);
}

async function retryStoredKey(
  dependencies: AdminApiDependencies,
  name: string,
  key: string,
): Promise<boolean> {
  const { queueDatabase, appDatabase, queueAdmin } = dependencies;
  const deletedCount = await deleteMemory(appDatabase, name, { keys: [key], leftDueOnly: false });
  const jobs = await queueDatabase.maintenancePool.query<{ id: string }>(sql`
    select id from ${buildLiveRecordJobsSql(queueDatabase, name)} and unique_key = ${toIndexKey(key)}`);
  if (jobs.length > 0) await queueAdmin.retryJobs({ ids: jobs.map(({ id }) => id) });
  else if (deletedCount > 0) await triggerRun(dependencies, name);
  return jobs.length + deletedCount > 0;
}

async function approveSweep(
  dependencies: AdminApiDependencies,
  name: string,
  options: ApproveOptions,
): Promise<number> {
  await validateEntryExists(dependencies, name);
  validateOptionKeys("approve()", options, ["hold", "upTo"]);
  const { hold, upTo } = options;
  if (hold !== undefined) validateInteger('"hold"', hold, 1, Number.MAX_SAFE_INTEGER);
  if (upTo !== undefined) validateInteger('"upTo"', upTo, 1, Number.MAX_SAFE_INTEGER);
  const approvedCount = await approveHold(dependencies.appDatabase, name, {
    holdId: hold,
    upTo,
    fingerprint: findFileFingerprint(dependencies, name),
  });
  await triggerRun(dependencies, name);
  return approvedCount;
}

/** Returns undefined if recurring.yml is invalid or lacks the sweep. */
function findFileFingerprint(dependencies: RegistryDependencies, sweepName: string): string | undefined {
  try {
    const entry = dependencies.readRecurring()?.entries.find(({ name }) => name === sweepName);
    return entry && isSweep(entry) ? toFingerprintedRule(entry).fingerprint : undefined;
  } catch (error) {
    if (error instanceof ConfigError) return undefined;
    throw error;
  }
}

async function triggerRun(dependencies: TriggerDependencies, name: string): Promise<void> {
  const dynamicSchedule = await findDynamicSchedule(dependencies.queueDatabase, name);
  if (dynamicSchedule) return enqueueRunsNow(dependencies, [toRecurringTask(dynamicSchedule)]);
  await triggerEntry(dependencies, await loadRegistry(dependencies), name);
}

async function resolvePauseTarget(
  dependencies: RegistryDependencies,
  target: PauseTarget,
): Promise<[kind: "queue" | "lane", names: string[]]> {
  validateOptionKeys("pause() or resume()", target, ["queue", "entry"]);
  if ("queue" in target === "entry" in target) throw new ConfigError('Name either a "queue" or an "entry".');
  if ("queue" in target) return ["queue", [validateName('"queue"', target.queue)]];
  const { entry } = target;
  if (await findDynamicSchedule(dependencies.queueDatabase, entry))
    return ["lane", [formatScheduleLane(entry)]];
  await validateEntryExists(dependencies, entry);
  return ["lane", [formatRunLane(entry), formatRecordLane(entry)]];
}

// A running process has published its entries in its metadata, so the registry does not need the local runtime.
function loadRegistry(dependencies: RegistryDependencies): Promise<EntryRegistry> {
  return EntryRegistry.load(dependencies, undefined);
}

async function validateEntryExists(dependencies: RegistryDependencies, name: string): Promise<void> {
  (await loadRegistry(dependencies)).getEntry(name);
}

export async function findDynamicSchedule(
  queueDatabase: Database,
  name: string,
): Promise<ScheduleRow | undefined> {
  const lane = formatScheduleLane(validateName("An entry's name", name));
  const [row] = await readTicks(queueDatabase, queueDatabase.enqueuePool, sql`name = ${lane}`);
  return row;
}
