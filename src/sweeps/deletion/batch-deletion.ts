// One batch of a large record: a depth-first traversal from the record's row that stops when its time is up. It
// locks a chunk of rows, deletes everything below them, and then deletes those of the chunk that nothing references
// any more. The rows themselves are the position, so each batch starts from the record's row again.

import type { HandlerTransaction } from "../../database/handler-transaction.ts";
import { identifier, join, markPrepared, type Sql, sql, textArray } from "../../database/sql.ts";
import { type BlockingRow, buildProtectedRowsSql, DeletionRefusedError } from "./blocking-rows.ts";
import { ChunkSizer } from "./chunk-sizer.ts";
import type { GraphTable } from "./foreign-keys.ts";
import type { GraphEdge } from "./graph.ts";
import type { DeletionPlan } from "./plan.ts";
import { createRowSelections, findReferencedRows, LockedRow } from "./referenced-rows.ts";
import type { RowChanges } from "./row-changes.ts";
import {
  buildReferencedValueSql,
  buildRowIdSql,
  buildSelectSql,
  createRecordSelection,
  createSelection,
  type Selection,
} from "./selection.ts";
import type { ShardFilter } from "./shard-filter.ts";
import { buildReferenceSql, formatEdgeId, mergeTouchedRows, type TouchedRows } from "./touched-rows.ts";

/** What carries over to the record's next batch. */
export interface BatchState {
  chunkSizers: Map<GraphEdge, ChunkSizer>;
  /** From `readRetainedTables`. */
  retainedTables: ReadonlySet<GraphTable>;
}

// The application's writes to the record's rows wait for the end of a batch.
const TARGET_BATCH_DURATION_MS = 40;
const MAX_LEAF_CHUNK_SIZE = 4000;
// Each batch locks the unfinished chunks of parent rows again.
const MAX_PARENT_CHUNK_SIZE = 500;
// Rows that wait for another branch of the graph are kept in memory, so too many end the current branch.
const MAX_REMAINING_ROWS = 2000;

export class BatchDeletion {
  /** The rows that were deleted or updated, as of before the batch. */
  readonly changedSelections: Selection[] = [];
  readonly #transaction: HandlerTransaction;
  readonly #plan: DeletionPlan;
  readonly #changes: RowChanges;
  readonly #state: BatchState;
  readonly #edgesByParent: Map<GraphTable, GraphEdge[]>;
  /** Omits the leaf rows that were deleted, which cannot be selected again. */
  readonly #visitedIds = new Map<GraphTable, Set<string>>();
  readonly #touchedChunks: { incoming: GraphEdge; outgoing: GraphEdge; index: number; rows: LockedRow[] }[] =
    [];
  readonly #startedAtMs = performance.now();
  /** The time that finished chunks have taken, which their ancestors subtract from their own. */
  #attributedMs = 0;
  #shard: ShardFilter;
  #deadlineMs = Number.POSITIVE_INFINITY;

  constructor(transaction: HandlerTransaction, plan: DeletionPlan, changes: RowChanges, state: BatchState) {
    this.#transaction = transaction;
    this.#plan = plan;
    this.#changes = changes;
    this.#state = state;
    // Deletes precede updates, which saves updating rows that are deleted anyway.
    const edges = plan.graph.edges.toSorted(
      (left, right) => Number(right.effect === "delete") - Number(left.effect === "delete"),
    );
    this.#edgesByParent = Map.groupBy(edges, ({ parent }) => parent);
  }

  /** Whether the batch has stopped early. That never happens before its first change. */
  get isExpired(): boolean {
    return performance.now() > this.#deadlineMs;
  }

  /** Changes rows below the locked record `key`, and never the record's own row. */
  async run(key: string): Promise<void> {
    const record = createRecordSelection(this.#plan, [key]);
    this.#shard = record.shard;
    const rows = await this.#lockRows(record, sql`null`, [], 1);
    await this.#throwIfProtected(record);
    this.#markVisited(rows);
    await this.#deleteChildren(undefined, rows);
  }

  listTouchedRows(): TouchedRows[] {
    return mergeTouchedRows(
      this.#touchedChunks.map(({ incoming, outgoing, index, rows }) => ({
        incomingEdge: formatEdgeId(incoming),
        outgoingEdge: formatEdgeId(outgoing),
        rows: rows.flatMap(({ values: { [index]: value }, reference, isDeleted }) =>
          isDeleted || typeof value !== "string" ? [] : [[value, reference]],
        ),
      })),
    );
  }

  /** Returns the descendants that remain. `parents` are rows of one table, reached through `incoming`. */
  async #deleteChildren(incoming: GraphEdge | undefined, parents: LockedRow[]): Promise<LockedRow[]> {
    let remainingRows: LockedRow[] = [];
    for (const [index, edge] of this.#listOutgoingEdges(parents[0]?.table).entries()) {
      const values = parents.flatMap((parent) => parent.values[index] ?? []);
      if (!this.#isFollowed(edge) || values.length === 0) continue;
      const { changeCount } = this.#changes;
      remainingRows = remainingRows.concat(
        await this.#followEdge(edge, createSelection(edge, values, this.#shard)),
      );
      if (incoming && this.#changes.changeCount > changeCount)
        this.#touchedChunks.push({ incoming, outgoing: edge, index, rows: parents });
    }
    return remainingRows;
  }

  /** False if the rows of `edge` are left to the last transaction, and nothing below them can be changed. */
  #isFollowed({ effect, child }: GraphEdge): boolean {
    const isRetained = this.#state.retainedTables.has(child);
    if (effect === "delete") return !isRetained || this.#edgesByParent.has(child);
    // An updated row can become protected after its batch, when the record no longer reaches it.
    return effect === "update" && !isRetained && !this.#plan.protections.has(child);
  }

  /** Deletes or updates the rows of `selection` chunk by chunk. Returns the visited rows that remain. */
  async #followEdge(edge: GraphEdge, selection: Selection): Promise<LockedRow[]> {
    const maxSize = this.#edgesByParent.has(edge.child) ? MAX_PARENT_CHUNK_SIZE : MAX_LEAF_CHUNK_SIZE;
    const sizer = this.#state.chunkSizers.getOrInsertComputed(edge, () => new ChunkSizer(maxSize));
    const skippedIds: string[] = [];
    let remainingRows: LockedRow[] = [];
    while (!this.isExpired && skippedIds.length + remainingRows.length < MAX_REMAINING_ROWS) {
      const [{ changeCount }, skippedCount] = [this.#changes, skippedIds.length];
      const startedAtMs = performance.now() - this.#attributedMs;
      const chunkSize = sizer.size;
      const lockedRows = await this.#lockRows(selection, buildReferenceSql(edge), skippedIds, chunkSize);
      // A visited row is an ancestor in a cycle, or waits for another branch.
      const rows = lockedRows.filter((row) => !this.#isVisited(row));
      if (rows.length > 0) remainingRows = remainingRows.concat(await this.#processChunk(edge, rows));
      for (const row of lockedRows) if (!row.isDeleted && this.#isVisited(row)) skippedIds.push(row.id);
      const durationMs = performance.now() - this.#attributedMs - startedAtMs;
      this.#attributedMs += durationMs;
      if (lockedRows.length < chunkSize) break;
      sizer.recordChunk(durationMs);
      // A trigger has suppressed the change, so the same rows would be selected again.
      if (this.#changes.changeCount === changeCount && skippedIds.length === skippedCount) break;
    }
    return remainingRows;
  }

  async #processChunk(edge: GraphEdge, rows: LockedRow[]): Promise<LockedRow[]> {
    const selection = createRowSelections(rows, this.#shard)[0] as Selection;
    await this.#throwIfProtected(selection);
    this.changedSelections.push(selection);
    if (edge.effect === "update") {
      await this.#changes.updateRows(edge, selection, []);
      this.#startTimer();
      return [];
    }
    const isLeaf = !this.#edgesByParent.has(edge.child);
    if (!isLeaf) this.#markVisited(rows);
    const candidates = rows.concat(await this.#deleteChildren(edge, rows));
    if (this.isExpired && !isLeaf) return [];

    const referencedRows = await findReferencedRows(
      this.#transaction,
      this.#edgesByParent,
      candidates,
      this.#state.retainedTables,
      this.#shard,
    );
    const deletedRows = candidates.filter((row) => !referencedRows.has(row));
    const { changeCount } = this.#changes;
    await this.#changes.deleteRows(createRowSelections(deletedRows, this.#shard));
    // A trigger has suppressed the delete of some rows.
    if (isLeaf && this.#changes.changeCount - changeCount < rows.length) this.#markVisited(rows);
    for (const row of deletedRows) row.isDeleted = true;
    this.#startTimer();
    return [...referencedRows];
  }

  #markVisited(rows: LockedRow[]): void {
    for (const { table, id } of rows) this.#visitedIds.getOrInsertComputed(table, () => new Set()).add(id);
  }

  #isVisited({ table, id }: LockedRow): boolean {
    return this.#visitedIds.get(table)?.has(id) ?? false;
  }

  async #throwIfProtected(selection: Selection): Promise<void> {
    const protectedRows = buildProtectedRowsSql(this.#plan, selection);
    const [blockingRow] = protectedRows ? await this.#query<BlockingRow>(sql`${protectedRows} limit 1`) : [];
    if (blockingRow) throw new DeletionRefusedError(blockingRow.message);
  }

  async #lockRows(
    selection: Selection,
    reference: Sql,
    skippedIds: string[],
    limit: number,
  ): Promise<LockedRow[]> {
    const table = selection.lookup.child;
    const id = buildRowIdSql(table);
    const values = join(this.#listOutgoingEdges(table).map(buildReferencedValueSql), ", ");
    const [result] = await this.#query<{ rows: [string, string, LockedRow["values"]][] | null }>(sql`
      select json_agg(fields) as rows from (
        ${buildSelectSql(selection, sql`json_build_array(${id}, ${reference}, array[${values}]::text[])`)}
          and ${skippedIds.length > 0 ? sql`${id} not in (select unnest(${textArray(skippedIds)}))` : sql`true`}
        limit ${limit}::integer for update of ${identifier(table.name)}
      ) duesweep_rows (fields)`);
    return (result?.rows ?? []).map((fields) => new LockedRow(table, ...fields));
  }

  /** The work lasts at least as long as the descent to the first change, so a deep chain takes few batches. */
  #startTimer(): void {
    if (Number.isFinite(this.#deadlineMs) || this.#changes.changeCount === 0) return;
    const descentMs = performance.now() - this.#startedAtMs;
    this.#deadlineMs = this.#startedAtMs + Math.max(TARGET_BATCH_DURATION_MS, 2 * descentMs);
  }

  #listOutgoingEdges(table: GraphTable | undefined): GraphEdge[] {
    return (table && this.#edgesByParent.get(table)) ?? [];
  }

  async #query<Result>(statement: Sql): Promise<Result[]> {
    return (await this.#transaction.execute(markPrepared(statement))) as Result[];
  }
}
