import type { Database } from "../../database/database.ts";
import { buildAddIntervalSql, buildIntervalSql, NOW, sql } from "../../database/sql.ts";
import type { Duration } from "../../schedule/duration.ts";
import { type AuditQuery, buildAuditPageSql } from "./audit-queries.ts";

export interface ShortenAuditResult {
  /** The entries that expire earlier than they did, and are still kept. */
  shortened: number;
  /** The entries that are older than the period. */
  deleted: number;
}

interface ShortenedPage extends ShortenAuditResult {
  /** Null after the last page. */
  next: AuditQuery["after"] | null;
}

const BATCH_SIZE = 10_000;

/** Deletes expired entries in batches, until none is left or `isStopped` returns true. */
export async function pruneAuditLog(
  { schema, longRunningPool }: Database,
  isStopped: () => boolean,
): Promise<void> {
  // Each batch starts where the last ended, since deleted rows stay in the index until a vacuum.
  for (let from: string | null = "-infinity"; from !== null && !isStopped();) {
    const [[batch]]: [[{ next: string | null }]] = await longRunningPool.runWithIndexScans([
      sql`
        with pruned as (
          delete from ${schema}.audit_log where ctid = any(array(
            select ctid from ${schema}.audit_log where expires_at >= ${from}::timestamptz and expires_at <= (select ${NOW})
            order by expires_at limit ${BATCH_SIZE} for update skip locked))
          returning expires_at
        ) select case when count(*) = ${BATCH_SIZE} then to_json(max(expires_at)) end as next from pruned`,
    ]);
    from = batch.next;
  }
}

/**
 * Makes the selected entries expire at most `period` after they were written, and deletes those that are older.
 * Each batch commits separately. Under `isDryRun` it only counts.
 */
export async function shortenAuditEntries(
  { schema, longRunningPool }: Database,
  selection: Pick<AuditQuery, "ruleIds" | "keys">,
  { period, isDryRun }: { period: Duration; isDryRun: boolean },
): Promise<ShortenAuditResult> {
  const total = { shortened: 0, deleted: 0 };
  const matchesEntry = sql`(rule_id, recorded_at, entry.id) = ("ruleId", at, affected.id) and not ${isDryRun}::boolean`;
  for (let after: ShortenedPage["next"]; after !== null;) {
    const [[page]]: [[ShortenedPage]] = await longRunningPool.runWithIndexScans([
      sql`
        with page as materialized (${buildAuditPageSql(schema, { ...selection, after, limit: BATCH_SIZE })}),
        affected as materialized (
          select "ruleId", at, id, expiry, expiry <= ${NOW} as is_expired
          from page, lateral (select ${buildAddIntervalSql(sql`at`, buildIntervalSql(period))} as expiry) computed
          where expiry < "expiresAt"
        ), deleted as (
          delete from ${schema}.audit_log entry using affected where ${matchesEntry} and is_expired
        ), shortened as (
          update ${schema}.audit_log entry set expires_at = least(expires_at, expiry)
          from affected where ${matchesEntry} and not is_expired
        )
        select count(*) filter (where not is_expired)::integer as shortened,
          count(*) filter (where is_expired)::integer as deleted,
          (select json_build_object('timestamp', timestamp, 'id', id::text) from page offset ${BATCH_SIZE - 1}) as next
        from affected`,
    ]);
    total.shortened += page.shortened;
    total.deleted += page.deleted;
    after = page.next;
  }
  return total;
}
