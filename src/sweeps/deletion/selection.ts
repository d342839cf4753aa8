// A deletion refers to rows by the values of a foreign key, not by their locations, because a trigger may update a
// row between the statement that locks it and the one that deletes it.

import { join, json, raw, type Sql, sql, textArray } from "../../database/sql.ts";
import type { ColumnPair, GraphTable, Relation } from "./foreign-keys.ts";
import type { GraphEdge } from "./graph.ts";
import type { DeletionPlan } from "./plan.ts";
import { buildShardClause, createShardFilter, type ShardFilter } from "./shard-filter.ts";
import {
  buildColumnSql,
  buildFromSql,
  buildLocationSql,
  buildReferencedPartitionCondition,
  buildReferencesCondition,
} from "./table-sql.ts";

/** The columns by which rows of `child` are looked up. Every `GraphEdge` is one. */
export interface Lookup {
  child: GraphTable;
  childRelation: Relation;
  columns: Omit<ColumnPair, "parent">[];
}

/**
 * The rows whose lookup columns hold one of some values. A value is the text of one column, or a JSON array of the
 * texts of several, like a record's key.
 */
export interface Selection {
  lookup: Lookup;
  /** For each value, the index of the record to which its rows belong. The distinct values of a list belong to record 0. */
  owners: Map<string, number> | string[];
  /** It has one value, which all of the rows share. */
  shard: ShardFilter;
}

/** A selection to which values can be added. */
export interface MutableSelection extends Selection {
  owners: Map<string, number>;
}

/** The owner of the current row, within `buildSelectSql`. */
export const OWNER: Sql = sql`duesweep_owner`;

export function createSelection(lookup: Lookup, values: string[], shard: ShardFilter): MutableSelection {
  return { lookup, owners: new Map(values.map((value) => [value, 0])), shard };
}

/** The rows of the records `keys`. */
export function createRecordSelection({ graph, predicate }: DeletionPlan, keys: string[]): Selection {
  const { table, key } = predicate.rule;
  const lookup: Lookup = {
    child: graph.root,
    childRelation: {
      oid: table.oid,
      schema: table.schema,
      name: table.name,
      isPartitioned: table.partitioned,
    },
    columns: key.columns.map(({ name, type }) => ({ child: name, type, operator: "=" })),
  };
  const owners = new Map(keys.map((recordKey, index) => [key.removePrefix(recordKey), index]));
  return { lookup, owners, shard: createShardFilter(key, keys) };
}

/** Looks rows up by the values of `buildRowIdSql`. They are valid until the rows are updated. */
export function createRowIdLookup(table: GraphTable): Lookup {
  const columns = [
    { child: "tableoid", type: "oid", operator: "=" },
    { child: "ctid", type: "tid", operator: "=" },
  ];
  return { child: table, childRelation: table, columns };
}

export function buildRowIdSql(table: GraphTable): Sql {
  return buildValueSql(table, ["tableoid", "ctid"]);
}

/** The value of the current row's `columnNames`. It is null if any of them is, as such a row references nothing. */
export function buildValueSql(table: GraphTable, columnNames: string[]): Sql {
  const parts = join(
    columnNames.map((name) => sql`${buildColumnSql(table, name)}::text`),
    ", ",
  );
  if (columnNames.length === 1) return parts;
  return sql`case when num_nulls(${parts}) = 0 then array_to_json(array[${parts}])::text end`;
}

/** The value by which `edge` references the current row of its parent. */
export function buildReferencedValueSql(edge: GraphEdge): Sql {
  const value = buildValueSql(
    edge.parent,
    edge.columns.map(({ parent }) => parent),
  );
  return sql`case when ${buildReferencedPartitionCondition(edge, edge.parent.name)} then ${value} end`;
}

/** The from-item of the selection's values, and the condition that joins it with the table. */
export function buildJoinSql({ lookup, owners, shard }: Selection): { input: Sql; condition: Sql } {
  const names = lookup.columns.map((_, index) => raw(`duesweep_part_${index}`));
  const parts = lookup.columns.map(({ type }, index) => {
    const text = lookup.columns.length === 1 ? "duesweep_value" : `(duesweep_value::json ->> ${index})`;
    return sql`${raw(`${text}::${type}`)} as ${names[index]}`;
  });
  // The shard filter already compares the distribution column. PostgreSQL would apply it to the values too, and then
  // estimate that one of them remains.
  const isJoined = (_: unknown, index: number): boolean =>
    !shard ||
    lookup.columns.length === 1 ||
    lookup.columns[index]?.child !== lookup.child.distribution?.column;
  const joinedLookup = { child: lookup.child, columns: lookup.columns.filter(isJoined) };
  const [values, indexes] = Array.isArray(owners)
    ? [owners, owners.map(() => 0)]
    : [[...owners.keys()], [...owners.values()]];
  // `offset 0` parses each value once, whatever the join method.
  return {
    input: sql`(
      select *, ${join(parts, ", ")}
      from unnest(${textArray(values)}, ${`{${indexes}}`}::text::integer[])
        duesweep_values (duesweep_value, duesweep_owner) offset 0) duesweep_input`,
    condition: sql`${buildReferencesCondition(joinedLookup, names.filter(isJoined))} ${buildShardClause(lookup.child, shard)}`,
  };
}

/** Selects `columns` of the selection's rows. It ends in a `where` clause. */
export function buildSelectSql(selection: Selection, columns: Sql): Sql {
  const { child, childRelation } = selection.lookup;
  const { input, condition } = buildJoinSql(selection);
  return sql`select ${columns} from ${buildFromSql(child, childRelation)}, ${input} where ${condition}`;
}

/** Whether the current row of `table` is in none of `selections`. `not in` makes PostgreSQL hash their rows. */
export function buildExclusionCondition(table: GraphTable, selections: Selection[]): Sql {
  if (selections.length === 0) return sql`true`;
  const queries = selections.map((selection) => buildSelectSql(selection, buildLocationSql(table)));
  return sql`(${buildLocationSql(table)}) not in (${join(queries, " union all ")})`;
}

/** The key of the record at the index `OWNER` of `keys`. A `jsonb` array is indexed in constant time. */
export function buildOwnerKeySql(keys: string[]): Sql {
  return sql`((select ${json(keys)}::jsonb) ->> ${OWNER})`;
}
