import { type QueryExecutor, type Sql, sql } from "../../database/sql.ts";
import { DuePredicate, joinConditions } from "../rule/predicate.ts";
import { buildDueRowQuery, buildUnprocessedRowsSql } from "./unprocessed-rows.ts";

export interface CountOptions {
  session: QueryExecutor;
  /** The timestamp at which the rule is evaluated. */
  now: Sql;
  /** Counting stops at this many rows. */
  countLimit: number;
}

const SAMPLE_SIZE = 10;

/** The predicate for a database without duesweep's tables, where `sweep_memory` counts as empty. */
export class UnmigratedDuePredicate extends DuePredicate {
  override buildProcessedCondition(): Sql {
    return sql`false`;
  }

  override buildLeftDueCondition(): Sql {
    return sql`false`;
  }
}

/** Selects up to `query.limit` rows ordered by due value, so that the planner chooses the index that a pass uses. */
export function buildFirstRowsSql(
  predicate: DuePredicate,
  query: { columns: Sql; dueBy: Sql; where: Sql; limit: number; newestFirst?: boolean },
): Sql {
  const { dueColumn } = predicate.rule;
  const order = dueColumn ? sql`order by ${dueColumn.sql} ${query.newestFirst ? sql`desc` : sql``}` : sql``;
  const limit = sql`limit ${query.limit}`;
  return sql`(select * from (${predicate.buildRowsSql({ ...query, tail: sql`${order} ${limit}` })}) first_rows ${limit})`;
}

/** Counts the due records. `lag` is the seconds since the oldest counted record became due. */
export async function countDue(
  { session, now, countLimit }: CountOptions,
  predicate: DuePredicate,
): Promise<{ count: number; lag: number }> {
  const columns = sql`${predicate.buildDueAtSql(now)} as due_at`;
  const [due] = await session.query<{ count: number; lag: number }>(sql`
    select count(*)::float8 as count,
      coalesce(extract(epoch from ${now} - min(due_at) filter (where isfinite(due_at))), 0)::float8 as lag
    from ${buildUnprocessedRowsSql(predicate, { columns, ...buildDueRowQuery(predicate, now), limit: countLimit })} due`);
  return due as { count: number; lag: number };
}

/** Counts records that have a due value and match `where`, but are never due because their period is invalid. */
export async function countUnusablePeriods(
  { session, countLimit }: CountOptions,
  predicate: DuePredicate,
): Promise<number> {
  const { table, dueColumn, period, where } = predicate.rule;
  const hasUsablePeriod = predicate.buildUsablePeriodCondition();
  if (!hasUsablePeriod || !dueColumn) return 0;
  const buildDatedRowsSql = (condition: Sql): Sql =>
    sql`select 1 from ${table.sql} where ${joinConditions([condition, sql`${dueColumn.sql} is not null`, where])}`;
  const tenants = period?.tenantJoin;
  // Scanning by tenant avoids a full table scan, but without a foreign key it would miss orphaned rows.
  // Citus cannot run the lateral join.
  if (!tenants || table.distribution || !table.references.some(({ column }) => column === tenants.via.name))
    return countRows(
      session,
      sql`(${buildDatedRowsSql(sql`${hasUsablePeriod} is not true`)} limit ${countLimit})`,
    );
  const via = table.buildColumnSql(tenants.via);
  return countRows(
    session,
    sql`(
      ${buildDatedRowsSql(sql`${via} is null`)}
      union all
      select 1 from (select * from ${tenants.rows} where duesweep_period is null offset 0) duesweep_tenant,
        lateral (${buildDatedRowsSql(sql`${via} = duesweep_tenant.duesweep_id`)} offset 0) duesweep_row
      limit ${countLimit})`,
  );
}

/**
 * Of the newest `countLimit` records that are due under `predicate`, counts those that are not due under
 * `otherPredicate`.
 */
export async function countDueOnlyUnder(
  { session, now, countLimit }: CountOptions,
  predicate: DuePredicate,
  otherPredicate: DuePredicate,
): Promise<{ due: number; only: number }> {
  // Newest first, since that is where two periods differ.
  const rows = buildFirstRowsSql(predicate, {
    columns: sql`${buildAlsoDueCondition(predicate, otherPredicate, now)} as shared`,
    dueBy: now,
    where: predicate.buildDueCondition(now),
    limit: countLimit,
    newestFirst: true,
  });
  const [counts] = await session.query<{ due: number; only: number }>(sql`
    select count(*)::float8 as due, count(*) filter (where not shared)::float8 as only from ${rows} due`);
  return counts as { due: number; only: number };
}

/**
 * Returns the keys of the oldest due records or, with `excludedPredicate`, of the newest that are not due under
 * it.
 */
export async function listSampleKeys(
  { session, now }: CountOptions,
  predicate: DuePredicate,
  excludedPredicate?: DuePredicate,
): Promise<string[]> {
  const { key, dueColumn } = predicate.rule;
  const order = dueColumn ? sql`order by duesweep_at ${excludedPredicate ? sql`desc` : sql``}` : sql``;
  const tail = sql`${order} limit ${SAMPLE_SIZE}`;
  const rows = predicate.buildRowsSql({
    columns: sql`${key.text} as duesweep_key, ${dueColumn?.sql ?? sql`null`} as duesweep_at`,
    dueBy: now,
    where: joinConditions([
      predicate.buildDueCondition(now),
      excludedPredicate && sql`not ${buildAlsoDueCondition(predicate, excludedPredicate, now)}`,
    ]),
    tail,
  });
  // Sort again, since under a per-tenant period `tail` applies to each tenant separately.
  const keyRows = await session.query<{ key: string }>(
    sql`select duesweep_key as key from (${rows}) due ${tail}`,
  );
  return keyRows.map(({ key }) => key);
}

function buildAlsoDueCondition(predicate: DuePredicate, otherPredicate: DuePredicate, now: Sql): Sql {
  return otherPredicate.rule.table.oid === predicate.rule.table.oid
    ? otherPredicate.buildRecheckCondition(now)
    : sql`false`;
}

/** `rows` is a subquery in parentheses, without an alias. */
export async function countRows(session: QueryExecutor, rows: Sql): Promise<number> {
  const [row] = await session.query<{ count: number }>(
    sql`select count(*)::float8 as count from ${rows} counted`,
  );
  return row?.count as number;
}
