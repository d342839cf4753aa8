import type { Connection } from "../../database/connection.ts";
import type { Database } from "../../database/database.ts";
import { FORCE_INDEX_SCANS } from "../../database/pool.ts";
import {
  bigintArray,
  buildAdvisoryLockSql,
  json,
  markPrepared,
  NOW,
  type Sql,
  sql,
  textArray,
} from "../../database/sql.ts";
import type { JobOutcome } from "../attempt-result.ts";
import type { InsertBatch } from "../insert-options.ts";
import { PASS_JOB } from "../lanes.ts";
import { buildArchiveSql, buildLookupSql, buildReadyLanesSql } from "./job-sql.ts";
import { HOLDS_UNIQUE_KEY, IS_PENDING, IS_RUNNING, IS_UNCLAIMED } from "./job-states.ts";

export interface LaneRename {
  from: string;
  to: string;
}

export interface LaneMoveResult {
  hasMovedJobs: boolean;
  /** Whether jobs stayed on their former queue because their rows were locked. */
  hasSkippedJobs: boolean;
}

/** Operations on the jobs of whole lanes, for the scheduler and the sweeps. */
export class LaneStore {
  readonly #database: Database;

  constructor(database: Database) {
    this.#database = database;
  }

  async hasRunningJobs(lanes: string[]): Promise<boolean> {
    const database = this.#database;
    const [running] = await database.maintenancePool.runWithIndexScans([
      sql`
      select from ${buildReadyLanesSql(database)} lanes, lateral (
        select from ${database.schema}.live_jobs
        where stage = 'ready' and queue = lanes.queue and lane = lanes.lane and ${IS_RUNNING}
          and lanes.lane = any(${textArray(lanes)})
        order by priority, id limit 1
      ) job`,
    ]);
    return Boolean(running?.length);
  }

  /**
   * Moves the jobs, the history and the rate log of each lane to its new name. A pause is copied, so that both
   * names stay paused if the caller fails before its rename is complete. Idempotent.
   */
  async renameLanes(renames: LaneRename[]): Promise<void> {
    const database = this.#database;
    const { schema } = database;
    const buildStatements = ({ from, to }: LaneRename): Sql[] => {
      const buildRenameSql = (column: Sql): Sql =>
        sql`${column} = case ${column} when ${from} then ${to} else ${column} end`;
      const isDuplicate = sql`lane = ${from} and stage <> 'failed' and unique_key in (
      select unique_key from ${schema}.live_jobs where lane = ${to} and ${HOLDS_UNIQUE_KEY})`;
      return [
        sql`
        insert into ${schema}.pauses (kind, name, paused_at)
        select kind, ${to}, paused_at from ${schema}.pauses where kind = 'lane' and name = ${from}
        on conflict do nothing`,
        buildArchiveSql(schema, isDuplicate, "discarded"),
        sql`
        update ${schema}.live_jobs set lane = ${to}, ${buildRenameSql(sql`slot_key`)}, ${buildRenameSql(sql`rate_key`)}
        where lane = ${from}`,
        sql`update ${schema}.finished_jobs set lane = ${to} where lane = ${from}`,
        sql`update ${schema}.rate_starts set rate_key = ${to} where rate_key = ${from}`,
      ];
    };
    await database.maintenancePool.runInTransaction([
      buildAdvisoryLockSql(database, "rename"),
      ...renames.flatMap(buildStatements),
    ]);
  }

  /**
   * Moves each lane's unclaimed jobs to the given queue. It finds the jobs that have a unique key, and those
   * whose slot key is their lane. It skips rows that another transaction has locked, so that it cannot deadlock.
   */
  async moveLanesToQueues(targets: { lane: string; queue: string }[]): Promise<LaneMoveResult> {
    const { schema, maintenancePool } = this.#database;
    const misplaced = sql`
      select id from ${schema}.live_jobs where lane = target.lane and queue <> target.queue and ${IS_UNCLAIMED}`;
    const [[result]] = await maintenancePool.runWithIndexScans<[[LaneMoveResult]]>([
      sql`
      with targets as materialized (
        select queue, array(
          ${misplaced} and ${HOLDS_UNIQUE_KEY}
          union
          ${misplaced} and ${IS_PENDING} and slot_key = target.lane) as ids
        from json_to_recordset(${json(targets)}) as target (lane text, queue text)
      ), moved as (
        update ${schema}.live_jobs job set queue = targets.queue
        from targets, lateral (
          select id from ${schema}.live_jobs where ${IS_UNCLAIMED} and id = any(targets.ids) for update skip locked
        ) unclaimed
        where job.id = unclaimed.id returning 1
      )
      select count(*) > 0 as "hasMovedJobs",
        count(*) < (select coalesce(sum(cardinality(ids)), 0) from targets) as "hasSkippedJobs"
      from moved`,
    ]);
    return result;
  }

  /**
   * Gives one unstarted run in each lane the queue and priority of the new run, since its task may have left
   * its queue. A full pass also extends a pass of the recently due records. Returns the lanes that have such a run.
   */
  async updateUnstartedRuns(transaction: Connection, runs: InsertBatch[]): Promise<Set<string>> {
    const { schema } = this.#database;
    const searched = runs.map(({ placement: { lane }, items }) => ({ lane, slot_key: items[0]?.slotKey }));
    const targets = runs.map(({ placement: { name, lane, queue, priority }, items: [item] }) => {
      const isFullPass = name === PASS_JOB && !JSON.parse(item?.args ?? "{}").isRecent;
      return [lane, { queue, priority, is_full_pass: isFullPass }] as const;
    });
    const [, rows = []] = await transaction.batch([
      FORCE_INDEX_SCANS,
      sql`
      update ${schema}.live_jobs set (queue, priority, args) = (
        select queue, priority, case when is_full_pass and args -> 'isRecent' is not null then (args::jsonb - 'isRecent')::json else args end
        from jsonb_to_record(${buildLookupSql(targets, sql`lane`)}) as target (queue text, priority integer, is_full_pass boolean))
      where id = any(array(
        select id from json_to_recordset(${json(searched)}) as run (lane text, slot_key text), lateral (
          select id from ${schema}.live_jobs
          where stage in ('awaiting_slot', 'awaiting_rate', 'ready') and slot_key = run.slot_key and lane = run.lane
            and ${IS_UNCLAIMED} and attempts is null and progress is null and (expires_at < ${NOW}) is not true
          limit 1 for update skip locked
        ) unstarted))
      returning lane`,
    ]);
    return new Set(rows.map(({ lane }) => lane as string));
  }

  /** Discards the runs in `lane` that have failed or wait for a retry. */
  async discardFailedRuns(lane: string): Promise<void> {
    const { schema, workerPool: pool } = this.#database;
    const condition = sql`stage in ('scheduled', 'failed') and slot_key = ${lane} and ${IS_UNCLAIMED}`;
    await pool.runWithIndexScans([markPrepared(buildArchiveSql(schema, condition, "discarded"))]);
  }

  /** Moves the jobs in `lane` with these unique keys to the history, as skipped. */
  async skipJobsByKey(lane: string, keys: string[]): Promise<void> {
    const { schema, workerPool: pool } = this.#database;
    const ids = sql`
      select id from json_array_elements_text(${json(keys)}) given (key), lateral (
        select id from ${schema}.live_jobs where lane = ${lane} and ${HOLDS_UNIQUE_KEY} and unique_key = given.key
        limit 1) job`;
    await pool.runWithIndexScans([buildArchiveSql(schema, sql`id = any(array(${ids}))`, "skipped")]);
  }

  /** Moves those of the jobs that are still waiting for a retry, or for the end of a snooze, to the history. */
  async finishWaitingJobs(jobIds: string[], outcome: JobOutcome): Promise<void> {
    if (jobIds.length === 0) return;
    const { schema, maintenancePool } = this.#database;
    const condition = sql`id = any(${bigintArray(jobIds)}) and stage::text in ('scheduled', 'failed_for_now')`;
    await maintenancePool.runWithIndexScans([buildArchiveSql(schema, condition, outcome)]);
  }
}
