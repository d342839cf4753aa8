import { identifier, markPrepared, type QueryExecutor, type Sql, sql } from "../../database/sql.ts";
import { formatSuggestion } from "../../util/spelling-suggestion.ts";
import { CatalogMismatchError } from "./catalog-mismatch.ts";
import { type Distribution, readDistribution } from "./distribution.ts";

export interface Column {
  name: string;
  /** The type without its length modifier, so that a cast to it cannot truncate. For a domain, the base type. */
  type: string;
  notNull: boolean;
}

export interface Index {
  /** The key columns in order, with null for an expression. */
  columns: (string | null)[];
  primary: boolean;
  unique: boolean;
  partial: boolean;
}

/** An application table, as the system catalog describes it. */
export class Table {
  readonly oid: string;
  readonly schema: string;
  readonly name: string;
  readonly partitioned: boolean;
  /** Whether it has, or has had, a rewrite rule (CREATE RULE). */
  readonly hasRules: boolean;
  /** Whether it has, or has had, inheritance children, across which no key is unique. Partitions do not count. */
  readonly hasChildTables: boolean;
  readonly columns: Column[];
  /** Its valid B-tree indexes. */
  readonly indexes: Index[];
  /**
   * Its single-column foreign keys. `table` is the OID of the referenced table, and `target` the referenced
   * column.
   */
  readonly references: { column: string; table: string; target: string }[];
  /** Whether its database has the Citus extension. */
  readonly hasCitus: boolean;
  /** Undefined unless Citus manages the table. */
  readonly distribution: Distribution | undefined;
  readonly sql: Sql;

  constructor(catalogRow: Omit<Table, "sql" | "getColumn" | "findColumn" | "buildColumnSql">) {
    this.oid = catalogRow.oid;
    this.schema = catalogRow.schema;
    this.name = catalogRow.name;
    this.partitioned = catalogRow.partitioned;
    this.hasRules = catalogRow.hasRules;
    this.hasChildTables = catalogRow.hasChildTables;
    this.columns = catalogRow.columns;
    this.indexes = catalogRow.indexes;
    this.references = catalogRow.references;
    this.hasCitus = catalogRow.hasCitus;
    this.distribution = catalogRow.distribution;
    this.sql = identifier(catalogRow.schema, catalogRow.name);
  }

  findColumn(columnName: string): Column | undefined {
    return this.columns.find(({ name }) => name === columnName || name === unquote(columnName));
  }

  /** Like `findColumn`, but throws an error that names `fieldName` if the column does not exist. */
  getColumn(columnName: string, fieldName: string): Column {
    const column = this.findColumn(columnName);
    if (column) return column;
    const names = this.columns.map(({ name }) => name);
    const hint = formatSuggestion(columnName, names) || ` Its columns are ${names.join(", ")}.`;
    throw new CatalogMismatchError(
      `${fieldName} names the column "${columnName}", which the table "${this.name}" does not have.${hint}`,
    );
  }

  /** A fully qualified column reference, which resolves to this table inside any subquery. */
  buildColumnSql({ name }: Pick<Column, "name">): Sql {
    return identifier(this.schema, this.name, name);
  }
}

/** Splits `tableName`, which may be schema-qualified and quoted, into its unquoted parts. */
export function splitTableName(tableName: string): string[] {
  return (tableName.match(/"(?:[^"]|"")*"|[^.]+/g) ?? [tableName]).map(unquote);
}

export async function inspectTable(session: QueryExecutor, nameParts: string[]): Promise<Table> {
  const [catalogRow] = await session.query<Table & { kind: string }>(
    markPrepared(sql`
    select c.oid::text, n.nspname as schema, c.relname as name, c.relkind as kind, c.relkind = 'p' as partitioned,
      c.relhasrules as "hasRules", c.relhassubclass and c.relkind <> 'p' as "hasChildTables",
      to_regclass('pg_catalog.pg_dist_partition') is not null as "hasCitus",
      to_json(array(
        select json_build_object('name', attname, 'notNull', attnotnull,
          'type', format_type(coalesce(nullif(typbasetype, 0), atttypid), -1))
        from pg_attribute join pg_type t on t.oid = atttypid
        where attrelid = c.oid and attnum > 0 and not attisdropped order by attnum
      )) as columns,
      to_json(array(
        select json_build_object('primary', indisprimary, 'unique', indisunique, 'partial', indpred is not null,
          'columns', array(
            select (select attname from pg_attribute where attrelid = c.oid and attnum = indkey[key_index])
            from generate_series(0, indnkeyatts - 1) key_index))
        from pg_index join pg_class i on i.oid = indexrelid join pg_am am on am.oid = i.relam
        where indrelid = c.oid and indisvalid and amname = 'btree' order by indexrelid
      )) as indexes,
      to_json(array(
        select json_build_object('table', confrelid::text,
          'column', (select attname from pg_attribute where attrelid = conrelid and attnum = conkey[1]),
          'target', (select attname from pg_attribute where attrelid = confrelid and attnum = confkey[1]))
        from pg_constraint where conrelid = c.oid and contype = 'f' and cardinality(conkey) = 1
      )) as "references"
    from pg_class c join pg_namespace n on n.oid = c.relnamespace
    where c.oid = to_regclass(${nameParts.length <= 2 ? identifier(...nameParts).text : null})`),
  );
  const tableName = nameParts.join(".");
  if (!catalogRow)
    throw new CatalogMismatchError(
      `The table "${tableName}" does not exist.${await suggestTableName(session, nameParts)}`,
    );
  if (catalogRow.kind !== "r" && catalogRow.kind !== "p") {
    throw new CatalogMismatchError(
      `"${tableName}" is not a table. Sweep the table behind it, whose rows can be locked.`,
    );
  }
  const distribution = catalogRow.hasCitus ? await readDistribution(session, catalogRow.oid) : undefined;
  return new Table({ ...catalogRow, distribution });
}

/**
 * Suggests only tables of the named schema, or of the search path, and none whose name differs only in digits.
 * Any other table may be another tenant's.
 */
async function suggestTableName(session: QueryExecutor, nameParts: string[]): Promise<string> {
  const [tableName = "", schemaName] = nameParts.toReversed();
  const isInScope = schemaName === undefined ? sql`pg_table_is_visible(c.oid)` : sql`nspname = ${schemaName}`;
  const tables = await session.query<{ name: string }>(sql`
    select relname as name from pg_class c join pg_namespace n on n.oid = relnamespace
    where relkind in ('r', 'p') and not relispartition and nspname !~ '^(pg_|information_schema$)' and ${isInScope}
    limit 5000`);
  const removeDigits = (name: string): string => name.replace(/_?\d/g, "");
  const names = tables
    .map(({ name }) => name)
    .filter((name) => removeDigits(name) !== removeDigits(tableName));
  const searchPathHint = schemaName === undefined ? " If it is outside the search path, add its schema." : "";
  return formatSuggestion(tableName, names) || searchPathHint;
}

function unquote(name: string): string {
  return /^".+"$/s.test(name) ? name.slice(1, -1).replaceAll('""', '"') : name;
}
