import { NOW, type QueryExecutor, type Sql, sql, textArray } from "../../database/sql.ts";
import type { EventSink } from "../../queue/events.ts";
import type { Logger } from "../../util/logger.ts";
import type { SweepEvents } from "../events.ts";

/** A record that ended as neither handled nor skipped. */
export type RecordOutcome =
  /** It stopped being due after `rounds` rounds had committed work. */
  | { key: string; outcome: "partial"; rounds: number }
  /** A trigger suppressed the action's `delete` or `update` of its row. */
  | { key: string; outcome: "intercepted"; rounds: null };

export type StoredRecordOutcome = RecordOutcome & {
  at: Date;
  /** The job that has the same outcome in the job history. Null for a record of a page. */
  jobId: string | null;
};

interface OutcomeStore {
  session: QueryExecutor;
  schema: Sql;
}

export const MAX_LOGGED_KEYS = 10;
const LOG_MESSAGES: Record<RecordOutcome["outcome"], string> = {
  partial: "Records are partially handled: they stopped being due after earlier rounds had committed work",
  intercepted: "A trigger intercepted the action: the rows still exist, and do not count as handled",
};

export function buildInsertInterceptedSql(
  schema: Sql,
  name: string,
  keys: string[],
  jobId: string | undefined,
): Sql {
  return sql`
    insert into ${schema}.record_outcomes (sweep, key, outcome, job_id)
    select ${name}, unnest(${textArray(keys)}), 'intercepted', ${jobId}::bigint`;
}

/** Emits an event for each of `outcomes`, and logs one line for each kind. Call it after their commit. */
export function emitOutcomeEvents(
  { events, logger }: { events: EventSink<SweepEvents>; logger: Logger },
  name: string,
  outcomes: RecordOutcome[],
): void {
  if (outcomes.length === 0) return;
  for (const [outcome, group] of Map.groupBy(outcomes, ({ outcome }) => outcome)) {
    const keys = group.slice(0, MAX_LOGGED_KEYS).map(({ key }) => key);
    logger.warn(LOG_MESSAGES[outcome], { entry: name, records: group.length, keys });
  }
  for (const { key, outcome, rounds } of outcomes) {
    if (outcome === "partial") events.emit("record:partial", { name, key, rounds });
    else events.emit("record:intercepted", { name, key });
  }
}

/**
 * Returns a row for each of `names`, counting the current hour and the previous 23, like `handled` and `skipped`.
 */
export function countRecordOutcomes(
  { session, schema }: OutcomeStore,
  names: string[],
): Promise<{ name: string; partial: number; intercepted: number }[]> {
  return session.query(sql`
    select name, counts.* from unnest(${textArray(names)}) input (name), lateral (
      select count(*) filter (where outcome = 'partial')::float8 as partial,
        count(*) filter (where outcome = 'intercepted')::float8 as intercepted
      from ${schema}.record_outcomes
      where sweep = name and recorded_at >= date_trunc('hour', ${NOW}, 'UTC') - interval '23 hours') counts`);
}

/** Up to `limit` outcomes of the record `key`, newest first. */
export function listRecordOutcomes(
  { session, schema }: OutcomeStore,
  name: string,
  key: string,
  limit: number,
): Promise<StoredRecordOutcome[]> {
  return session.query(sql`
    select key, outcome, rounds, recorded_at as at, job_id as "jobId" from ${schema}.record_outcomes
    where sweep = ${name} and key = ${key} order by recorded_at desc limit ${limit}`);
}
