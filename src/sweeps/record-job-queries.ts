import type { Database } from "../database/database.ts";
import type { Pool } from "../database/pool.ts";
import { json, markPrepared, type Sql, sql } from "../database/sql.ts";
import { type InsertBatch, InsertRow } from "../queue/insert-options.ts";
import { formatRecordLane } from "../queue/lanes.ts";
import { HOLDS_UNIQUE_KEY } from "../queue/store/job-states.ts";
import type { SweepDefinition } from "./compiled-sweep.ts";
import { selectByIndexKeys, toIndexKey } from "./rule/index-key.ts";
import { parseKeySchema } from "./schemas/schema-key.ts";

/** The stored arguments of a record's job. */
export interface RecordArguments {
  key: string;
  /** Under `schemas`, the schema with which `key` starts. */
  schema?: string;
  pass?: string;
  /** Set if the rule's SQL threw on the row when the job was enqueued. */
  isInvalid?: true;
}

export function getSweepQueueName({ entry }: Pick<SweepDefinition, "entry">): string {
  return entry.queue ?? "default";
}

/** One job for each key. The unique key skips a record that already has a live job. */
export function buildRecordJobs(
  sweep: SweepDefinition,
  keys: string[],
  pass: string | undefined,
  isInvalid?: true,
): InsertBatch {
  const { entry, job } = sweep;
  const lane = formatRecordLane(sweep.name);
  const name = job?.name ?? `duesweep.${entry.work.kind}`;
  const slotKey = entry.concurrency === undefined ? undefined : lane;
  const rateKey = entry.sweep.rate && lane;
  return {
    placement: { name, queue: getSweepQueueName(sweep), lane, priority: entry.priority ?? 0 },
    items: keys.map((key) => {
      const args: RecordArguments = {
        key,
        schema: entry.sweep.schemas && parseKeySchema(key),
        pass,
        isInvalid,
      };
      return new InsertRow(JSON.stringify(args), slotKey, rateKey, toIndexKey(key));
    }),
    onConflict: "skip",
  };
}

/** A `from` item and `where` clause for the live jobs of a sweep's records. It matches the unique key index. */
export function buildLiveRecordJobsSql({ schema }: Database, name: string): Sql {
  return sql`${schema}.live_jobs where lane = ${formatRecordLane(name)} and ${HOLDS_UNIQUE_KEY}`;
}

/** Whether any record of the sweep has a queued, running or failed job. */
export async function hasRecordJobs(database: Database, sweep: SweepDefinition): Promise<boolean> {
  // A single index probe, on `workerPool` so that it does not compete with the scan of the next keys for a
  // connection.
  const [rows = []] = await database.workerPool.runWithIndexScans([
    markPrepared(
      sql`select from ${buildLiveRecordJobsSql(database, sweep.name)} order by unique_key limit 1`,
    ),
  ]);
  return rows.length > 0;
}

/** Returns those of `keys` that have a queued, running or failed job. `hasRecordJobs` is a cheaper first check. */
export async function findKeysWithJobs(
  database: Database,
  sweep: SweepDefinition,
  keys: string[],
  pool: Pool = database.longRunningPool,
): Promise<Set<string>> {
  const jobs = buildLiveRecordJobsSql(database, sweep.name);
  const [rows] = await pool.runWithIndexScans([
    sql`
      select json_agg(key) as keys from json_array_elements_text(${json(keys.map(toIndexKey))}) given (key), lateral (
        select from ${jobs} and unique_key = given.key limit 1) job`,
  ]);
  return selectByIndexKeys(keys, rows?.[0]?.keys as string[] | null);
}

/** Counts the sweep's record jobs that are ready, running or blocked by a limit, up to `maxCount`. */
export async function countBacklog(
  database: Database,
  sweep: SweepDefinition,
  maxCount: number,
): Promise<number> {
  const lane = formatRecordLane(sweep.name);
  const jobs = sql`select from ${database.schema}.live_jobs where stage`;
  const [rows] = await database.workerPool.runWithIndexScans([
    markPrepared(sql`
      select count(*)::integer as count from (
        (${jobs} = 'ready' and queue = ${getSweepQueueName(sweep)} and lane = ${lane} order by priority, id)
        union all ${jobs} = 'awaiting_slot' and slot_key = ${lane}
        union all ${jobs} = 'awaiting_rate' and rate_key = ${lane}
        limit ${maxCount}) backlog`),
  ]);
  return rows?.[0]?.count as number;
}
