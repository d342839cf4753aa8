// Read-only queries that follow a deletion graph inside PostgreSQL. They lock no row, and they send none to this
// process, so they suit records of any size.

import { identifier, join, json, NOW, raw, type Sql, sql } from "../../database/sql.ts";
import type { Table } from "../rule/catalog.ts";
import type { DuePredicate } from "../rule/predicate.ts";
import type { SweptTable } from "../rule/record-key.ts";
import type { GraphTable } from "./foreign-keys.ts";
import { type DeletionGraph, findAncestors, type GraphEdge } from "./graph.ts";
import { buildShardClause, createShardFilter, type ShardFilter } from "./shard-filter.ts";
import {
  buildColumnSql,
  buildFromSql,
  buildReferencedPartitionCondition,
  buildReferencesCondition,
  buildRelationSql,
} from "./table-sql.ts";

export const PARENT_ALIAS = "duesweep_parent";

/** A graph, and on Citus the shard within which a statement follows it. */
export interface Traversal {
  graph: DeletionGraph;
  shard: ShardFilter;
}

/** Finds out, within a recursive query, whether a step has reached a due row of the swept table. */
export class DueRowLookup {
  /** They must precede the recursive query, which must be a materialized CTE beside them. */
  readonly ctes: Sql[] = [];
  readonly #table: Table;
  readonly #condition: Sql;

  constructor(predicate: DuePredicate, now: Sql, shard: ShardFilter) {
    const { table, readsOtherRows } = predicate.rule;
    this.#table = table;
    this.#condition = sql`${predicate.buildRuleCondition(now)} ${buildShardClause(table, shard)}`;
    if (!table.distribution || !readsOtherRows) return;
    // Citus refuses a recursive query in which a table, such as one that the rule reads, has no shard filter.
    const location = sql`${table.buildColumnSql({ name: "tableoid" })}, ${table.buildColumnSql({ name: "ctid" })}`;
    this.ctes.push(sql`duesweep_due_rows (duesweep_due_oid, duesweep_due_ctid) as materialized (
      select ${location} from ${table.sql} where ${this.#condition})`);
    // `is true` makes PostgreSQL hash the rows once, instead of joining them in each step.
    this.#condition = sql`((${location}) in (table duesweep_due_rows)) is true ${buildShardClause(table, shard)}`;
  }

  /** Selects `columns` of the row that a step has reached, if it is in the swept table and is due. */
  buildRowSql(columns: Sql): Sql {
    const table = this.#table;
    // `offset 0` keeps one lookup for each row, where the planner might scan the table for a join.
    return sql`select ${columns} from ${table.sql} where ${table.buildColumnSql({ name: "ctid" })} = duesweep_child_ctid
      and ${table.buildColumnSql({ name: "tableoid" })} = duesweep_child_oid and ${this.#condition} offset 0`;
  }

  /** Adds `ctes` to a statement that is one recursive query. */
  wrapQuery(query: Sql): Sql {
    if (this.ctes.length === 0) return query;
    return sql`with ${join(this.ctes, ", ")}, duesweep_result as materialized (${query}) table duesweep_result`;
  }
}

/** Selects `tableoid` and `ctid` of the records `keys`, which on Citus must be in one shard. */
export function buildRecordLocationsSql({ table, key }: SweptTable, keys: string[]): Sql {
  return sql`select tableoid, ctid from ${table.sql}
    where ${key.buildInCondition(json(keys))} ${buildShardClause(table, createShardFilter(key, keys))}`;
}

/** The rows that are reached from one record through `edges`, as one recursive query. */
export class ReachedRows {
  readonly #traversal: Traversal;
  readonly #edges: GraphEdge[];
  readonly #recordsSql: Sql;
  readonly #dueRows: DueRowLookup;

  /** A restricting key among `edges` must lead to the swept table, and is followed to the rows that are due. */
  constructor(graph: DeletionGraph, edges: GraphEdge[], predicate: DuePredicate, key: string) {
    const shard = createShardFilter(predicate.rule.key, [key]);
    this.#traversal = { graph, shard };
    this.#edges = edges;
    this.#recordsSql = buildRecordLocationsSql(predicate.rule, [key]);
    this.#dueRows = new DueRowLookup(predicate, NOW, shard);
  }

  /**
   * A `with` clause for queries that use `buildChildrenSql` on `tables` or on their ancestors. It omits every
   * other table, since those hold most rows. `union` ends the recursion on cyclic data.
   */
  buildWithSql(tables: GraphTable[]): Sql {
    const ancestors = findAncestors(this.#edges, tables);
    const steps = this.#edges
      .filter(({ child }) => ancestors.has(child))
      .map((edge) => this.#filterDueRows(edge, buildStepSql(this.#traversal, edge)));
    const recursion = sql`union select duesweep_next.* from duesweep_reached,
      lateral (${join(steps, " union all ")}) duesweep_next`;
    // Nested, so that Citus can run the recursion apart from a condition of `protect` that reads other tables.
    const reached = sql`duesweep_reached as materialized (
      with recursive duesweep_reached (duesweep_table, duesweep_oid, duesweep_ctid) as (
        select 0, * from (${this.#recordsSql}) duesweep_records ${steps.length > 0 ? recursion : sql``})
      table duesweep_reached)`;
    return sql`with ${join([...this.#dueRows.ctes, reached], ", ")}`;
  }

  buildChildrenSql(edge: GraphEdge, columns?: Sql): Sql {
    return buildChildrenSql(this.#traversal, edge, columns);
  }

  /** Selects the location of each reached row of `table`, once. */
  buildLocationsSql(table: GraphTable): Sql {
    const queries = this.#edges
      .filter(({ child }) => child === table)
      .map((edge) => this.#filterDueRows(edge, this.buildChildrenSql(edge)));
    if (table === this.#traversal.graph.root) queries.push(this.#recordsSql);
    return queries.length > 0 ? join(queries, " union ") : sql`select 0::oid, null::tid where false`;
  }

  #filterDueRows({ effect }: GraphEdge, query: Sql): Sql {
    if (effect !== "restrict") return query;
    return sql`select * from (${query}) duesweep_step where exists (${this.#dueRows.buildRowSql(sql``)})`;
  }
}

/** Selects `columns` of the rows that reference a row of `duesweep_reached` through `edge`. It ends in a `where` clause. */
export function buildChildrenSql(
  traversal: Traversal,
  edge: GraphEdge,
  columns: Sql = buildChildLocationSql(edge),
): Sql {
  return sql`select ${columns}
    from (${buildParentsSql(traversal, edge, sql`duesweep_reached, `)}) ${raw(PARENT_ALIAS)},
      ${buildFromSql(edge.child, edge.childRelation)}
    where ${buildJoinCondition(traversal, edge)}`;
}

/**
 * Selects the table index and the location of each row that references, through `edge`, the current row of
 * `duesweep_reached`. The index of the swept table is 0.
 */
export function buildStepSql(traversal: Traversal, edge: GraphEdge): Sql {
  return sql`select ${buildTableIndexSql(traversal.graph, edge.child)} as duesweep_child_table, ${buildChildLocationSql(edge)}
    from (${buildParentsSql(traversal, edge, sql``)}) ${raw(PARENT_ALIAS)}, ${buildFromSql(edge.child, edge.childRelation)}
    where ${buildJoinCondition(traversal, edge)}`;
}

function buildChildLocationSql({ child }: GraphEdge): Sql {
  return sql`${buildColumnSql(child, "tableoid")} as duesweep_child_oid, ${buildColumnSql(child, "ctid")} as duesweep_child_ctid`;
}

export function buildTableIndexSql({ deletedTables }: DeletionGraph, table: GraphTable): Sql {
  return raw(String(deletedTables.indexOf(table)));
}

// The columns are renamed, so that they cannot capture a name in a condition of `protect`.
function buildParentsSql({ graph, shard }: Traversal, edge: GraphEdge, source: Sql): Sql {
  const columns = edge.columns.map(
    ({ parent }, index) => sql`${identifier(PARENT_ALIAS, parent)} as ${raw(`duesweep_${index}`)}`,
  );
  return sql`select ${join(columns, ", ")} from ${source}${buildRelationSql(edge.parent)} ${raw(PARENT_ALIAS)}
    where duesweep_table = ${buildTableIndexSql(graph, edge.parent)}
      and duesweep_parent.ctid = duesweep_ctid and duesweep_parent.tableoid = duesweep_oid
      and ${buildReferencedPartitionCondition(edge, PARENT_ALIAS)} ${buildShardClause(edge.parent, shard, PARENT_ALIAS)}`;
}

function buildJoinCondition({ shard }: Traversal, edge: GraphEdge): Sql {
  const parentValues = edge.columns.map((_, index) => identifier(PARENT_ALIAS, `duesweep_${index}`));
  return sql`${buildReferencesCondition(edge, parentValues)} ${buildShardClause(edge.child, shard)}`;
}
