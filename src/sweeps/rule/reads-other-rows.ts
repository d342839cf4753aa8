import { markPrepared, type QueryExecutor, sql, textArray } from "../../database/sql.ts";
import type { Table } from "./catalog.ts";
import type { Expression } from "./expression.ts";

const IDENTIFIER_PATTERN = /"((?:[^"]|"")+)"|[\p{L}_][\p{L}\d_$]*/gu;
const OPERATOR_PATTERN = /[-+*/<>=~!@#%^&|`?]+/g;
// `TABLE name` is a query too.
const SUBQUERY_PATTERN = /\b(?:select|table)\b/i;
// A U& escape can spell any function's name.
const UNICODE_ESCAPE_PATTERN = /u&"/i;

/**
 * Whether any of `expressions` may read something besides the swept row. It is conservative: any subquery counts,
 * and any function, operator or cast that is not known to depend on its arguments alone.
 */
export async function mayReadOtherRows(
  session: QueryExecutor,
  table: Table,
  expressions: (Expression | undefined)[],
): Promise<boolean> {
  const source = expressions
    .flatMap((expression) => (expression && !expression.column ? [expression.sourceText] : []))
    .join("\n");
  if (source === "") return false;
  return SUBQUERY_PATTERN.test(source) || callsImpureFunction(session, table, source);
}

/** Whether the SQL `source` may call a function, operator or cast that does not depend on its arguments alone. */
export async function callsImpureFunction(
  session: QueryExecutor,
  table: Pick<Table, "oid">,
  source: string,
): Promise<boolean> {
  if (UNICODE_ESCAPE_PATTERN.test(source)) return true;
  // Every identifier is looked up, since `items.is_held` also calls the function `is_held(items)`.
  const identifiers = [...source.matchAll(IDENTIFIER_PATTERN)].map(
    ([word, quoted]) =>
      quoted?.replaceAll('""', '"') ?? word.replace(/[A-Z]/g, (letter) => letter.toLowerCase()),
  );
  // Without the literals, rules that differ only in a value send the same query, which a session may cache.
  const operators = source.match(OPERATOR_PATTERN)?.join(" ") ?? "";
  // With IN, the planner would evaluate the CASE on every function of the database.
  const statement = sql`
    select from pg_proc called join pg_language on pg_language.oid = prolang
    where called.oid = any(array(
        select oid from pg_proc where proname = any(${textArray(identifiers)}::name[])
        union all
        select oprcode from pg_operator
        where oprnamespace <> 'pg_catalog'::regnamespace and strpos(${operators}, oprname) > 0
        union all
        select castfunc from pg_cast where castsource in (
          select atttypid from pg_attribute where attrelid = ${table.oid}::oid
          union all select reltype from pg_class where oid = ${table.oid}::oid)))
      and case when pronamespace = 'pg_catalog'::regnamespace 
        -- The record's own transaction holds an advisory lock that the rule takes, so a re-check could never get it.
        then provolatile = 'v' and proname !~ '^pg_try_advisory' or proname ~ '_to_xml'
        -- A function in SQL or a procedural language can read tables even if it is declared immutable.
        else provolatile <> 'i' or lanname not in ('c', 'internal') end
    limit 1`;
  return (await session.query(markPrepared(statement))).length > 0;
}
