// Deletes whole records in one transaction. The order of its steps makes it safe against concurrent writes:
//
//   1. `lockRows` locks parents before children, with a new snapshot for each statement. Once a row is locked, no
//      other transaction can add a reference to it, so the next statement sees all of its children.
//   2. `findBlockingRows` reads after every lock is held, so it sees each protected row that has committed.
//   3. `applyChanges` deletes children first, which leaves nothing for PostgreSQL's own cascade.

import type { HandlerTransaction } from "../../database/handler-transaction.ts";
import { identifier, join, markPrepared, raw, type Sql, sql } from "../../database/sql.ts";
import {
  type BlockingRow,
  buildFirstBlockingRowsSql,
  buildProtectedRowsSql,
  buildRestrictingRowsSql,
} from "./blocking-rows.ts";
import type { GraphTable } from "./foreign-keys.ts";
import type { GraphEdge } from "./graph.ts";
import type { DeletionPlan } from "./plan.ts";
import type { RowChanges } from "./row-changes.ts";
import {
  buildReferencedValueSql,
  buildSelectSql,
  createRecordSelection,
  createSelection,
  type MutableSelection,
  OWNER,
  type Selection,
} from "./selection.ts";

export class PageDeletion {
  /** The number of rows that `lockRows` has found for each record. A row on several paths counts on each. */
  readonly rowCounts: number[];
  readonly #transaction: HandlerTransaction;
  readonly #plan: DeletionPlan;
  readonly #records: Selection;
  readonly #selections = new Map<GraphEdge, MutableSelection>();
  /** The values of `#selections` whose rows are not yet locked. */
  readonly #pendingSelections = new Map<GraphEdge, MutableSelection>();
  readonly #createEmptySelection = (edge: GraphEdge): MutableSelection =>
    createSelection(edge, [], this.#records.shard);
  #remainingRowCount = 0;

  /** The rows of `keys` must be locked. */
  constructor(transaction: HandlerTransaction, plan: DeletionPlan, keys: string[]) {
    this.#transaction = transaction;
    this.#plan = plan;
    this.#records = createRecordSelection(plan, keys);
    this.rowCounts = keys.map(() => 0);
  }

  /** The rows that are deleted or updated. */
  get reachedSelections(): Selection[] {
    const edges = this.#plan.followedEdges;
    return [this.#records, ...edges.flatMap((edge) => this.#selections.get(edge) ?? [])];
  }

  /** Returns false if the records reach more than `maxRowCount` rows. */
  async lockRows(maxRowCount: number): Promise<boolean> {
    const { graph, followedEdges } = this.#plan;
    this.#remainingRowCount = maxRowCount;
    if (this.#listOutgoingEdges(graph.root).length > 0) await this.#readParents(this.#records, sql``);
    while (this.#remainingRowCount >= 0) {
      const edge = followedEdges.find((candidate) => this.#pendingSelections.has(candidate));
      if (!edge) return true;
      const selection = this.#pendingSelections.get(edge) as Selection;
      this.#pendingSelections.delete(edge);
      const table = identifier(edge.child.name);
      if (edge.effect === "update") await this.#countRows(selection, sql`for no key update of ${table}`);
      else if (this.#listOutgoingEdges(edge.child).length > 0)
        await this.#readParents(selection, sql`for update of ${table}`);
      else await this.#countRows(selection, this.#needsLock(edge) ? sql`for update of ${table}` : sql``);
    }
    return false;
  }

  async findBlockingRows(): Promise<BlockingRow[]> {
    const plan = this.#plan;
    const queries = [
      ...this.reachedSelections.flatMap((selection) => buildProtectedRowsSql(plan, selection) ?? []),
      ...plan.checkedEdges.flatMap((edge) => {
        const selection = this.#selections.get(edge);
        return selection ? buildRestrictingRowsSql(plan, edge, selection, this.#listDeleted(edge.child)) : [];
      }),
    ];
    return queries.length > 0 ? this.#query<BlockingRow>(buildFirstBlockingRowsSql(queries)) : [];
  }

  async applyChanges(changes: RowChanges): Promise<void> {
    for (const [edge, selection] of this.#selections)
      if (edge.effect === "update") await changes.updateRows(edge, selection, this.#listDeleted(edge.child));
    for (const edge of this.#plan.cycleEdges)
      for (const selection of this.#listDeleted(edge.child)) await changes.clearReferences(edge, selection);
    for (const tables of this.#plan.tableGroups)
      await changes.deleteRows(tables.flatMap((table) => this.#listDeleted(table)));
  }

  /** Reads the values by which other rows reference those of `selection`, and makes the new ones pending. */
  async #readParents(selection: Selection, lockClause: Sql): Promise<void> {
    const edges = this.#listOutgoingEdges(selection.lookup.child);
    // Most keys reference the same columns, whose values are read once.
    const edgesByValue = [...Map.groupBy(edges, (edge) => buildReferencedValueSql(edge).text)];
    const fields = join([OWNER, ...edgesByValue.map(([valueText]) => raw(valueText))], ", ");
    const [result] = await this.#query<{ rows: [owner: number, ...values: (string | null)[]][] | null }>(sql`
      select json_agg(fields) as rows from (
        ${buildSelectSql(selection, sql`json_build_array(${fields})`)} ${this.#buildLimitSql()} ${lockClause}
      ) duesweep_rows (fields)`);
    for (const [owner, ...values] of result?.rows ?? []) {
      this.#addRow(owner);
      values.forEach((value, index) => {
        if (value !== null)
          for (const edge of edgesByValue[index]?.[1] ?? []) this.#addValue(edge, value, owner);
      });
    }
  }

  async #countRows(selection: Selection, lockClause: Sql): Promise<void> {
    const [result] = await this.#query<{ owners: number[] | null }>(sql`
      select json_agg(${OWNER}) as owners
      from (${buildSelectSql(selection, OWNER)} ${this.#buildLimitSql()} ${lockClause}) duesweep_rows`);
    for (const owner of result?.owners ?? []) this.#addRow(owner);
  }

  #addRow(owner: number): void {
    this.rowCounts[owner] = (this.rowCounts[owner] as number) + 1;
    this.#remainingRowCount--;
  }

  /** A value is visited again only for an earlier record, so the traversal ends on cyclic data. */
  #addValue(edge: GraphEdge, value: string, owner: number): void {
    const { owners } = this.#selections.getOrInsertComputed(edge, this.#createEmptySelection);
    if ((owners.get(value) ?? Number.POSITIVE_INFINITY) <= owner) return;
    owners.set(value, owner);
    if (edge.effect !== "restrict")
      this.#pendingSelections.getOrInsertComputed(edge, this.#createEmptySelection).owners.set(value, owner);
  }

  /** Rows that nothing references or checks need no lock before the one that DELETE takes. */
  #needsLock(edge: GraphEdge): boolean {
    const { graph, protections } = this.#plan;
    const hasOtherPath = graph.edges.some((other) => other !== edge && other.child === edge.child);
    return hasOtherPath || edge.child === graph.root || protections.has(edge.child);
  }

  #listOutgoingEdges(table: GraphTable): GraphEdge[] {
    const { followedEdges, checkedEdges } = this.#plan;
    return [...followedEdges, ...checkedEdges].filter(({ parent }) => parent === table);
  }

  #listDeleted(table: GraphTable): Selection[] {
    const selections = [...this.#selections]
      .filter(([{ child, effect }]) => child === table && effect === "delete")
      .map(([, selection]) => selection);
    return table === this.#plan.graph.root ? [this.#records, ...selections] : selections;
  }

  #buildLimitSql(): Sql {
    return sql`limit ${Number.isFinite(this.#remainingRowCount) ? this.#remainingRowCount + 1 : null}::bigint`;
  }

  async #query<Result>(statement: Sql): Promise<Result[]> {
    return (await this.#transaction.execute(markPrepared(statement))) as Result[];
  }
}
