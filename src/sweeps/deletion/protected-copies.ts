// A condition of `protect` can become true for a row that an earlier batch has deleted, as when a legal hold is added
// to another table. So it is evaluated on the row's copy before the deletion becomes final.

import { identifier, join, type QueryExecutor, raw, type Sql, sql } from "../../database/sql.ts";
import { buildRowLayoutSql } from "./archive/copy-sql.ts";
import { buildMatchCondition, type DeletionRef } from "./archive/deletion-store.ts";
import { buildProtectedMessageSql, DeletionRefusedError } from "./blocking-rows.ts";
import { RestartError } from "./deletion-attempt.ts";
import type { GraphTable } from "./foreign-keys.ts";
import type { DeletionPlan, Protection } from "./plan.ts";
import { buildShardClause, createShardFilter } from "./shard-filter.ts";

interface ChunkPage {
  firstId: string;
  lastId: string;
  rowCount: number;
  hasCurrentLayout: boolean;
}

// It keeps each statement short, since they run on `workerPool`.
const PAGE_BYTES = sql`4000000`;

/**
 * Throws a `DeletionRefusedError` if a copy of `deletion` is protected, and a `RestartError` if the columns of its
 * table have changed. `session` must have the settings of `SET_INPUT_FORMATS`, and see the retained tables unchanged.
 */
export async function verifyCopies(
  session: QueryExecutor,
  plan: DeletionPlan,
  deletion: DeletionRef,
): Promise<void> {
  const { schema } = plan.predicate.rule;
  for (const [table, { canChange }] of plan.protections) {
    if (!canChange) continue;
    const isTableChunk = sql`${buildMatchCondition([deletion])} and layout::json ->> 'oid' = ${table.oid}`;
    const pages = await session.query<ChunkPage>(sql`
      select min(id)::text as "firstId", max(id)::text as "lastId", sum(row_count)::integer as "rowCount",
        bool_and(layout = ${buildRowLayoutSql(schema, table)}) as "hasCurrentLayout"
      from (
        select id, row_count, layout, sum(pg_column_size(row_texts)) over (order by id) / ${PAGE_BYTES} as page
        from ${schema}.archived_rows where ${isTableChunk}
      ) chunks group by page`);
    for (const { firstId, lastId, rowCount, hasCurrentLayout } of pages) {
      if (!hasCurrentLayout) throw new RestartError({ kind: "invalid_batches" });
      const isInPage = sql`${isTableChunk} and id between ${firstId}::bigint and ${lastId}::bigint`;
      const [row] = await session.query<{ message: string }>(
        buildProtectedCopiesSql(plan, table, deletion.key, isInPage, rowCount),
      );
      if (row) throw new DeletionRefusedError(row.message);
    }
  }
}

/**
 * Selects the `message` of one protected row of the record `key`, among the `rowCount` copies in the chunks that
 * match `chunkCondition`.
 */
export function buildProtectedCopiesSql(
  plan: DeletionPlan,
  table: GraphTable,
  key: string,
  chunkCondition: Sql,
  rowCount: number,
): Sql {
  const { condition } = plan.protections.get(table) as Protection;
  const texts = sql`array(select unnest(row_texts) from ${plan.predicate.rule.schema}.archived_rows where ${chunkCondition})`;
  // `generate_series` gives the planner the row count, and `offset 0` parses each row once.
  const copies = sql`
    select duesweep_text::${identifier(table.schema, table.name)} as duesweep_row
    from rows from (unnest(${texts}), generate_series(1, ${raw(String(rowCount))})) duesweep_texts (duesweep_text, duesweep_number)
    where duesweep_text is not null offset 0`;
  // A table without a key labels its rows by `ctid`, which a copy does not have.
  const labelColumn = table.keyColumns ? sql`` : sql`, 'deleted'::text as ctid`;
  const rows = table.distribution
    ? buildDistributedCopiesSql(plan, table, key, labelColumn)
    : sql`select (duesweep_row).* ${labelColumn} from duesweep_copies`;
  // With the shard filter, PostgreSQL underestimates a join with the condition's subquery. `is true` prevents that join.
  const isProtected = table.distribution ? sql`${condition} is true` : condition;
  // `limit 1` would favor a nested loop, although usually no row matches.
  return sql`
    with duesweep_copies as materialized (${copies})
    select min(${buildProtectedMessageSql(plan, table)}) as message from (${rows}) ${identifier(table.name)}
    where ${isProtected} having count(*) > 0`;
}

/**
 * Citus runs a subquery on another distributed table only if it is joined on a distribution column. So the copies
 * take that column from the record's row, which the session still sees.
 */
function buildDistributedCopiesSql(
  plan: DeletionPlan,
  table: GraphTable,
  key: string,
  labelColumn: Sql,
): Sql {
  const { table: sweptTable, key: recordKey } = plan.predicate.rule;
  const { distributionColumn } = recordKey;
  const columns = table.columns.map((name) =>
    distributionColumn && name === table.distribution?.column
      ? sql`${sweptTable.buildColumnSql(distributionColumn)} as ${identifier(name)}`
      : sql`(duesweep_row).${identifier(name)}`,
  );
  return sql`select ${join(columns, ", ")} ${labelColumn} from duesweep_copies, ${sweptTable.sql}
    where ${recordKey.buildEqualsCondition(sql`${key}`)} ${buildShardClause(sweptTable, createShardFilter(recordKey, [key]))}`;
}
