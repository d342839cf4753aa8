import { getErrorMessage, isStatementError } from "../../database/errors.ts";
import { type QueryExecutor, raw, type Sql, sql } from "../../database/sql.ts";
import { ConfigError } from "../../errors.ts";
import { isLockTimeout } from "../locks/lock-timeout.ts";
import type { Column, Table } from "./catalog.ts";
import { CatalogMismatchError, isMissingObjectError } from "./catalog-mismatch.ts";

/** A column or a user's SQL expression that has been validated against its table. */
export interface Expression {
  sql: Sql;
  type: string;
  column: Column | undefined;
  /** The text as written in recurring.yml. */
  sourceText: string;
}

const SQL_KEYWORD_PATTERN = /^(true|false|null|current_date|current_timestamp|localtimestamp)$/i;

/** Validates `sourceText` against `table`, and reads its type. `fieldName` is the YAML key, for error messages. */
export async function inspectExpression(
  session: QueryExecutor,
  table: Table,
  sourceText: string,
  fieldName: string,
): Promise<Expression> {
  const isIdentifier = /^[\p{L}_][\p{L}\d_]*$/u.test(sourceText) && !SQL_KEYWORD_PATTERN.test(sourceText);
  const column = isIdentifier ? table.getColumn(sourceText, fieldName) : table.findColumn(sourceText);
  // The line break ends a trailing comment.
  const unwrappedSql = column ? table.buildColumnSql(column) : raw(`${sourceText}\n`);
  // Probe without parentheses, so that text such as `a) or (b` is rejected and cannot escape those added below.
  const [row] = await runProbeQuery<{ type: string }>(
    session,
    `${fieldName} is not valid SQL over the table "${table.name}"`,
    sql`select pg_typeof((select case when true then ${unwrappedSql} end from ${table.sql} limit 0))::text as type`,
  );
  return {
    sql: column ? unwrappedSql : sql`(${unwrappedSql})`,
    type: row?.type as string,
    column,
    sourceText,
  };
}

export function requireType(expression: Expression, type: string, fieldName: string, hint = ""): Expression {
  if (expression.type === type) return expression;
  throw new ConfigError(
    `${fieldName} must have the type ${type}, but ${expression.sourceText} is ${expression.type}.${hint}`,
  );
}

/** Runs a statement that contains the user's SQL, and converts a statement error into a `ConfigError`. */
export async function runProbeQuery<Result>(
  session: QueryExecutor,
  messagePrefix: string,
  statement: Sql,
): Promise<Result[]> {
  try {
    return await session.query<Result>(statement);
  } catch (cause) {
    throw convertProbeError(cause, messagePrefix);
  }
}

/** Returns a `ConfigError` for a statement error other than a lock timeout, and any other error as it is. */
export function convertProbeError(cause: unknown, messagePrefix: string): Error {
  if (!isStatementError(cause) || isLockTimeout(cause)) return cause as Error;
  const { hint } = cause as { hint?: string };
  const ErrorClass = isMissingObjectError(cause) ? CatalogMismatchError : ConfigError;
  return new ErrorClass(`${messagePrefix}: ${getErrorMessage(cause)}.${hint ? ` ${hint}` : ""}`, { cause });
}
