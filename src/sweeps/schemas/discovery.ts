import type { SchemaSource } from "../../config/entry.ts";
import type { Database } from "../../database/database.ts";
import { describeFallback } from "../../database/fallback-guard.ts";
import { scopeDatabase } from "../../database/schema-scope.ts";
import { type QueryExecutor, raw, sql, textArray } from "../../database/sql.ts";
import { createScanSession } from "../locks/lock-timeout.ts";
import { splitTableName } from "../rule/catalog.ts";
import { runProbeQuery } from "../rule/expression.ts";
import type { Rule } from "../rule/rule.ts";
import { type AmbiguousTable, listAmbiguousTables } from "./ambiguous-tables.ts";
import { listOutdatedNames } from "./schema-renames.ts";

export interface SchemaProblem {
  /**
   * `missing`: `schemas.sql` lists it, but it does not exist or is not the application's. `incomplete`: it lacks a
   * table, a column or a privilege. `locked`: a table is locked. `slow`: a read timed out. `failed`: any other error.
   */
  kind: "missing" | "incomplete" | "locked" | "slow" | "failed";
  message: string;
}

/** A schema that a rule's `schemas` selects. */
export interface TenantSchema {
  name: string;
  /** Null if it is missing. */
  oid: string | null;
  /** The rest of its search path: that of the connection, without any tenant's schema. */
  sharedSchemas: string[];
  hasSweptTable: boolean;
  /** The OIDs of the shared tables that tenants are expected to have too. */
  ambiguousTableOids: string[];
  lacksAmbiguousTable: boolean;
  /** Whether the name has passed to another schema, or this one had another name, since the last pass. */
  isRenamed: boolean;
  /** Equal for schemas in which the rule compiles to the same SQL, apart from the schema's name. */
  shape: string;
  /** Why it cannot be swept now, as far as the catalog shows it. */
  problem: SchemaProblem | undefined;
}

export interface SchemaList {
  names: string[];
  /** The names from `schemas.sql` that are not in `names`. */
  missingNames: string[];
  sharedSchemas: string[];
}

interface CatalogRow {
  name: string;
  oid: string;
  /** A hash of the swept table's columns and indexes. Null if the schema lacks the table. */
  tableHash: string | null;
  isLocked: boolean;
}

const MISSING: SchemaProblem = {
  kind: "missing",
  message: "The schema does not exist, or belongs to PostgreSQL, an extension or duesweep.",
};
const RENAMED: SchemaProblem = {
  kind: "locked",
  message: "The schema was renamed or created again. The next pass updates its processed records.",
};

/** The names that `source` selects, without those of PostgreSQL, of an extension and of any duesweep installation. */
export async function listSchemas(
  { schemaName }: Database,
  session: QueryExecutor,
  source: SchemaSource,
): Promise<SchemaList> {
  const selectedNames =
    source.kind === "sql"
      ? sql`select duesweep_name::text from (${raw(source.sql)}\n) duesweep_listed (duesweep_name)`
      : sql`select nspname::text from pg_namespace where nspname like ${toLikePattern(source.pattern)}`;
  const [row] = await runProbeQuery<{ names: string[]; otherNames: string[]; searchPath: string[] }>(
    session,
    '"schemas" is not a valid query',
    sql`
      select coalesce(json_agg(name order by name) filter (where is_tenant), '[]') as names,
        coalesce(json_agg(name order by name) filter (where not is_tenant), '[]') as "otherNames",
        to_json(current_schemas(false)) as "searchPath"
      from (
        select distinct name collate "C" as name, name collate "C" in (
          select nspname::text from pg_namespace n
          where nspname !~ '^(pg_|information_schema$)' and nspname <> ${schemaName}
            and n.oid not in (select relnamespace from pg_class where relname = 'sweep_memory')
            and n.oid not in (select objid from pg_depend where classid = 'pg_namespace'::regclass and deptype = 'e')
        ) as is_tenant
        from (${selectedNames}) selected (name) where name is not null) checked`,
  );
  const { names = [], otherNames = [], searchPath = [] } = row ?? {};
  return {
    names,
    missingNames: source.kind === "sql" ? otherNames : [],
    sharedSchemas: searchPath.filter((name) => !names.includes(name)),
  };
}

/** `database`, or under `schemas` its view for the schema `name`, whether or not the rule still selects it. */
export async function resolveScopedDatabase(
  database: Database,
  { schemas: source, table }: Pick<Rule["sweep"], "schemas" | "table">,
  name: string | undefined,
): Promise<Database> {
  if (!source || name === undefined) return database;
  const session = createScanSession(database.longRunningPool);
  const list = await listSchemas(database, session, source);
  const [tableName = ""] = splitTableName(table);
  const tables = await listAmbiguousTables(session, list, tableName);
  return scopeDatabase(
    database,
    name,
    list.sharedSchemas,
    tables.map(({ oid }) => oid),
  );
}

/**
 * Reads the catalog for all schemas of the rule in a few statements, which lock none of their tables. With
 * `sweepName`, it also detects renames, which needs duesweep's tables.
 */
export async function discoverSchemas(
  database: Database,
  session: QueryExecutor,
  { sweep: rule }: Pick<Rule, "sweep">,
  sweepName?: string,
): Promise<TenantSchema[]> {
  const list = await listSchemas(database, session, rule.schemas as SchemaSource);
  const [tableName = ""] = splitTableName(rule.table);
  const rows = await readCatalog(session, list, tableName);
  const ambiguousTables = await listAmbiguousTables(session, list, tableName);
  const outdatedNames =
    rule.repeat === "once" && sweepName !== undefined
      ? await listOutdatedNames(database, session, sweepName)
      : undefined;
  const absentTables = groupAbsentTables(ambiguousTables, list.names);
  const tenantCount = rows.filter(({ tableHash }) => tableHash !== null).length;
  const ruleText = JSON.stringify({ ...rule, schemas: undefined });
  const common = {
    sharedSchemas: list.sharedSchemas,
    ambiguousTableOids: ambiguousTables.map(({ oid }) => oid),
  };
  return [
    ...rows.map((row): TenantSchema => {
      const { name, oid, tableHash } = row;
      const absent = absentTables.get(name) ?? [];
      // In SQL that names the schema itself, that name cannot be replaced by another schema's.
      const isNamedByRule = ruleText.includes(name) || /["\\]/.test(name);
      const shape = JSON.stringify([tableHash, absent.map((table) => table.oid), isNamedByRule && name]);
      // Its migration is outstanding, so its records wait instead of failing at the guard.
      const expectedTable = absent.find(({ schemaNames }) => schemaNames.length * 2 >= tenantCount);
      const isRenamed = outdatedNames?.has(name) ?? false;
      const problem = findProblem(row, tableName, expectedTable) ?? (isRenamed ? RENAMED : undefined);
      const flags = { hasSweptTable: tableHash !== null, lacksAmbiguousTable: absent.length > 0, isRenamed };
      return { name, oid, ...common, ...flags, shape, problem };
    }),
    ...list.missingNames.map((name) => ({
      name,
      oid: null,
      ...common,
      hasSweptTable: false,
      lacksAmbiguousTable: false,
      isRenamed: false,
      shape: "",
      problem: MISSING,
    })),
  ];
}

/** By the name of each schema, the ambiguous tables that it lacks. */
function groupAbsentTables(tables: AmbiguousTable[], names: string[]): Map<string, AmbiguousTable[]> {
  const absentTables = new Map<string, AmbiguousTable[]>();
  const allNames = new Set(names);
  for (const table of tables)
    for (const name of allNames.difference(new Set(table.schemaNames)))
      absentTables.getOrInsert(name, []).push(table);
  return absentTables;
}

function toLikePattern(pattern: string): string {
  return pattern
    .replace(/[\\%_]/g, "\\$&")
    .replaceAll("*", "%")
    .replaceAll("?", "_");
}

function readCatalog(
  session: QueryExecutor,
  { names }: SchemaList,
  tableName: string,
): Promise<CatalogRow[]> {
  // `offset 0` keeps one index probe for each schema, since the catalog's statistics may predate the schemas.
  // The trigger marks a table that Citus manages, for which a rule compiles to other SQL.
  return session.query(sql`
    select nspname as name, n.oid::text,
      case when c.oid is not null then md5(concat(c.relkind,
        exists (select from pg_trigger where tgrelid = c.oid and tgisinternal and tgname ~ '^truncate_trigger'),
        (select array_agg(
            concat_ws(' ', attnum, quote_ident(attname), attnotnull, (select typname from pg_type where oid = atttypid))
            order by attnum)
          from pg_attribute where attrelid = c.oid and attnum > 0 and not attisdropped),
        (select array_agg(concat_ws(' ', indkey, indisprimary, indisunique, indpred is null) order by indexrelid)
          from pg_index where indrelid = c.oid and indisvalid))) end as "tableHash",
      c.oid in (
        select relation from pg_locks where locktype = 'relation' and mode = 'AccessExclusiveLock'
          and pid is distinct from pg_backend_pid()
          and database = (select oid from pg_database where datname = current_database())) is true as "isLocked"
    from unnest(${textArray(names)}) with ordinality given (name, position),
      lateral (select oid, nspname from pg_namespace where nspname = given.name::name offset 0) n
      left join lateral (
        select oid, relkind from pg_class where relname = ${tableName}::name and relnamespace = n.oid offset 0) c on true
    order by position`);
}

function findProblem(
  { tableHash, isLocked }: CatalogRow,
  tableName: string,
  absentTable: AmbiguousTable | undefined,
): SchemaProblem | undefined {
  if (tableHash === null) return { kind: "incomplete", message: `The schema has no table "${tableName}".` };
  if (absentTable) return { kind: "incomplete", message: describeFallback(absentTable.name) };
  return isLocked ? { kind: "locked", message: `The table "${tableName}" is locked.` } : undefined;
}
