import type { HandlerTransaction } from "../../database/handler-transaction.ts";
import { join, markPrepared, sql } from "../../database/sql.ts";
import type { GraphTable } from "./foreign-keys.ts";
import type { GraphEdge } from "./graph.ts";
import {
  buildExclusionCondition,
  buildJoinSql,
  buildRowIdSql,
  buildSelectSql,
  createRowIdLookup,
  OWNER,
  type Selection,
} from "./selection.ts";
import type { ShardFilter } from "./shard-filter.ts";
import { buildFromSql } from "./table-sql.ts";

/** A row that a batch has locked. A class for the same reason as `ClaimedJob`. */
export class LockedRow {
  table: GraphTable;
  /**
   * The value of `buildRowIdSql`. V8 copies a key of a Map or Set into the old generation, so the id of a leaf row must
   * not become one: the heap would grow with the number of rows until a major collection.
   */
  id: string;
  /** The value of `buildReferenceSql` for the key through which the row was reached. */
  reference: string;
  /** For each key that references `table`, the value by which it references the row. */
  values: (string | null)[];
  isDeleted = false;

  constructor(table: GraphTable, id: string, reference: string, values: (string | null)[]) {
    this.table = table;
    this.id = id;
    this.reference = reference;
    this.values = values;
  }
}

/** One selection for each table of `rows`. */
export function createRowSelections(rows: LockedRow[], shard: ShardFilter): Selection[] {
  return [...Map.groupBy(rows, ({ table }) => table)].map(([table, tableRows]) => ({
    lookup: createRowIdLookup(table),
    owners: tableRows.map(({ id }) => id),
    shard,
  }));
}

/**
 * Returns those of `candidates` that are in `retainedTables`, and those that a remaining row references, directly or
 * through other candidates. Deleting the rest in one statement violates no key and starts no cascade. `edgesByParent`
 * has the order of `LockedRow.values`.
 */
export async function findReferencedRows(
  transaction: HandlerTransaction,
  edgesByParent: Map<GraphTable, GraphEdge[]>,
  candidates: LockedRow[],
  retainedTables: ReadonlySet<GraphTable>,
  shard: ShardFilter,
): Promise<Set<LockedRow>> {
  const referencedRows = new Set(candidates.filter(({ table }) => retainedTables.has(table)));
  // The owner of a value is the index of its candidate.
  const childSelections = [...new Set(candidates.map(({ table }) => table))].flatMap((table) =>
    (edgesByParent.get(table) ?? []).flatMap((edge, edgeIndex): Selection[] => {
      const entries = candidates.flatMap((row, rowIndex): [string, number][] => {
        const value = row.table === table ? row.values[edgeIndex] : null;
        return typeof value === "string" ? [[value, rowIndex]] : [];
      });
      return edge.effect !== "restrict" || edge.child.isReadable
        ? [{ lookup: edge, owners: new Map(entries), shard }]
        : [];
    }),
  );
  if (childSelections.length === 0) return referencedRows;
  const candidateSelections = createRowSelections(candidates, shard);
  const listCandidates = ({ lookup }: Selection): Selection[] =>
    candidateSelections.filter((other) => other.lookup.child === lookup.child);

  const outsideQueries = childSelections.map((selection) => {
    const { child, childRelation } = selection.lookup;
    const { input, condition } = buildJoinSql(selection);
    return sql`select ${OWNER} as index from ${input} where exists (select from ${buildFromSql(child, childRelation)}
      where ${condition} and ${buildExclusionCondition(child, listCandidates(selection))})`;
  });
  const results = await transaction.execute(markPrepared(join(outsideQueries, " union ")));
  for (const { index } of results) referencedRows.add(candidates[index as number] as LockedRow);

  const insideQueries = childSelections
    .filter((selection) => referencedRows.size > 0 && listCandidates(selection).length > 0)
    .map((selection) => {
      const { child } = selection.lookup;
      return sql`${buildSelectSql(selection, sql`${OWNER} as index, ${buildRowIdSql(child)} as "childId"`)}
        and not ${buildExclusionCondition(child, listCandidates(selection))}`;
    });
  if (insideQueries.length === 0) return referencedRows;
  const references = await transaction.execute(markPrepared(join(insideQueries, " union all ")));
  const referencesByChild = Map.groupBy(references, ({ childId }) => childId);
  for (const { id } of referencedRows)
    for (const { index } of referencesByChild.get(id) ?? [])
      referencedRows.add(candidates[index as number] as LockedRow);
  return referencedRows;
}
