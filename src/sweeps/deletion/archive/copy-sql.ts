// Inserts that store copies and deferred jobs. Each is meant for a CTE beside the `delete` or `update` whose
// `returning` rows it reads, so that a copy exists if and only if the change commits.

import { identifier, join, json, literal, type Sql, sql } from "../../../database/sql.ts";
import type { InsertParams } from "../../../queue/insert-options.ts";
import { buildCatalogIdSql } from "../../schemas/schema-renames.ts";

export interface TableName {
  schema: string;
  name: string;
}

/** The JSON in `archived_rows.layout`. */
export interface Layout extends TableName {
  /** With `columnNumbers`, it identifies a table or a column that has since been renamed. */
  oid: string;
  /** With `oid`, it identifies a schema that has since been renamed. Older copies lack it. */
  schemaOid?: string;
  /** The catalog that the OIDs are from. In the same one, they tell a dropped schema from a new one of its name. */
  catalogId?: string;
  /** The fields of each row text. For overwritten values: the key, the old values, then the new values. */
  columns: string[];
  columnNumbers: number[];
  /** Only for overwritten values: how many of `columns` identify the row. */
  keyLength?: number;
}

interface CopyTarget {
  /** duesweep's schema. */
  schema: Sql;
  archiveId: string;
  /** A CTE's name or a parenthesized query, without an alias. Its column `record_key` is the record's key. */
  source: Sql;
}

// A chunk holds about 1,000 small rows or 1 MB, far from the 1 GB limit of a value even when it is decompressed.
const CHUNK_BYTES = sql`1000000`;
const ROW_OVERHEAD_BYTES = sql`1000`;

/**
 * Stores deleted rows. `source.old_row` has the row type of `table`. The column names are read by the same
 * statement, under its table lock, so that a concurrent ALTER TABLE cannot make them disagree with the rows.
 */
export function buildCopyRowsSql(target: CopyTarget & { table: TableName }): Sql {
  return buildInsertChunksSql(target, sql`old_row`, buildRowLayoutSql(target.schema, target.table));
}

/** The layout under which a deleted row of `table` is stored now. */
export function buildRowLayoutSql(schema: Sql, table: TableName): Sql {
  const columns = sql`
    select attname, attnum, attnum as position from pg_catalog.pg_attribute
    where attrelid = ${buildOidSql(table)} and attnum > 0 and not attisdropped`;
  return buildLayoutSql(schema, table, columns, sql``);
}

/**
 * Stores the values of `columns` that an update overwrites. `source.old_row` and `source.new_row` have the row
 * type of `table`. `keyColumns` are unique and not null. For a table without a key, pass all other columns.
 */
export function buildCopyValuesSql(
  target: CopyTarget & { table: TableName; keyColumns: readonly string[]; columns: readonly string[] },
): Sql {
  const { table, keyColumns, columns } = target;
  const fields = [
    ...keyColumns.map((name) => sql`(new_row).${identifier(name)}`),
    ...columns.map((name) => sql`(old_row).${identifier(name)}`),
    ...columns.map((name) => sql`(new_row).${identifier(name)}`),
  ];
  const names = join([...keyColumns, ...columns, ...columns].map(literal), ", ");
  const layoutColumns = sql`
    select attname, attnum, position from unnest(array[${names}]::name[]) with ordinality listed (attname, position)
      join pg_catalog.pg_attribute using (attname) where attrelid = ${buildOidSql(table)}`;
  const layout = buildLayoutSql(
    target.schema,
    table,
    layoutColumns,
    sql`, 'keyLength', ${keyColumns.length}::integer`,
  );
  return buildInsertChunksSql(target, sql`row(${join(fields, ", ")})`, layout);
}

/** Defers one job for each row of `source`. `source.args` is JSON in the format of `encodeArguments`. */
export function buildDeferJobsSql(target: CopyTarget & { insertParams: InsertParams }): Sql {
  return sql`
    insert into ${target.schema}.deferred_jobs (archive_id, key, insert_params, job_count, args_texts)
    select ${target.archiveId}::uuid, record_key, ${json(target.insertParams)}, count(*), array_agg(item)
    from ${buildChunksSql(target.source, sql`args::text`)}`;
}

function buildInsertChunksSql({ schema, archiveId, source }: CopyTarget, row: Sql, layout: Sql): Sql {
  return sql`
    insert into ${schema}.archived_rows (archive_id, key, layout, row_count, row_texts)
    select ${archiveId}::uuid, record_key, ${layout}, count(*), ${schema}.encode_rows(array_agg(item))
    from ${buildChunksSql(source, row)}`;
}

/** A from-item and a `group by` clause that yield one group for each chunk. */
function buildChunksSql(source: Sql, item: Sql): Sql {
  return sql`(
      select record_key, item,
        sum(pg_column_size(item) + ${ROW_OVERHEAD_BYTES}) over (rows unbounded preceding) / ${CHUNK_BYTES} as chunk
      from (select record_key::text collate "C" as record_key, ${item} as item from ${source} duesweep_source) items
    ) chunks group by chunk, record_key`;
}

function buildLayoutSql(schema: Sql, table: TableName, columns: Sql, extraFields: Sql): Sql {
  return sql`(
    select json_build_object('schema', ${literal(table.schema)}, 'name', ${literal(table.name)},
      'catalogId', ${buildCatalogIdSql(schema)},
      'schemaOid', (select relnamespace::text from pg_catalog.pg_class where oid = ${buildOidSql(table)}),
      'oid', ${buildOidSql(table)}::oid::text, 'columns', array_agg(attname order by position),
      'columnNumbers', array_agg(attnum order by position) ${extraFields})::text
    from (${columns}) layout_columns)`;
}

function buildOidSql({ schema, name }: TableName): Sql {
  return sql`${literal(identifier(schema, name).text)}::regclass`;
}
