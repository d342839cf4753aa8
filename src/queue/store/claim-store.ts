import type { Database } from "../../database/database.ts";
import { bigintArray, json, markPrepared, NOW, type Sql, sql, textArray } from "../../database/sql.ts";
import {
  buildCanRunCondition,
  buildOwnsLaneCondition,
  type QueueSelector,
  type WorkerCapabilities,
} from "../capabilities.ts";
import { ClaimedJob, type ClaimToken, type ReadyIndexKey } from "../claimed-job.ts";
import { buildClaimsCondition, buildReadyLanesSql } from "./job-sql.ts";
import { IS_DEBOUNCED, IS_UNCLAIMED, SKIPS_RATE_WHEN_EXPIRED } from "./job-states.ts";
import { buildPausedCondition, buildUnpausedCondition } from "./pause-store.ts";

/** A range of the ready index: from just after a key, up to the priority `until`. */
export interface ReadyIndexRange extends ReadyIndexKey {
  until: number;
}

/** The claim that a job's row has now. */
export interface StoredClaim {
  id: string;
  processId: number | null;
  claim: number | null;
  cancelled: boolean | null;
}

/** Similar claimed jobs in one row, since parsing a row costs more than running a short job. */
interface PackedRow extends Pick<ClaimedJob, "queue" | "lane" | "name" | "priority"> {
  /** Each job's id, arguments, optional fields and wait in milliseconds. */
  packed: string;
  databaseTimeMs: number;
}

// JSON cannot contain a raw control character.
const SEPARATOR = "\x01";
// Larger jobs get a row each, or a few thousand of them would exceed the maximum string length.
const MAX_PACKED_JOB_BYTES = sql`4000`;

const NOW_MS = sql`(select date_part('epoch', ${NOW}) * 1000)`;
// The bounds keep an infinite `run_at` from failing the cast, and with it every claim.
const WAIT_MS = sql`least(greatest(${NOW_MS} - date_part('epoch', run_at) * 1000, 0), 1e15)::bigint`;

const IS_UNCLAIMED_IN_SEGMENT = sql`
  stage = 'ready' and job.queue = segment.queue and job.lane = segment.lane
  and (job.priority, job.id) > (segment.priority, segment.id) and job.priority <= segment.until and ${IS_UNCLAIMED}`;

/** Claims jobs, and reads and writes them while they run. */
export class ClaimStore {
  readonly #database: Database;

  constructor(database: Database) {
    this.#database = database;
  }

  /** Claims up to `limit` jobs from `ranges`, which are searched in order. Returns them by priority and id. */
  async claimJobs(
    capabilities: WorkerCapabilities,
    claim: ClaimToken,
    ranges: ReadyIndexRange[],
    limit: number,
  ): Promise<ClaimedJob[]> {
    const { schema, workerPool: pool } = this.#database;
    const searched = ranges.map((range) => ({ ...range, any_name: capabilities.lanes.has(range.lane) }));
    const [rows] = await pool.runWithIndexScans<[PackedRow[]]>([
      markPrepared(sql`
      with claimed as (
        update ${schema}.live_jobs set process_id = ${claim.processId}, claim = ${claim.number}
        where ctid = any(array(
          select free.ctid
          from json_to_recordset(${json(searched)})
            as segment (queue text, lane text, priority integer, id bigint, until integer, any_name boolean),
          lateral (
            select ctid from ${schema}.live_jobs job
            where ${IS_UNCLAIMED_IN_SEGMENT} and ${buildCanRunCondition(capabilities, sql`segment.any_name`)}
            order by job.priority, job.id
            limit ${limit}
            for update skip locked
          ) free
          where ${buildUnpausedCondition(schema, sql`segment`)}
          limit ${limit}
        ))
        -- The lock orders this claim with a rescue or a voidClaim, which would otherwise miss its jobs.
        and (
          select set_config('synchronous_commit', 'off', true) from ${schema}.processes
          where id = ${claim.processId} and void_claim < ${claim.number} for share
        ) is not null
        returning id, queue, lane, name, priority, args::text, ${WAIT_MS} as wait_ms,
          -- A backlog of expired jobs would otherwise use up the rate, until those behind it expired too.
          case when rate_key is not null and ${SKIPS_RATE_WHEN_EXPIRED} is not true
            then rate_key end as rate_key,
          case when num_nonnulls(
            attempts, slot_key, rate_key, batch_id, expires_at, meta, progress, crashes, cancelled, runs_again
          ) > 0 then json_strip_nulls(json_build_object(
            'attempts', attempts, 'slotKey', slot_key, 'rateKey', rate_key, 'batchId', batch_id,
            'expired', expires_at < ${NOW}, 'meta', meta::text, 'progress', progress::text, 'crashes', crashes,
            'isolatedCrashes', lone_crashes,
            'cancelled', cancelled, 'debounced', ${IS_DEBOUNCED},
            -- A claim that a crash undoes only repeats a job, but here that would break a limit.
            'durable', case when coalesce(slot_key, rate_key) is not null then ${schema}.commit_durably() end
          ))::text else '' end as optional_fields
      ), counted as (
        insert into ${schema}.rate_starts (rate_key, started_at, jobs)
        select rate_key, ${NOW}, count(*) from claimed where rate_key is not null group by rate_key
      )
      select queue, lane, name, priority, floor(${NOW_MS}) as "databaseTimeMs",
        string_agg(id::text || chr(1) || args || chr(1) || optional_fields || chr(1) || wait_ms::text, chr(1)) as packed
      from claimed
      group by queue, lane, name, priority,
        case when octet_length(args) + octet_length(optional_fields) > ${MAX_PACKED_JOB_BYTES} then id end`),
    ]);
    if (rows[0]) claim.databaseTimeMs = rows[0].databaseTimeMs;
    return unpackJobs(rows, claim);
  }

  /** The number of unclaimed jobs in each of `ranges`, counted up to `limit`. */
  async countUnclaimedJobs(ranges: ReadyIndexRange[], limit: number): Promise<number[]> {
    const { schema, workerPool: pool } = this.#database;
    const [rows] = await pool.runWithIndexScans<[{ count: number }[]]>([
      markPrepared(sql`
        select (
          select count(*)::integer from (
            select from ${schema}.live_jobs job where ${IS_UNCLAIMED_IN_SEGMENT}
            order by job.priority, job.id limit ${limit}
          ) found
        ) as count
        from rows from (
          json_to_recordset(${json(ranges)}) as (queue text, lane text, priority integer, id bigint, until integer)
        ) with ordinality as segment (queue, lane, priority, id, until, position)
        order by position`),
    ]);
    return rows.map(({ count }) => count);
  }

  /**
   * The first unclaimed job of each lane that is not paused, by a scan from the start. It finds what cursors and
   * notifications miss.
   */
  async findFirstUnclaimedJobs(
    capabilities: WorkerCapabilities,
    queues: QueueSelector,
  ): Promise<ReadyIndexKey[]> {
    const { schema, workerPool: pool } = this.#database;
    const ownsLane = buildOwnsLaneCondition(capabilities, sql`lanes.lane`);
    const isClaimable = sql`${IS_UNCLAIMED} and ${buildCanRunCondition(capabilities, ownsLane)}`;
    const [firstJobs] = await pool.runWithIndexScans<[ReadyIndexKey[]]>([
      markPrepared(sql`
        select lanes.queue, lanes.lane, first.*
        from ${buildReadyLanesSql(this.#database, sql`, claim, name`)} lanes, lateral (
          -- The second branch, and its index probe, runs only if the lane's first job is not claimable.
          select first_priority as priority, first_id as id where ${isClaimable}
          union all (
            select priority, id from ${schema}.live_jobs
            where stage = 'ready' and queue = lanes.queue and lane = lanes.lane
              and (priority, id) > (first_priority, first_id) and ${isClaimable}
            order by priority, id limit 1)
          limit 1
        ) first
        where ${queues.buildCondition(sql`lanes.queue`)} and ${buildUnpausedCondition(schema, sql`lanes`)}`),
    ]);
    return firstJobs;
  }

  /** Releases the jobs of a claim whose reply was lost, and keeps it from claiming any if it arrives late. */
  async voidClaim({ processId, number }: ClaimToken): Promise<void> {
    const { schema, maintenancePool } = this.#database;
    await maintenancePool.runInTransaction([
      sql`update ${schema}.processes set void_claim = greatest(void_claim, ${number}) where id = ${processId}`,
      sql`
      update ${schema}.live_jobs set process_id = null, claim = null
      where process_id = ${processId} and claim = ${number}`,
    ]);
  }

  async listClaims(jobIds: string[]): Promise<StoredClaim[]> {
    const { schema, workerPool: pool } = this.#database;
    const [rows] = await pool.runWithIndexScans<[StoredClaim[]]>([
      markPrepared(sql`
        select id, process_id as "processId", claim::float8, cancelled from ${schema}.live_jobs
        where id = any(${bigintArray(jobIds)})`),
    ]);
    return rows;
  }

  /**
   * Records that the jobs are starting, so that a crash counts for them: see `MAY_HAVE_STARTED`. Skips a row that
   * another transaction has locked. Returns the ids of the jobs whose claims are still valid.
   */
  async markStarted(jobs: ClaimedJob[], isIsolated: boolean): Promise<Set<string>> {
    const { schema, workerPool: pool } = this.#database;
    const selectClaimed = sql`select id from ${schema}.live_jobs where ${buildClaimsCondition(jobs)}`;
    const [rows] = await pool.runWithIndexScans<[{ id: string }[]]>([
      markPrepared(sql`
        with marked as (
          update ${schema}.live_jobs set runs_alone = ${isIsolated}
          where id = any(array(${selectClaimed} for no key update skip locked))
        ) ${selectClaimed}`),
    ]);
    return new Set(rows.map(({ id }) => id));
  }

  /**
   * The lanes with a ready job that the worker can run, and those of `awaitedLanes` with a job that is running
   * anywhere or is blocked by a limit whose key is the lane. Paused jobs do not count.
   */
  async listLanesWithPendingWork(
    capabilities: WorkerCapabilities,
    awaitedLanes: string[],
  ): Promise<string[]> {
    const { schema, workerPool: pool } = this.#database;
    const canRun = buildCanRunCondition(capabilities, buildOwnsLaneCondition(capabilities, sql`lanes.lane`));
    const buildFirstBlockedSql = (stage: Sql, key: Sql): Sql => sql`
      select job.lane from unnest(${textArray(awaitedLanes)}) awaited (lane), lateral (
        select queue, lane from ${schema}.live_jobs where stage = ${stage} and ${key} = awaited.lane
        order by priority, id limit 1
      ) job where not ${buildPausedCondition(schema, sql`job`)}`;
    const [rows] = await pool.runWithIndexScans<[{ lane: string }[]]>([
      sql`
        select lane from ${buildReadyLanesSql(this.#database)} lanes, lateral (
          select from ${schema}.live_jobs
          where stage = 'ready' and queue = lanes.queue and lane = lanes.lane
            and (${IS_UNCLAIMED} and ${canRun} or lanes.lane = any(${textArray(awaitedLanes)}))
            and not ${buildPausedCondition(schema, sql`lanes`)}
          order by priority, id limit 1
        ) job
        union all ${buildFirstBlockedSql(sql`'awaiting_slot'`, sql`slot_key`)}
        union all ${buildFirstBlockedSql(sql`'awaiting_rate'`, sql`rate_key`)}`,
    ]);
    return rows.map(({ lane }) => lane);
  }
}

function unpackJobs(rows: PackedRow[], claim: ClaimToken): ClaimedJob[] {
  const jobs: ClaimedJob[] = [];
  for (const row of rows) {
    const parts = row.packed.split(SEPARATOR);
    for (let index = 0; index < parts.length; index += 4) {
      const [id, args, fieldsJson] = [parts[index] as string, parts[index + 1] as string, parts[index + 2]];
      const optionalFields = fieldsJson ? JSON.parse(fieldsJson) : null;
      jobs.push(new ClaimedJob(row, claim, id, args, optionalFields, Number(parts[index + 3])));
    }
  }
  return jobs.sort((a, b) => a.priority - b.priority || a.id.length - b.id.length || (a.id < b.id ? -1 : 1));
}
