import { getErrorMessage, getSqlState } from "../../database/errors.ts";
import { join, NOW, type QueryExecutor, type Sql, sql } from "../../database/sql.ts";
import { ConfigError } from "../../errors.ts";
import { isRowError } from "../invalid-rows/row-error.ts";
import type { Table } from "./catalog.ts";
import { CatalogMismatchError } from "./catalog-mismatch.ts";
import { runProbeQuery } from "./expression.ts";
import type { DuePredicate } from "./predicate.ts";

const FEATURE_NOT_SUPPORTED = "0A000";
/** Citus has no SQLSTATE for a function on a worker node that reads a distributed table. It translates no message. */
const NESTED_QUERY_MESSAGE = "cannot execute a distributed query from a query on a shard";

/** Throws a `ConfigError` if the swept table is one of Citus, and Citus cannot run the rule or commit it atomically. */
export async function validateDistribution(
  session: QueryExecutor,
  predicate: DuePredicate,
  { tenant, hasAction }: { tenant: Sql | undefined; hasAction: boolean },
): Promise<void> {
  const { table } = predicate.rule;
  if (!table.distribution) return;
  const [traits] = await session.query(sql`
    select has_table_privilege(${table.oid}::oid, 'insert') as "mayInsert",
      -- Type 3 is ON INSERT. Without an action, the only write is the insert that forces two-phase commit.
      (select min(rulename::text) from pg_rewrite
        where ev_class = ${table.oid}::oid and (ev_type = '3' or ${hasAction}::boolean)) as "rewriteRule"`);
  if (traits?.rewriteRule) {
    throw new CatalogMismatchError(
      `The Citus table "${table.name}" has the rewrite rule "${traits.rewriteRule}". Citus does not support rules, and ` +
        "a statement that one rewrites can crash the coordinator. Drop the rule.",
    );
  }
  if (!traits?.mayInsert) {
    throw new CatalogMismatchError(
      `A sweep of the Citus table "${table.name}" needs the INSERT privilege on it. It inserts no row, but Citus ` +
        "commits a shard and the coordinator atomically only after an INSERT.",
    );
  }
  // In the select list, Citus cannot turn a subquery into a join, and the check of a record has it there. The
  // statement is executed, because only a worker node finds out that it lacks a function, or a function's table.
  const { dueColumn, period, where } = predicate.rule;
  const values = [
    predicate.buildRuleCondition(NOW),
    where,
    dueColumn?.sql,
    period?.interval,
    predicate.mark,
    tenant,
  ];
  const columns = values.flatMap((value) => (value ? [sql`(${value}) is null`] : []));
  await runProbeQuery(
    session,
    `Citus cannot run the rule on "${table.name}"`,
    sql`select ${join(columns, ", ")} from ${table.sql} limit 1`,
  ).catch((error: Error) => {
    if (!(error instanceof ConfigError) || !isRowError(error.cause) || isCitusRefusal(error.cause))
      throw error;
  });
}

/** Throws a `ConfigError` that names `fieldName` if `table` is one of Citus, and Citus refuses `assignment`. */
export async function validateAssignment(
  session: QueryExecutor,
  table: Table,
  assignment: Sql,
  fieldName: string,
): Promise<void> {
  if (!table.distribution) return;
  await runProbeQuery(
    session,
    `Citus cannot compute ${fieldName}`,
    sql`explain update ${table.sql} set ${assignment}`,
  ).catch((error: Error) => {
    // `validatePrivileges` reports any other error of the statement, with its fix.
    if (!(error instanceof ConfigError) || isCitusRefusal(error.cause)) throw error;
  });
}

function isCitusRefusal(error: unknown): boolean {
  return (
    getSqlState(error) === FEATURE_NOT_SUPPORTED || getErrorMessage(error).includes(NESTED_QUERY_MESSAGE)
  );
}
