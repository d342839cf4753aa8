import type { EntryAction, SetValue } from "../../config/entry.ts";
import { identifier, join, literal, type QueryExecutor, type Sql, sql } from "../../database/sql.ts";
import { ConfigError } from "../../errors.ts";
import { inspectExpression } from "./expression.ts";
import type { CompiledRule } from "./predicate.ts";
import { validateAssignment } from "./validate-distribution.ts";

/** Builds an action's `delete` or `update` statement without its `where` clause. Returns undefined for a job. */
export async function compileAction(
  session: QueryExecutor,
  { table, key }: CompiledRule,
  work: EntryAction,
): Promise<Sql | undefined> {
  if (work.kind === "delete") return sql`delete from ${table.sql}`;
  if (work.kind !== "set") return undefined;
  const compileValue = async (value: SetValue, fieldName: string): Promise<Sql> => {
    if (value === null) return sql`null`;
    if (typeof value !== "object") return literal(String(value));
    return (await inspectExpression(session, table, value.sql, fieldName)).sql;
  };
  const assignments: Sql[] = [];
  for (const [columnName, value] of Object.entries(work.values)) {
    const column = table.getColumn(columnName, '"set"');
    // With a new key, a row that is still due would count as a new record in every pass.
    if (key.columns.some(({ name }) => name === column.name)) {
      throw new ConfigError(
        `"set" changes "${column.name}", which identifies the record. Name other unique columns in "key".`,
      );
    }
    if (value === null && column.notNull)
      throw new ConfigError(`"set" clears "${column.name}", which is NOT NULL.`);
    const fieldName = `"set.${columnName}"`;
    const assignment = sql`${identifier(column.name)} = ${await compileValue(value, fieldName)}`;
    await validateAssignment(session, table, assignment, fieldName);
    assignments.push(assignment);
  }
  return sql`update ${table.sql} set ${join(assignments, ", ")}`;
}
