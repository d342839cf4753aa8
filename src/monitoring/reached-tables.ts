// The table tree of a delete, with the rows that it would reach in each table.

import { getErrorMessage, getSqlState } from "../database/errors.ts";
import { type Sql, sql } from "../database/sql.ts";
import type { DeletionGraph } from "../sweeps/deletion/graph.ts";
import { readDeletionGraph } from "../sweeps/deletion/graph.ts";
import { listTableNodes, type TableNode } from "../sweeps/deletion/graph-summary.ts";
import { isOnOneNode } from "../sweeps/deletion/limitations.ts";
import { buildRecordLocationsSql, DueRowLookup } from "../sweeps/deletion/reached-rows.ts";
import { createShardFilter, groupKeysByShard } from "../sweeps/deletion/shard-filter.ts";
import { buildFirstRowsSql } from "../sweeps/inspection/counts.ts";
import {
  countReachedRows,
  type ReachedRowCount,
  sumReachedRows,
} from "../sweeps/inspection/reached-row-counts.ts";
import type { Table } from "../sweeps/rule/catalog.ts";
import type { DuePredicate } from "../sweeps/rule/predicate.ts";
import type { Rule } from "../sweeps/rule/rule.ts";
import type { PartialResultScope } from "./read-context.ts";
import type { ReachedTable, ReachedTableRows } from "./types.ts";

type TableCounts = Map<TableNode["table"], ReachedRowCount>;

const PART_NAME = "reached rows";
const INSUFFICIENT_PRIVILEGE = "42501";
const INITIAL_COUNT_LIMIT = 1000;
const COUNT_LIMIT_FACTOR = 10;
// The hash table of a recursive query does not spill to disk, so this bounds the server's memory.
const MAX_COUNT_LIMIT = 1_000_000;

export function listTableTree(graph: DeletionGraph): ReachedTable[] {
  return listTableNodes(graph).map(toReachedTable);
}

/** The rows that deleting all due records would reach. Empty unless `work` is a delete that follows a foreign key. */
export async function readDueRecordsTree(
  scope: PartialResultScope,
  { work }: Rule,
  predicate: DuePredicate,
): Promise<ReachedTableRows[]> {
  if (work.kind !== "delete") return [];
  const { session, now } = scope.appTables;
  const { table } = predicate.rule;
  const graph = await scope.tryRead(PART_NAME, () =>
    readDeletionGraph(scope.context.catalogCache.wrapSession(session), table, work),
  );
  if (!graph) return [];
  const buildDueRowsSql = (columns: Sql, limit: number): Sql =>
    buildFirstRowsSql(predicate, { columns, dueBy: now, where: predicate.buildDueCondition(now), limit });
  return readTree(scope, graph, async (countLimit) => {
    if (!table.distribution) {
      const records = buildDueRowsSql(buildRowLocationSql(table), countLimit);
      return countReachedRows(session, { graph, shard: undefined, records, countLimit });
    }
    // Citus follows foreign keys within one shard at a time.
    const { key } = predicate.rule;
    const dueRows = await session.query<{ key: string }>(
      sql`select key from ${buildDueRowsSql(sql`${key.text} as key`, countLimit)} due`,
    );
    const dueKeys = dueRows.map((row) => row.key);
    const shardCounts: TableCounts[] = [];
    for (const keys of await groupKeysByShard(session, predicate.rule, dueKeys)) {
      const records = buildRecordLocationsSql(predicate.rule, keys);
      shardCounts.push(
        await countReachedRows(session, { graph, shard: createShardFilter(key, keys), records, countLimit }),
      );
    }
    return sumReachedRows(shardCounts, graph, dueKeys.length >= countLimit);
  });
}

/** The rows that deleting the record `key` would reach, including those of its due descendants. */
export function readRecordTree(
  scope: PartialResultScope,
  { graph, predicate }: { graph: DeletionGraph; predicate: DuePredicate },
  key: string,
): Promise<ReachedTableRows[]> {
  const { session, now } = scope.appTables;
  const shard = createShardFilter(predicate.rule.key, [key]);
  const records = buildRecordLocationsSql(predicate.rule, [key]);
  const dueDescendants = new DueRowLookup(predicate, now, shard);
  return readTree(scope, graph, (countLimit) =>
    countReachedRows(session, { graph, shard, records, dueDescendants, countLimit }),
  );
}

/**
 * Like `tryRead`, but a missing privilege or a row security policy is no error. A plain delete works despite both,
 * because PostgreSQL follows a declared key as the table's owner.
 */
export function tryReadReachedTables<Result>(
  scope: PartialResultScope,
  part: string,
  read: () => Promise<Result>,
): Promise<Result | undefined> {
  return scope.tryRead(part, () =>
    read().catch((error: unknown) => {
      if (getSqlState(error) !== INSUFFICIENT_PRIVILEGE) throw error;
      scope.gaps.push({ part, reason: "denied", message: getErrorMessage(error) });
      return undefined;
    }),
  );
}

/** Raises the limit in steps, so that a timeout leaves the lower bounds of the previous step. */
async function readTree(
  scope: PartialResultScope,
  graph: DeletionGraph,
  countRows: (countLimit: number) => Promise<TableCounts>,
): Promise<ReachedTableRows[]> {
  if (graph.edges.every(({ effect }) => effect === "restrict")) return [];
  const maxCountLimit = Math.min(scope.context.countLimit, MAX_COUNT_LIMIT);
  let counts: TableCounts | undefined;
  await tryReadReachedTables(scope, PART_NAME, async () => {
    if (!isOnOneNode(graph)) return;
    for (let stepLimit = INITIAL_COUNT_LIMIT; ; stepLimit *= COUNT_LIMIT_FACTOR) {
      const countLimit = Math.min(stepLimit, maxCountLimit);
      counts = await countRows(countLimit);
      if (countLimit === maxCountLimit || counts.values().every(({ capped }) => capped.length === 0)) return;
    }
  });
  return listTableNodes(graph).map((node) => ({
    ...toReachedTable(node),
    ...(counts?.get(node.table) ?? { deleted: null, updated: null, capped: [] }),
  }));
}

function toReachedTable({ table, parent, depth, effects }: TableNode): ReachedTable {
  return { table: table.label, parent: parent?.label ?? null, depth, effects };
}

function buildRowLocationSql(table: Table): Sql {
  return sql`${table.buildColumnSql({ name: "tableoid" })}, ${table.buildColumnSql({ name: "ctid" })}`;
}
