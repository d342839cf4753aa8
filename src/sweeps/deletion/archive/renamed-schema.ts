// A tenant's copies carry its schema's name at the deletion. After a rename, another tenant may have that name.

import type { SchemaScope } from "../../../database/database.ts";
import { buildSetSearchPathSql } from "../../../database/schema-scope.ts";
import { type Sql, sql, textArray } from "../../../database/sql.ts";
import { formatKeyPrefix, KEY_PREFIX_PATTERN, parseKeySchema } from "../../schemas/schema-key.ts";
import { buildCatalogIdSql } from "../../schemas/schema-renames.ts";
import type { SchemaRename } from "./archived-copies.ts";
import { type DeletionRef, IS_RESTORABLE } from "./deletion-store.ts";
import { type ArchiveSession, buildSelectionCondition, type RestoreSelection } from "./restorable.ts";
import { RestoreConflictError } from "./restore-conflict.ts";
import type { RestoreScope } from "./restore-rows.ts";

export interface LocatedDeletion extends DeletionRef {
  /** The name that the schema in `key` has now. Undefined if `key` has no schema. */
  currentSchema?: string | undefined;
}

/** Returns the latest restorable deletion of each selected record, newest first. Several tenants may share a key. */
export async function locateDeletions(
  archive: ArchiveSession,
  sweep: string,
  selection: RestoreSelection,
): Promise<LocatedDeletion[]> {
  const deletions = await selectLocatedDeletions(archive, buildSelectionCondition(sweep, selection));
  return [...indexByCurrentKey(deletions).values()];
}

export async function hasSchema({ session }: ArchiveSession, name: string): Promise<boolean> {
  return (await session.query(sql`select from pg_namespace where nspname = ${name}`)).length > 0;
}

/** By each of `keys` that has one, the latest restorable deletion that was stored under a former name of its schema. */
export async function findRenamedDeletions(
  archive: ArchiveSession,
  sweep: string,
  keys: string[],
): Promise<Map<string, LocatedDeletion>> {
  const deletions = await selectLocatedDeletions(
    archive,
    sql`sweep = ${sweep} and regexp_replace(key, ${KEY_PREFIX_PATTERN}, '') = any(${textArray(keys.map(removeSchema))})`,
  );
  const requestedKeys = new Set(keys);
  return new Map(
    indexByCurrentKey(deletions)
      .entries()
      .filter(([key]) => requestedKeys.has(key)),
  );
}

/**
 * If the schema of the copies is no longer named `name`, puts it on the transaction's search path instead and returns
 * the rename. Throws a `RestoreConflictError` if that schema was dropped, or if the copies are from several schemas
 * that have had that name.
 */
export async function followSchemaRename(
  { transaction, schema, condition }: RestoreScope,
  { name, sharedSchemas }: SchemaScope,
): Promise<SchemaRename | undefined> {
  const rows = await transaction.query<{ currentName: string; isDropped: boolean | null }>(sql`
    select distinct coalesce(min(nspname::text), ${name}) as "currentName",
      bool_or(${buildSameCatalogCondition(schema)} and nspname is null) as "isDropped"
    from (select distinct layout::jsonb from ${schema}.archived_rows where ${condition}) layouts ${buildCurrentSchemaJoin(schema)}
    where layout ->> 'schema' = ${name} group by layout ->> 'schemaOid'`);
  if (rows.some(({ isDropped }) => isDropped))
    throw new RestoreConflictError(`its schema "${name}" was dropped after the deletion`);
  if (rows.length > 1)
    throw new RestoreConflictError(`its copies are from several schemas that have had the name "${name}"`);
  const currentName = rows[0]?.currentName ?? name;
  if (currentName === name) return undefined;
  await transaction.query(buildSetSearchPathSql([currentName, ...sharedSchemas]));
  return { from: name, to: currentName };
}

async function selectLocatedDeletions(
  { session, schema }: ArchiveSession,
  condition: Sql,
): Promise<LocatedDeletion[]> {
  const rows = await session.query<DeletionRef & { renames: [from: string, to: string][] | null }>(sql`
    select archive_id as "archiveId", key, (
      select json_agg(array[layout ->> 'schema', nspname::text])
      from (select distinct layout::jsonb from ${schema}.archived_rows chunk
        where chunk.archive_id = deletion.archive_id and chunk.key = deletion.key) layouts ${buildCurrentSchemaJoin(schema)}
      where layout ->> 'schema' <> nspname::text) as renames
    from ${schema}.deletions deletion where ${condition} and ${IS_RESTORABLE} order by deleted_at desc, key`);
  return rows.map(({ archiveId, key, renames }) => {
    const storedSchema = parseKeySchema(key);
    return {
      archiveId,
      key,
      currentSchema: renames?.find(([from]) => from === storedSchema)?.[1] ?? storedSchema,
    };
  });
}

/** Whether the OIDs in `layout` are those of this database. */
function buildSameCatalogCondition(schema: Sql): Sql {
  return sql`layout ->> 'catalogId' = ${buildCatalogIdSql(schema)}`;
}

// After a dump and restore, either OID alone may identify an object of another tenant.
function buildCurrentSchemaJoin(schema: Sql): Sql {
  return sql`
    left join pg_class c on c.oid = (layout ->> 'oid')::oid and relnamespace = (layout ->> 'schemaOid')::oid
    left join pg_namespace n on n.oid = (layout ->> 'schemaOid')::oid
      and (c.oid is not null or ${buildSameCatalogCondition(schema)})`;
}

/** Keeps the first deletion of each record, by the key that the record has now. */
function indexByCurrentKey(deletions: LocatedDeletion[]): Map<string, LocatedDeletion> {
  const deletionsByKey = new Map<string, LocatedDeletion>();
  for (const deletion of deletions) {
    const { key, currentSchema } = deletion;
    const currentKey = currentSchema === undefined ? key : formatKeyPrefix(currentSchema) + removeSchema(key);
    deletionsByKey.getOrInsert(currentKey, deletion);
  }
  return deletionsByKey;
}

function removeSchema(key: string): string {
  return key.replace(new RegExp(KEY_PREFIX_PATTERN), "");
}
