import type { Database } from "../database/database.ts";
import { json, literal, markPrepared, NOW, type Sql, sql } from "../database/sql.ts";
import { buildCutoffSql } from "../queue/maintenance/pruner.ts";
import type { PrunableRange } from "../queue/maintenance/retention.ts";
import type { Duration } from "../schedule/duration.ts";
import { createKeyFilter } from "./key-filter.ts";

export interface PassResult {
  name: string;
  /** The number of records that were enqueued as jobs. */
  enqueued: number;
  /** The number of records that an action or a bulk job processed in pages. */
  handled: number;
  /** The number of held records, if the sweep is held. */
  held: number | undefined;
}

const HOURLY_STATS_RETENTION: Duration = { months: 0, milliseconds: 30 * 24 * 3600_000 };

export function buildLogPageSql(schema: Sql, sweep: string, keys: readonly string[]): Sql {
  return sql`
    insert into ${schema}.handled_pages (sweep, handled_at, keys, key_filter)
    values (${literal(sweep)}, ${NOW}, ${json(keys)}, decode(${createKeyFilter(keys).toString("hex")}, 'hex'))`;
}

export async function insertPassResult(
  { schema, workerPool: pool }: Database,
  startedAt: string,
  result: PassResult,
): Promise<void> {
  const { name, enqueued, handled, held } = result;
  await pool.query(
    markPrepared(sql`
    insert into ${schema}.passes (sweep, started_at, ended_at, held, enqueued, handled)
    values (${name}, ${startedAt}, ${NOW}, ${held !== undefined}, ${enqueued}, ${handled})`),
  );
}

/** Keeps each sweep's latest pass, regardless of its age. */
export async function pruneSweepHistory(
  { schema, longRunningPool: pool }: Database,
  { keptFor, notBefore }: PrunableRange,
): Promise<void> {
  await pool.runInTransaction([
    sql`delete from ${schema}.handled_pages where handled_at >= ${notBefore} and handled_at < ${buildCutoffSql(keptFor)}`,
    sql`delete from ${schema}.record_outcomes where recorded_at >= ${notBefore} and recorded_at < ${buildCutoffSql(keptFor)}`,
    sql`delete from ${schema}.sweep_tallies where hour < ${buildCutoffSql(HOURLY_STATS_RETENTION)}`,
    sql`
      delete from ${schema}.passes old where ended_at >= ${notBefore} and ended_at < ${buildCutoffSql(keptFor)}
        and ended_at < (select max(ended_at) from ${schema}.passes where sweep = old.sweep)`,
  ]);
}
