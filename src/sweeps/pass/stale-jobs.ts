import { bigintArray, json, markPrepared, NOW, type Sql, sql, textArray } from "../../database/sql.ts";
import type { JobOutcome } from "../../queue/attempt-result.ts";
import { formatRecordLane } from "../../queue/lanes.ts";
import { getAuditWriter } from "../audit/audit-writer.ts";
import { bisectKeys } from "../invalid-rows/row-error.ts";
import { CONFIGURE_SCAN } from "../locks/lock-timeout.ts";
import {
  buildAbandonProgressSql,
  haveMarksChanged,
  type Marks,
  PROGRESS_COLUMNS,
  type Progress,
} from "../record/progress.ts";
import { emitOutcomeEvents, type RecordOutcome } from "../record/record-outcomes.ts";
import { buildLiveRecordJobsSql } from "../record-job-queries.ts";
import { toIndexKey } from "../rule/index-key.ts";
import { isSameMark } from "../rule/mark.ts";
import { buildKeyRangeCondition } from "../schemas/schema-key.ts";
import { type PassContext, throwIfPassAborted } from "./pass-context.ts";

type StaleJobContext = PassContext<"appDatabase" | "queueDatabase" | "laneStore" | "events" | "logger">;

const PAGE_SIZE = 5000;

interface FailedJob {
  id: string;
  key: string;
  mark: string | null;
  /** Under a flag rule, the row version that was left due. */
  rowVersion: string | null;
  /** Whether it failed because the rule's SQL threw on its row. */
  isInvalid: boolean;
}

/**
 * Skips each failed, retrying or snoozed job that would block its record from being handled for its current due
 * value.
 */
export async function skipStaleJobs(pass: StaleJobContext): Promise<void> {
  await reconcileStartedRecords(pass, buildKeyRangeCondition(sql`key`, pass.sweep.predicate.rule.key.prefix));
  for (let lastId: string | undefined = "0"; lastId !== undefined; throwIfPassAborted(pass)) {
    lastId = await skipStaleFailedJobs(
      pass,
      sql`stage = 'failed_for_now' and lane = ${formatRecordLane(pass.sweep.name)} and id > ${lastId}
        and ${buildKeyRangeCondition(sql`args ->> 'key'`, pass.sweep.predicate.rule.key.prefix)}
        order by stage, lane, id limit ${PAGE_SIZE}`,
    );
  }
}

/** `skipStaleJobs` for the records of `keys` alone. */
export async function skipStaleJobsByKey(pass: StaleJobContext, keys: string[]): Promise<void> {
  await reconcileStartedRecords(pass, sql`key = any(${textArray(keys)})`);
  const failedJobs = (await readLiveJobs(pass, keys))
    .values()
    .filter(({ stage }) => stage === "failed_for_now");
  const ids = failedJobs.map(({ id }) => id).toArray();
  if (ids.length > 0) await skipStaleFailedJobs(pass, sql`id = any(${bigintArray(ids)})`);
}

/** `selection` follows the WHERE of a query for failed jobs. Returns the ID of the last one, if there is any. */
async function skipStaleFailedJobs(pass: StaleJobContext, selection: Sql): Promise<string | undefined> {
  const { queueDatabase, invalidRows } = pass;
  const [failedJobs] = await queueDatabase.longRunningPool.runWithIndexScans<[FailedJob[]]>([
    markPrepared(sql`
      select id, args ->> 'key' as key, progress -> 'isInvalid' is not null as "isInvalid",
        progress ->> 'mark' as mark, progress ->> 'rowVersion' as "rowVersion"
      from ${queueDatabase.schema}.live_jobs where ${selection}`),
  ]);
  if (failedJobs.length === 0) return undefined;

  const selectKeys = (isInvalid: boolean): string[] =>
    failedJobs.filter((job) => job.isInvalid === isInvalid).map(({ key }) => key);
  await invalidRows.probeKeys(selectKeys(true));
  // The job of a corrected row gets no state, so it is stale, and the pass reviews and selects its record.
  const states = await readRecordStates(pass, selectKeys(false));
  const staleIds = failedJobs
    .filter((job) => !invalidRows.errors.has(job.key) && isStale(job, states.get(job.key)))
    .map(({ id }) => id);
  await pass.laneStore.finishWaitingJobs(staleIds, "skipped");
  return failedJobs.at(-1)?.id;
}

function isStale({ mark, rowVersion }: FailedJob, state: RecordState | undefined): boolean {
  if (!state?.isDue) return true;
  return (
    (mark !== null && !isSameMark(mark, state.mark)) ||
    (rowVersion !== null && rowVersion !== state.rowVersion)
  );
}

/** The current state of a record's row. */
interface RecordState extends Marks {
  isDue: boolean;
  rowVersion: string | null;
}

interface LiveJob {
  id: string;
  key: string;
  stage: string;
}

/**
 * Compares each row of `sweep_progress` that meets `keyCondition` with its record. A job that waits after a failure or a snooze is skipped
 * when its record has a new due value, so that a pass selects the record at that time. A record that is no longer
 * due and has no job left to detect that, as after a crash between a page's rounds, is reported as partial here.
 */
async function reconcileStartedRecords(pass: StaleJobContext, keyCondition: Sql): Promise<void> {
  const { schema, longRunningPool: pool } = pass.appDatabase;
  for (let cursor = sql`true`; ;) {
    const [progressRows = []] = await pool.runWithIndexScans<Progress[][]>([
      markPrepared(sql`
        select ${PROGRESS_COLUMNS} from ${schema}.sweep_progress
        where sweep = ${pass.sweep.name} and ${keyCondition} and ${cursor} order by key limit ${PAGE_SIZE}`),
    ]);
    if (progressRows.length > 0) await reconcilePage(pass, progressRows);
    if (progressRows.length < PAGE_SIZE) return;
    cursor = sql`key > ${progressRows.at(-1)?.key}`;
    throwIfPassAborted(pass);
  }
}

/** The state of each of `keys` whose row exists, and does not make the rule's SQL throw. */
async function readRecordStates(pass: StaleJobContext, keys: string[]): Promise<Map<string, RecordState>> {
  const states = new Map<string, RecordState>();
  const readPage = async (page: string[]): Promise<void> => {
    throwIfPassAborted(pass);
    for (const state of await queryRecordStates(pass, page)) states.set(state.key, state);
  };
  await pass.invalidRows.probeKeys(await Array.fromAsync(bisectKeys(keys, readPage), ({ key }) => key));
  return states;
}

async function queryRecordStates(
  { sweep, appDatabase }: StaleJobContext,
  keys: string[],
): Promise<(RecordState & { key: string })[]> {
  const { predicate } = sweep;
  const { table, key } = predicate.rule;
  const [, states] = await appDatabase.longRunningPool.runInTransaction<
    [unknown, (RecordState & { key: string })[]]
  >([
    CONFIGURE_SCAN,
    sql`
      select ${key.text} as key, ${predicate.mark} as mark, ${predicate.dueMark} as "dueMark",
        ${predicate.rowVersion} as "rowVersion", ${predicate.buildRecheckCondition(NOW, undefined, json(keys))} as "isDue"
      from ${table.sql} where ${key.buildInCondition(json(keys))}`,
  ]);
  return states;
}

async function reconcilePage(pass: StaleJobContext, progressRows: Progress[]): Promise<void> {
  const { sweep, appDatabase } = pass;
  const states = await readRecordStates(
    pass,
    progressRows.map(({ key }) => key),
  );
  const changedRecords = progressRows.flatMap((progress) => {
    if (pass.invalidRows.errors.has(progress.key)) return [];
    const state = states.get(progress.key);
    const isDue = state?.isDue ?? false;
    // Clearing the flag ends the occasion, as a new due value does.
    const isNewOccasion =
      !state || haveMarksChanged(progress, state) || (!isDue && sweep.predicate.isFlagRule);
    return isDue && !isNewOccasion ? [] : [{ key: progress.key, isDue, isNewOccasion }];
  });
  if (changedRecords.length === 0) return;

  const jobs = await readLiveJobs(
    pass,
    changedRecords.map(({ key }) => key),
  );
  const staleRecords = changedRecords.flatMap(({ key, isDue, isNewOccasion }) => {
    const job = jobs.get(key);
    const isStale = !job || job.stage === "failed_for_now" || (job.stage === "scheduled" && isNewOccasion);
    return isStale ? [{ key, isDue, jobId: job?.id }] : [];
  });
  const { schema, longRunningPool: pool } = appDatabase;
  const abandonedRecords = staleRecords.filter(({ isDue }) => !isDue);
  const partialOutcomes =
    abandonedRecords.length > 0
      ? await pool.query<RecordOutcome>(
          buildAbandonProgressSql(schema, sweep.name, abandonedRecords, getAuditWriter(sweep)),
        )
      : [];
  emitOutcomeEvents(pass, sweep.name, partialOutcomes);

  const partialKeys = new Set(partialOutcomes.map(({ key }) => key));
  const recordsByOutcome = Map.groupBy(
    staleRecords,
    ({ key }): JobOutcome => (partialKeys.has(key) ? "partial" : "skipped"),
  );
  for (const [outcome, records] of recordsByOutcome) {
    const ids = records.flatMap(({ jobId }) => jobId ?? []);
    await pass.laneStore.finishWaitingJobs(ids, outcome);
  }
}

async function readLiveJobs(
  { sweep, queueDatabase }: StaleJobContext,
  keys: string[],
): Promise<Map<string, LiveJob>> {
  const [jobs = []] = await queueDatabase.longRunningPool.runWithIndexScans<LiveJob[][]>([
    sql`
      select job.* from json_array_elements_text(${json(keys.map(toIndexKey))}) given (key), lateral (
        select id, args ->> 'key' as key, stage from ${buildLiveRecordJobsSql(queueDatabase, sweep.name)} and unique_key = given.key limit 1) job`,
  ]);
  return new Map(jobs.map((job) => [job.key, job]));
}
