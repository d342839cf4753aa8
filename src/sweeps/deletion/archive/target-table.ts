// Reads from the catalog the table into which copies are restored, as it is now.

import { identifier, markPrepared, type QueryExecutor, sql } from "../../../database/sql.ts";
import { type Distribution, readDistribution } from "../../rule/distribution.ts";
import { buildColumnNamesSql, buildRootOidSql, buildUniqueKeysSql } from "../catalog-sql.ts";
import type { Layout, TableName } from "./copy-sql.ts";

export interface TargetColumn {
  name: string;
  number: number;
  /** The base type without a length modifier. A cast to it cannot truncate, and the assignment checks the length. */
  type: string;
  declaredType: string;
  isGenerated: boolean;
}

interface TargetForeignKey {
  name: string;
  columns: string[];
  parent: TableName;
  parentRootOid: string;
  parentColumns: string[];
}

/** A table into which copies are restored. */
export interface TargetTable extends TableName {
  oid: string;
  /** The OID of the top of its partition tree, or else its own. */
  rootOid: string;
  isPartitioned: boolean;
  columns: TargetColumn[];
  /** The columns of each unique index that identifies every row, the primary key first. */
  uniqueKeys: string[][];
  /** Including those that are declared on a partition. */
  foreignKeys: TargetForeignKey[];
  hasBeforeInsertTrigger: boolean;
  distribution?: Distribution | undefined;
}

/** Finds the table by its name or, if it was renamed, by its OID and one of its columns. */
export async function findTargetTable(
  session: QueryExecutor,
  layout: Layout,
): Promise<TargetTable | undefined> {
  const [row] = await session.query<{ table: TargetTable; hasCitus: boolean }>(
    markPrepared(sql`
    select json_build_object('schema', nspname, 'name', relname, 'oid', c.oid::text,
      'rootOid', ${buildRootOidSql(sql`c.oid`)}::text, 'isPartitioned', relkind = 'p',
      'columns', array(
        select json_build_object('name', attname, 'number', attnum, 'isGenerated', attgenerated <> '',
          'type', format_type(coalesce(nullif(typbasetype, 0), atttypid), -1),
          'declaredType', format_type(atttypid, atttypmod))
        from pg_attribute join pg_type t on t.oid = atttypid
        where attrelid = c.oid and attnum > 0 and not attisdropped),
      'uniqueKeys', array(${buildUniqueKeysSql(sql`c.oid`)}),
      'foreignKeys', array(
        select json_build_object('name', conname, 'columns', ${buildColumnNamesSql(sql`conrelid`, sql`conkey`)},
          'parent', (
            select json_build_object('schema', nspname, 'name', relname)
            from pg_class parent join pg_namespace n on n.oid = relnamespace where parent.oid = confrelid),
          'parentRootOid', ${buildRootOidSql(sql`confrelid`)}::text,
          'parentColumns', ${buildColumnNamesSql(sql`confrelid`, sql`confkey`)})
        from pg_constraint
        where contype = 'f' and conparentid = 0
          and (conrelid = any(tree.oids) or conrelid in (select pg_partition_ancestors(c.oid)::oid))),
      -- The bits of tgtype are: 1 for each row, 2 before, 4 insert.
      'hasBeforeInsertTrigger', exists (
        select from pg_trigger where tgrelid = any(tree.oids) and tgtype & 7 = 7 and tgenabled <> 'D')
    ) as table, to_regclass('pg_catalog.pg_dist_partition') is not null as "hasCitus"
    from pg_class c join pg_namespace n on n.oid = relnamespace,
      lateral (select c.oid || array(select relid::oid from pg_partition_tree(c.oid)) as oids) tree
    where relkind in ('r', 'p') and c.oid = coalesce(
      (select oid from pg_class where relkind in ('r', 'p') and oid = to_regclass(${identifier(layout.schema, layout.name).text})),
      (select attrelid from pg_attribute where attrelid = ${layout.oid}::oid
        and attname = ${layout.columns[0]} and attnum = ${layout.columnNumbers[0]}))`),
  );
  if (!row?.hasCitus) return row?.table;
  return { ...row.table, distribution: await readDistribution(session, row.table.oid) };
}
