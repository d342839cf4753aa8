// What a pass does for deletions before it selects records.

import { json, markPrepared, NOW, sql, textArray } from "../../database/sql.ts";
import { formatRecordLane } from "../../queue/lanes.ts";
import { createScanSession } from "../locks/lock-timeout.ts";
import { type PassContext, throwIfPassAborted } from "../pass/pass-context.ts";
import { emitOutcomeEvents } from "../record/record-outcomes.ts";
import { buildLiveRecordJobsSql } from "../record-job-queries.ts";
import { buildKeyRangeCondition } from "../schemas/schema-key.ts";
import { describeBlockingRow } from "./blocking-rows.ts";
import { listReachedTables } from "./graph.ts";
import { hasRecordRow, listOpenDeletions, rollBackBatches } from "./open-deletions.ts";
import type { DeletionPlan } from "./plan.ts";

type MaintenanceContext = PassContext<"appDatabase" | "queueDatabase" | "laneStore" | "events" | "logger">;

const PAGE_SIZE = 1000;

export async function maintainDeletions(pass: MaintenanceContext): Promise<void> {
  // Also for another action, since the rule may have changed during a deletion.
  await rollBackStaleDeletions(pass);
  const plan = pass.sweep.deletionPlan;
  if (!plan) return;
  // Under `schemas` the tables differ for each schema.
  if (!pass.sweep.scopedDatabase) await logNewTables(pass, plan);
  await skipResolvedRefusals(pass, plan);
}

/** Rolls back each unfinished deletion that no job will finish. The pass itself selects the others again. */
async function rollBackStaleDeletions(pass: MaintenanceContext): Promise<void> {
  const { appDatabase, queueDatabase, sweep } = pass;
  const deletions = await listOpenDeletions(appDatabase, sweep);
  if (deletions.length === 0) return;
  const { table, key } = sweep.predicate.rule;
  const keys = deletions.map((deletion) => deletion.key);
  const dueRows = await createScanSession(appDatabase.longRunningPool).query<{ key: string }>(sql`
    select ${key.text} as key from ${table.sql}
    where ${key.buildInCondition(json(keys))} and ${sweep.predicate.buildRuleCondition(NOW)}`);
  const failedJobs = await queueDatabase.longRunningPool.query<{ key: string }>(sql`
    select unique_key as key from ${buildLiveRecordJobsSql(queueDatabase, sweep.name)}
      and unique_key = any(${textArray(keys)}) and stage = 'failed_for_now'`);
  for (const deletion of deletions) {
    const hasKey = (row: { key: string }): boolean => row.key === deletion.key;
    const isLeftOpen =
      deletion.state === "partial"
        ? await hasRecordRow(appDatabase, sweep, deletion.key)
        : sweep.deletionPlan?.isPlain === false && dueRows.some(hasKey) && !failedJobs.some(hasKey);
    if (isLeftOpen) continue;
    emitOutcomeEvents(pass, sweep.name, await rollBackBatches(pass, sweep, deletion));
    throwIfPassAborted(pass);
  }
}

/** The previous tables are stored, because a migration usually comes with a restart. */
async function logNewTables(
  { appDatabase, sweep, logger }: MaintenanceContext,
  plan: DeletionPlan,
): Promise<void> {
  const { schema, longRunningPool: pool } = appDatabase;
  const tables = listReachedTables(plan.graph).map((table) => `${table.schema}.${table.name}`);
  const [change] = await pool.query<{ previousTables: string[] | null }>(
    markPrepared(sql`
    update ${schema}.sweeps stored set reached_tables = ${textArray(tables)} from ${schema}.sweeps previous
    where stored.name = ${sweep.name} and previous.name = stored.name
      and stored.reached_tables is distinct from ${textArray(tables)}
    returning to_json(previous.reached_tables) as "previousTables"`),
  );
  const newTables = tables.filter((table) => change?.previousTables?.includes(table) === false);
  if (newTables.length > 0)
    logger.warn("A delete now reaches further tables", { entry: sweep.name, tables: newTables });
}

/** Skips the failed job of each record whose blocking row is gone, so that this pass selects the record again. */
async function skipResolvedRefusals(pass: MaintenanceContext, plan: DeletionPlan): Promise<void> {
  const { appDatabase, queueDatabase, laneStore, sweep } = pass;
  const session = createScanSession(appDatabase.longRunningPool);
  for (let lastId = "0"; ;) {
    const [jobs] = await queueDatabase.longRunningPool.runWithIndexScans<[{ id: string; key: string }[]]>([
      markPrepared(sql`
        select id, unique_key as key from ${queueDatabase.schema}.live_jobs
        where stage = 'failed_for_now' and lane = ${formatRecordLane(sweep.name)} and id > ${lastId}
          and progress ->> 'isRefused' is not null and ${buildKeyRangeCondition(sql`unique_key`, plan.predicate.rule.key.prefix)}
        order by stage, lane, id limit ${PAGE_SIZE}`),
    ]);
    if (jobs.length === 0) return;
    const resolvedIds: string[] = [];
    for (const { id, key } of jobs) {
      throwIfPassAborted(pass);
      if ((await describeBlockingRow(session, plan, key)) === undefined) resolvedIds.push(id);
    }
    await laneStore.finishWaitingJobs(resolvedIds, "skipped");
    lastId = jobs.at(-1)?.id as string;
  }
}
