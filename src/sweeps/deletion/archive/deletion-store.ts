// The statements that write `deletions`, in the app's database.
//
//   from                 to           by
//   (none)               archived     buildInsertArchivedSql: a page of records, deleted in one transaction
//   (none), partial      in_progress  startDeletion: the first batch of a large record
//   in_progress, partial archived     buildFinishDeletionSql with `archive_for`
//   in_progress, partial final        buildFinishDeletionSql without it
//   in_progress          partial      rollBackDeletion, on a conflict
//   archived             final        finalizeDeletions, once `expires_at` has passed
//   final                (none)       finalizeDeletions, which destroys the copies and inserts the deferred jobs
//   any state but final  (none)       restoreDeletions

import { randomUUIDv7 } from "node:crypto";
import {
  buildAddIntervalSql,
  buildIntervalSql,
  json,
  NOW,
  type QueryExecutor,
  type Sql,
  sql,
  textArray,
} from "../../../database/sql.ts";
import type { Duration } from "../../../schedule/duration.ts";

/** Identifies one deletion of one record. */
export interface DeletionRef {
  archiveId: string;
  key: string;
}

/** A deletion in batches that has neither finished nor been rolled back. */
export interface OpenDeletion<Progress = unknown> extends DeletionRef {
  state: "in_progress" | "partial";
  reason: string | null;
  progress: Progress | null;
}

export const IS_OPEN: Sql = sql`(expires_at is null)`;
export const IS_RESTORABLE: Sql = sql`(${IS_OPEN} or state = 'archived' and expires_at > ${NOW})`;

const OPEN_COLUMNS = sql`archive_id as "archiveId", key, state, reason, progress`;

/** Version 7 UUIDs ascend, so that inserts append to the primary key indexes. */
export function createArchiveId(): string {
  return randomUUIDv7();
}

/** Records the deletion of a page of records. `keys` is a `text[]` of the records that were really deleted. */
export function buildInsertArchivedSql(
  schema: Sql,
  page: { sweep: string; archiveId: string; keys: Sql; archiveFor: Duration },
): Sql {
  return sql`
    insert into ${schema}.deletions (archive_id, key, sweep, state, deleted_at, expires_at)
    select ${page.archiveId}::uuid, key, ${page.sweep}::text, 'archived', ${NOW}, ${buildExpirySql(page.archiveFor)}
    from unnest(${page.keys}) key`;
}

/** Selects `OpenDeletion` rows: those of `keys`, or all of the sweep's. */
export function buildListOpenDeletionsSql(schema: Sql, sweep: string, keys?: readonly string[]): Sql {
  return sql`
    select ${OPEN_COLUMNS} from ${schema}.deletions
    where sweep = ${sweep} and ${IS_OPEN} and ${keys ? sql`key = any(${textArray(keys)})` : sql`true`}`;
}

/**
 * Locks and returns the record's open deletion, or inserts one. A `partial` one continues, so that all of the
 * record's copies stay together. The caller must hold the record's row lock, which serializes these calls.
 */
export async function startDeletion<Progress>(
  transaction: QueryExecutor,
  schema: Sql,
  sweep: string,
  key: string,
): Promise<OpenDeletion<Progress>> {
  const [deletion] = await transaction.query<OpenDeletion<Progress>>(sql`
    with resumed as (
      update ${schema}.deletions set state = 'in_progress', reason = null
      where sweep = ${sweep} and key = ${key} and ${IS_OPEN} returning *
    ), inserted as (
      insert into ${schema}.deletions (archive_id, key, sweep, state, deleted_at)
      select ${createArchiveId()}::uuid, ${key}::text, ${sweep}::text, 'in_progress', ${NOW}
      where not exists (select from resumed) returning *
    ) select ${OPEN_COLUMNS} from (table resumed union all table inserted) deletion`);
  return deletion as OpenDeletion<Progress>;
}

export function buildSaveBatchProgressSql(schema: Sql, deletion: DeletionRef, progress: unknown): Sql {
  return sql`
    update ${schema}.deletions set progress = ${json(progress)}::jsonb where ${buildMatchCondition([deletion])}`;
}

/** Runs once the record's own row is deleted. Without `archiveFor` the deletion becomes final. */
export function buildFinishDeletionSql(
  schema: Sql,
  deletion: DeletionRef,
  archiveFor: Duration | undefined,
): Sql {
  return sql`
    update ${schema}.deletions set state = ${archiveFor ? "archived" : "final"}, deleted_at = ${NOW},
      expires_at = ${archiveFor ? buildExpirySql(archiveFor) : NOW}, reason = null, progress = null
    where ${buildMatchCondition([deletion])} and ${IS_OPEN} returning key`;
}

export function buildMarkPartialSql(schema: Sql, deletion: DeletionRef, reason: string): Sql {
  return sql`
    update ${schema}.deletions set state = 'partial', reason = ${reason}
    where ${buildMatchCondition([deletion])} and ${IS_OPEN}`;
}

/** Matches the rows of `deletions`, `archived_rows` or `deferred_jobs` that belong to the given deletions. */
export function buildMatchCondition(deletions: readonly DeletionRef[]): Sql {
  const [first] = deletions;
  if (first && deletions.length === 1)
    return sql`(archive_id = ${first.archiveId}::uuid and key = ${first.key})`;
  const archiveIds = textArray(deletions.map(({ archiveId }) => archiveId));
  const keys = textArray(deletions.map(({ key }) => key));
  return sql`((archive_id, key) in (select * from unnest(${archiveIds}::uuid[], ${keys})))`;
}

function buildExpirySql(archiveFor: Duration): Sql {
  return buildAddIntervalSql(NOW, buildIntervalSql(archiveFor));
}
