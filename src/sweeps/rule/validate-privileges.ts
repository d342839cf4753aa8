import type { Database } from "../../database/database.ts";
import { NOW, type Sql, sql } from "../../database/sql.ts";
import { CONFIGURE_SCAN } from "../locks/lock-timeout.ts";
import { CatalogMismatchError } from "./catalog-mismatch.ts";
import { convertProbeError } from "./expression.ts";
import type { DuePredicate } from "./predicate.ts";

/** Runs EXPLAIN on the rule, the action and `otherStatements`, which detects missing privileges and row-level security. */
export async function validatePrivileges(
  { longRunningPool }: Database,
  predicate: DuePredicate,
  action: Sql | undefined,
  otherStatements: Sql[],
): Promise<void> {
  const { table, oncePer } = predicate.rule;
  const condition = sql`${predicate.buildDueIgnoringUntilCondition(NOW)} and ${predicate.buildUntilCondition(NOW)}`;
  const selectSql = sql`select ${oncePer?.sql ?? sql`1`} from ${table.sql}`;
  // Citus locks rows only within one shard, and there the action's condition has only the key.
  const ruleStatements = predicate.mayUseCitus
    ? [
        sql`${selectSql} where ${condition}`,
        sql`select from ${table.sql} where false for update`,
        ...(action ? [action] : []),
      ]
    : [
        sql`${selectSql} where ${condition} for update`,
        ...(action ? [sql`${action} where ${condition}`] : []),
      ];
  const probes = [...ruleStatements, ...otherStatements].map((statement) => sql`explain ${statement}`);
  try {
    // With `row_security` off, a query that a policy would filter fails, in the user's subqueries as well.
    await longRunningPool.runInTransaction([CONFIGURE_SCAN, sql`set local row_security = off`, ...probes]);
  } catch (cause) {
    throw addPrivilegeHint(convertProbeError(cause, `The sweep cannot run on "${table.name}"`));
  }
}

// Both errors have SQLSTATE 42501, and their messages depend on `lc_messages`, so `routine` distinguishes them.
function addPrivilegeHint(error: Error): Error {
  const cause = error.cause as { routine?: string; message: string } | undefined;
  switch (cause?.routine) {
    case "check_enable_rls":
      return new CatalogMismatchError(
        `Row-level security would hide rows from the sweep (${cause.message}). ` +
          "Connect as a role with BYPASSRLS, or as the table's owner where the policy is not forced.",
      );
    case "aclcheck_error":
      return new CatalogMismatchError(
        `${error.message} Locking a row takes the UPDATE privilege, and "action: delete" takes DELETE too.`,
      );
    default:
      return error;
  }
}
