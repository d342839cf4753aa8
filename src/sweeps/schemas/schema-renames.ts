// The keys in `sweep_memory` start with the schema's name. Under `repeat: once`, `sweeps.known_schemas` therefore
// stores each schema's name by its OID, which a rename keeps and a drop does not.

import { randomUUID } from "node:crypto";
import type { Database } from "../../database/database.ts";
import { json, literal, type QueryExecutor, type Sql, sql, textArray } from "../../database/sql.ts";
import { formatRecordLane } from "../../queue/lanes.ts";
import { IS_RUNNING } from "../../queue/store/job-states.ts";
import { buildKeyRangeCondition, formatKeyPrefix } from "./schema-key.ts";

interface SchemaIdentity {
  oid: string;
  /** The name in its stored keys. Null if no pass has seen the schema. */
  storedName: string | null;
  /** Null if the schema was dropped. */
  name: string | null;
}

/** The names whose rows in `sweep_memory` are not, or no longer, those of the schema with that name. */
export async function listOutdatedNames(
  { schema }: Database,
  session: QueryExecutor,
  sweepName: string,
): Promise<Set<string>> {
  return collectOutdatedNames(await session.query(buildIdentitiesSql(schema, sweepName, [])));
}

/**
 * Moves the processed records of renamed schemas, deletes those of dropped ones, and stores the OIDs of
 * `selectedNames`. Returns whether `sweep_memory` has changed. The caller must then discover the schemas again.
 */
export async function followSchemaRenames(
  { appDatabase, queueDatabase }: Record<"appDatabase" | "queueDatabase", Database>,
  sweepName: string,
  selectedNames: string[],
): Promise<boolean> {
  const { schema, longRunningPool: pool } = appDatabase;
  const identities = await pool.query<SchemaIdentity>(buildIdentitiesSql(schema, sweepName, selectedNames));
  if (identities.every(({ storedName, name }) => storedName === name)) return false;
  const outdatedNames = collectOutdatedNames(identities);
  // A running handler would write its key after the move. These schemas stay excluded until a later pass.
  const isDeferred = await hasRunningJobs(queueDatabase, sweepName, outdatedNames);
  const names = identities.flatMap(({ oid, storedName, name }) => {
    const nextName = isDeferred && outdatedNames.has(storedName ?? (name as string)) ? storedName : name;
    return nextName === null ? [] : [[oid, nextName]];
  });
  const changes = isDeferred ? [] : identities.filter(isChanged);
  return pool.transaction(async (connection) => {
    // An overlapping attempt of the pass may have moved the records since they were read.
    await connection.query(sql`select from ${schema}.sweeps where name = ${sweepName} for update`);
    const current = await listOutdatedNames(appDatabase, connection, sweepName);
    if (current.symmetricDifference(outdatedNames).size > 0) return true;
    for (const statement of buildMoveStatements(schema, sweepName, changes))
      await connection.query(statement, Number.POSITIVE_INFINITY);
    await connection.query(sql`
      update ${schema}.sweeps set known_schemas = jsonb_build_object(
        'catalogId', ${buildCatalogIdSql(schema)}, 'names', ${json(Object.fromEntries(names))})
      where name = ${sweepName}`);
    return changes.length > 0;
  });
}

/** Whether `name` is a stored name. `followSchemaRenames` alone may then delete its records. */
export function buildIsKnownCondition(schema: Sql, sweepName: string, name: string): Sql {
  return sql`exists (select from (${buildStoredNamesSql(schema, sweepName)}) stored where stored_name = ${name})`;
}

function isChanged({ storedName, name }: SchemaIdentity): boolean {
  return storedName !== null && storedName !== name;
}

function collectOutdatedNames(identities: SchemaIdentity[]): Set<string> {
  const names = identities.filter(isChanged).flatMap(({ storedName, name }) => [storedName, name]);
  return new Set(names.filter((name) => name !== null));
}

/** A dump and restore, or `pg_upgrade`, assigns new OIDs and changes this ID. Schemas then keep their names' records. */
export function buildCatalogIdSql(schema: Sql): Sql {
  return sql`concat_ws('/', (select system_identifier from pg_control_system()),
    (select oid from pg_database where datname = current_database()), ${literal(`${schema.text}.sweeps`)}::regclass::oid)`;
}

function buildStoredNamesSql(schema: Sql, sweepName: string): Sql {
  // Through `to_jsonb`, so that a read also works before the migration that adds the column.
  return sql`
    select key::oid as oid, value as stored_name
    from (select to_jsonb(sweeps) -> 'known_schemas' as known from ${schema}.sweeps where name = ${sweepName} offset 0) sweep,
      jsonb_each_text(known -> 'names')
    where known ->> 'catalogId' = ${buildCatalogIdSql(schema)}`;
}

function buildIdentitiesSql(schema: Sql, sweepName: string, selectedNames: string[]): Sql {
  return sql`
    select oid::text, stored_name as "storedName", nspname as name
    from (${buildStoredNamesSql(schema, sweepName)}) stored full join pg_namespace using (oid)
    where stored_name is not null or nspname::text in (select unnest(${textArray(selectedNames)}))`;
}

async function hasRunningJobs(
  { schema, longRunningPool }: Database,
  sweepName: string,
  schemaNames: Set<string>,
): Promise<boolean> {
  if (schemaNames.size === 0) return false;
  const rows = await longRunningPool.query(sql`
    select from ${schema}.live_jobs where stage = 'ready' and lane = ${formatRecordLane(sweepName)} and ${IS_RUNNING}
      and args ->> 'schema' = any(${textArray([...schemaNames])}) limit 1`);
  return rows.length > 0;
}

/** Keys move through a temporary prefix, since two schemas may have exchanged their names. */
function buildMoveStatements(schema: Sql, sweepName: string, changes: SchemaIdentity[]): Sql[] {
  const buildRowsCondition = (prefix: string): Sql =>
    sql`sweep = ${sweepName} and ${buildKeyRangeCondition(sql`key`, prefix)}`;
  const buildMoveSql = (from: string, to: string): Sql => sql`
    update ${schema}.sweep_memory set key = ${to}::text || substr(key, length(${from}::text) + 1)
    where ${buildRowsCondition(from)}`;
  const renames = changes.flatMap(({ storedName, name }) =>
    name === null
      ? []
      : { from: formatKeyPrefix(storedName as string), via: `${randomUUID()}:`, to: formatKeyPrefix(name) },
  );
  return [
    ...renames.map(({ from, via }) => buildMoveSql(from, via)),
    ...collectOutdatedNames(changes)
      .values()
      .map(
        (name) => sql`delete from ${schema}.sweep_memory where ${buildRowsCondition(formatKeyPrefix(name))}`,
      ),
    ...renames.map(({ via, to }) => buildMoveSql(via, to)),
  ];
}
