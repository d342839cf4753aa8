import type { DeleteAction } from "../../config/entry.ts";
import type { QueryExecutor } from "../../database/sql.ts";
import { ConfigError } from "../../errors.ts";
import { findReachable, groupByComponent } from "../../util/graph.ts";
import { inspectTable, splitTableName, type Table } from "../rule/catalog.ts";
import { readDistribution } from "../rule/distribution.ts";
import { type ForeignKey, type GraphTable, readForeignKeys, readGraphTable } from "./foreign-keys.ts";

/** A foreign key that references a table from which rows are deleted. */
export interface GraphEdge extends ForeignKey {
  parent: GraphTable;
  /**
   * What happens to the referencing rows. Under `update`, `setColumns` become `setValue`. Under `restrict`, a row
   * that is not deleted for another reason prevents the deletion. Without `cascade`, that includes a declared
   * CASCADE key of the swept table.
   */
  effect: "delete" | "update" | "restrict";
  setValue: "null" | "default";
}

/** The tables and keys that deleting a record involves. Each table is one object, so `===` compares them. */
export interface DeletionGraph {
  /** The swept table, or the root of its partition tree. */
  root: GraphTable;
  /** The tables from which rows are deleted, in breadth-first order from `root`. */
  deletedTables: GraphTable[];
  edges: GraphEdge[];
}

/** Reads from the catalog what deleting a row of `sweptTable` reaches. A plain delete passes no options. */
export async function readDeletionGraph(
  session: QueryExecutor,
  sweptTable: Table,
  { cascade, nullify = [] }: Pick<DeleteAction, "cascade" | "nullify">,
): Promise<DeletionGraph> {
  // Copied, since a session may cache its results.
  const root = { ...(await readGraphTable(session, sweptTable.oid)) };
  const listedTables: GraphTable[] = [];
  for (const name of Array.isArray(cascade) ? cascade : [])
    listedTables.push(await readGraphTable(session, (await inspectTable(session, splitTableName(name))).oid));
  const nullifiedColumns: NullifiedColumn[] = [];
  for (const name of nullify) nullifiedColumns.push(await resolveNullifiedColumn(session, name));

  const tablesByOid = new Map([[root.oid, root]]);
  const deletedTables = new Set([root]);
  const edges: GraphEdge[] = [];
  const toEdge = (key: ForeignKey): GraphEdge => {
    const child = tablesByOid.getOrInsert(key.child.oid, { ...key.child });
    const edge = { ...key, child, parent: tablesByOid.get(key.parentOid) as GraphTable };
    const setColumns = nullifiedColumns
      .filter((column) => isForeignKeyColumn(column, key))
      .map(({ name }) => name);
    if (setColumns.length > 0) return { ...edge, effect: "update", setColumns, setValue: "null" };
    if (key.onDelete === "set null") return { ...edge, effect: "update", setValue: "null" };
    if (key.onDelete === "set default") return { ...edge, effect: "update", setValue: "default" };
    const isFollowed =
      key.onDelete === "cascade"
        ? child !== root || cascade !== undefined
        : listedTables.some(({ oid }) => oid === child.oid);
    return { ...edge, effect: isFollowed ? "delete" : "restrict", setValue: "null" };
  };
  for (let readCount = 0; readCount < deletedTables.size;) {
    const parentOids = [...deletedTables].slice(readCount).map(({ oid }) => oid);
    readCount = deletedTables.size;
    for (const edge of (await readForeignKeys(session, parentOids)).map(toEdge)) {
      edges.push(edge);
      if (edge.effect === "delete") deletedTables.add(edge.child);
    }
  }

  // Citus manages every table that a foreign key connects to one of its own.
  for (const table of sweptTable.distribution ? tablesByOid.values() : []) {
    table.distribution = await readDistribution(session, table.oid);
    table.isReadable &&= table.distribution?.colocationId === sweptTable.distribution?.colocationId;
  }

  const graph = { root, deletedTables: [...deletedTables], edges };
  for (const { oid, label } of listedTables)
    if (!edges.some(({ child }) => child.oid === oid)) throw createUnreachedError(graph, "cascade", label);
  for (const column of nullifiedColumns)
    if (!edges.some((edge) => isForeignKeyColumn(column, edge)))
      throw createUnreachedError(graph, "nullify", column.sourceText);
  return graph;
}

/** `fieldName` is the key of the action that lists `name`. */
export function createUnreachedError(graph: DeletionGraph, fieldName: string, name: string): ConfigError {
  const labels = graph.deletedTables.map(({ label }) => label).join(", ");
  return new ConfigError(
    `"${fieldName}" names "${name}", which the deletion does not reach through a foreign key. ` +
      `It deletes from: ${labels}.`,
  );
}

export function listDeleteEdges({ edges }: DeletionGraph): GraphEdge[] {
  return edges.filter(({ effect }) => effect === "delete");
}

/** The tables in which rows are deleted or updated. */
export function listReachedTables({ deletedTables, edges }: DeletionGraph): GraphTable[] {
  const updatedTables = edges.filter(({ effect }) => effect === "update").map(({ child }) => child);
  return [...new Set([...deletedTables, ...updatedTables])];
}

/** Returns `tables`, and every table from which a path of `edges` leads to one of them. */
export function findAncestors(edges: GraphEdge[], tables: GraphTable[]): Set<GraphTable> {
  const edgesByChild = Map.groupBy(edges, ({ child }) => child);
  return findReachable(tables, (table) => edgesByChild.get(table)?.map(({ parent }) => parent));
}

/**
 * Groups the deleted tables, children first. The tables of a group reference each other in a cycle, so one
 * statement must delete from all of them: PostgreSQL checks foreign keys at the end of a statement.
 */
export function orderChildrenFirst({ deletedTables, edges }: DeletionGraph): GraphTable[][] {
  const edgesByChildOid = Map.groupBy(edges, ({ child }) => child.oid);
  const listParentOids = (oid: string): string[] | undefined =>
    edgesByChildOid.get(oid)?.map(({ parent }) => parent.oid);
  return groupByComponent(deletedTables, ({ oid }) => oid, listParentOids, "children_first");
}

interface NullifiedColumn {
  tableOid: string;
  name: string;
  sourceText: string;
}

function isForeignKeyColumn({ tableOid, name }: NullifiedColumn, key: ForeignKey): boolean {
  return key.child.oid === tableOid && key.columns.some(({ child }) => child === name);
}

async function resolveNullifiedColumn(session: QueryExecutor, sourceText: string): Promise<NullifiedColumn> {
  const nameParts = splitTableName(sourceText);
  const table = await inspectTable(session, nameParts.slice(0, -1));
  const { name, notNull } = table.getColumn(nameParts.at(-1) as string, '"nullify"');
  if (notNull) {
    throw new ConfigError(
      `"nullify" names "${sourceText}", which is NOT NULL. To delete those rows, add "${table.name}" to "cascade".`,
    );
  }
  return { tableOid: (await readGraphTable(session, table.oid)).oid, name, sourceText };
}
