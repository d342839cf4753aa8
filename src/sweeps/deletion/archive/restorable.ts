// Queries for the deletions that can be restored.

import { join, type QueryExecutor, type Sql, sql, textArray } from "../../../database/sql.ts";
import {
  buildAliasPeriodCondition,
  buildKeyRangeCondition,
  type KeyAlias,
} from "../../schemas/schema-key.ts";
import { type DeletionRef, IS_OPEN, IS_RESTORABLE } from "./deletion-store.ts";

export type RestoreSelection = { keys: readonly string[] } | { since: Date };

export interface RestorableRow {
  key: string;
  state: "archived" | "in_progress" | "partial";
  deletedAt: Date;
  expiresAt: Date | null;
  reason: string | null;
  rowCount: number;
}

export interface RestorableFilter {
  /** Selects one record. */
  keys?: KeyAlias[];
  /** Without `keys`, selects the records of one schema. */
  keyPrefixes?: KeyAlias[];
  limit: number;
}

export interface ArchiveSession {
  session: QueryExecutor;
  schema: Sql;
}

/** A condition on `deletions`. */
export function buildSelectionCondition(sweep: string, selection: RestoreSelection): Sql {
  return "keys" in selection
    ? sql`sweep = ${sweep} and key = any(${textArray(selection.keys)})`
    : sql`sweep = ${sweep} and deleted_at >= ${selection.since}::timestamptz`;
}

/** Returns the latest restorable deletion of each selected key, newest first. */
export function selectDeletions(
  { session, schema }: ArchiveSession,
  sweep: string,
  selection: RestoreSelection,
): Promise<DeletionRef[]> {
  return session.query<DeletionRef>(sql`
    select archive_id as "archiveId", key from (
      select distinct on (key) archive_id, key, deleted_at from ${schema}.deletions
      where ${buildSelectionCondition(sweep, selection)} and ${IS_RESTORABLE} order by key, deleted_at desc
    ) latest order by deleted_at desc, key`);
}

/** Lists unfinished deletions, then archived ones, each newest first. */
export function listRestorable(
  { session, schema }: ArchiveSession,
  sweep: string,
  { keys, keyPrefixes = [{ key: "" }], limit }: RestorableFilter,
): Promise<RestorableRow[]> {
  const ranges = (keys ?? keyPrefixes).flatMap((alias) =>
    [IS_OPEN, sql`not ${IS_OPEN} and ${IS_RESTORABLE}`].map(
      (condition) => sql`(
      select * from ${schema}.deletions
      where sweep = ${sweep} and ${keys ? sql`key = ${alias.key}` : buildKeyRangeCondition(sql`key`, alias.key)}
        and ${buildAliasPeriodCondition(sql`deleted_at`, alias)} and ${condition}
      order by deleted_at desc limit ${limit})`,
    ),
  );
  return session.query<RestorableRow>(sql`
    select key, state, deleted_at as "deletedAt", expires_at as "expiresAt", reason, (
      select coalesce(sum(row_count), 0)::float8 from ${schema}.archived_rows chunk
      where chunk.archive_id = deletion.archive_id and chunk.key = deletion.key) as "rowCount"
    from (${join(ranges, " union all ")}) deletion
    order by ${IS_OPEN} desc, deleted_at desc, key limit ${limit}`);
}
