// Audit entries, archives and the history keep the name that a tenant's schema had when they were written.
// `schema_names` records which schema had a name at which time.

import type { Database } from "../../database/database.ts";
import { NOW, type Sql, sql, textArray } from "../../database/sql.ts";
import type { HistorySession } from "../inspection/history-queries.ts";
import { formatKeyPrefix, type KeyAlias, parseKeySchema } from "./schema-key.ts";
import { buildCatalogIdSql } from "./schema-renames.ts";

interface NamePeriod {
  name: string;
  since: Date;
  until: Date | null;
  /** Whether it belongs to the schema that was asked for. */
  isOwn: boolean;
}

/** Stores those of `names` that are new for their schema. It must precede the work that is stored under them. */
export async function recordSchemaNames(
  { schema, longRunningPool }: Database,
  names: string[],
): Promise<void> {
  const table = sql`${schema}.schema_names`;
  const catalogId = sql`(select ${buildCatalogIdSql(schema)})`;
  await longRunningPool.runInTransaction([
    // After a dump and restore, a schema is matched by its last name, unless another had taken that name.
    sql`
      update ${table} stored set catalog_id = ${catalogId}, schema_oid = coalesce(successors.oid, 0)
      from ${table} old left join (
        select schema_oid, n.oid from (${buildLatestNamesSql(schema)}) latest join pg_namespace n on nspname = name
      ) successors using (schema_oid)
      where (stored.name, stored.since) = (old.name, old.since) and stored.catalog_id <> ${catalogId}`,
    sql`
      insert into ${table} (name, since, schema_oid, catalog_id)
      select nspname, ${NOW}, oid, ${catalogId} from pg_namespace
      where nspname::text in (select unnest(${textArray(names)}))
        and (nspname::text, oid) not in (${buildLatestNamesSql(schema)})
      order by nspname on conflict do nothing`,
    sql`delete from ${table} where name not in (select name from ${table} join pg_namespace on oid = schema_oid)`,
  ]);
}

/**
 * The stored forms of `key`, which is a record's key or a schema's prefix: with each former name of its schema, and
 * with the current one except while another existing schema had it. Just `key` if no schema has that name now.
 */
export async function listKeyAliases({ session, schema }: HistorySession, key: string): Promise<KeyAlias[]> {
  const name = parseKeySchema(key);
  if (name === undefined) return [{ key }];
  const periods = await session.query<NamePeriod>(sql`
    select name, since, until, schema_oid = requested.oid as "isOwn"
    from (
      select *, lead(since) over (partition by name order by since) as until from ${schema}.schema_names
      where catalog_id = (select ${buildCatalogIdSql(schema)})
    ) periods, pg_namespace requested
    where requested.nspname::text = ${name} and (schema_oid = requested.oid) <> (name = ${name})
      and schema_oid in (select oid from pg_namespace)
    order by since`);
  const rowKey = key.slice(formatKeyPrefix(name).length);
  const aliases: KeyAlias[] = [];
  let openAlias: KeyAlias | undefined = { key };
  for (const { name: formerName, since, until, isOwn } of periods) {
    if (isOwn) aliases.push({ key: formatKeyPrefix(formerName) + rowKey, since, until: until ?? undefined });
    else {
      aliases.push({ ...openAlias, key, until: since });
      openAlias = until ? { key, since: until } : undefined;
    }
  }
  return openAlias ? [...aliases, openAlias] : aliases;
}

/** Selects the name and the OID of each row that is the latest both of its name and of its schema. */
function buildLatestNamesSql(schema: Sql): Sql {
  return sql`
    select name, schema_oid from (
      select *, max(since) over (partition by name) as name_since, max(since) over (partition by schema_oid) as oid_since
      from ${schema}.schema_names) stored_names
    where since = name_since and since = oid_since and schema_oid <> 0`;
}
