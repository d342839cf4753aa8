import { join, NOW, type QueryExecutor, raw, type Sql, sql } from "../../database/sql.ts";
import type { Rule } from "../rule/rule.ts";
import { buildAliasPeriodCondition, buildKeyRangeCondition, type KeyAlias } from "../schemas/schema-key.ts";
import type { AuditOutcome, RowCounts } from "./audit-writer.ts";

/** A row of `audit_rules`. */
export interface AuditRule {
  id: number;
  /** The entry's current name. */
  sweep: string;
  writtenAs: string;
  rule: Rule;
}

/** The position of an entry in the log's order. */
export interface AuditCursor {
  /** With microsecond precision. */
  timestamp: string;
  id: string;
}

export interface AuditRow extends AuditCursor {
  ruleId: number;
  key: string;
  outcome: AuditOutcome;
  at: Date;
  expiresAt: Date;
  dueValue: Date | null;
  rowCounts: RowCounts;
}

export interface AuditQuery {
  /** At least one. */
  ruleIds: number[];
  /** Selects one record. At least one. */
  keys?: KeyAlias[] | undefined;
  /** Without `keys`, selects the keys of one schema. */
  schemaPrefixes?: KeyAlias[] | undefined;
  /** Inclusive. */
  since?: Date | undefined;
  /** Exclusive. */
  until?: Date | undefined;
  /** The last row of the previous page. Only for ascending order. */
  after?: AuditCursor | undefined;
  isNewestFirst?: boolean;
  limit: number;
}

const ENTRY_ORDER = [sql`recorded_at`, sql`id`];
const KEY_ORDER = [sql`key_prefix`, ...ENTRY_ORDER];

/** Must equal the expression in the index `audit_log_by_key`. */
function buildKeyPrefixSql(key: Sql): Sql {
  return sql`left(${key}, 200)`;
}

/** The rules of the entry that is now named `name`, oldest first. */
export function listAuditRules(session: QueryExecutor, schema: Sql, name: string): Promise<AuditRule[]> {
  return session.query(sql`
    select id, sweep, written_as as "writtenAs", rule from ${schema}.audit_rules where sweep = ${name} order by id`);
}

/** Every name under which audit entries were written, with its entry's current name. Newest first. */
export function listAuditedNames(
  session: QueryExecutor,
  schema: Sql,
): Promise<Pick<AuditRule, "sweep" | "writtenAs">[]> {
  return session.query(sql`
    select sweep, written_as as "writtenAs" from ${schema}.audit_rules group by 1, 2 order by max(id) desc`);
}

/**
 * A query for one page of `AuditRow`s, without expired entries. It merges one index range for each rule and alias. Run
 * it under `FORCE_INDEX_SCANS`.
 */
export function buildAuditPageSql(schema: Sql, query: AuditQuery): Sql {
  const { ruleIds, keys, schemaPrefixes = [{ key: "" }] } = query;
  const ranges = ruleIds.flatMap((ruleId) =>
    (keys ?? schemaPrefixes).map((alias) => buildRangeSql(schema, query, ruleId, alias)),
  );
  // The ranges of one key are merged without a sort.
  const order = keys?.length === 1 ? KEY_ORDER : ENTRY_ORDER;
  return sql`
    select to_json(recorded_at) as timestamp, id, rule_id as "ruleId", key, outcome, recorded_at as at,
      expires_at as "expiresAt", case when isfinite(due_value) then due_value end as "dueValue", row_counts as "rowCounts"
    from (${join(ranges, " union all ")}) entries ${buildTailSql(query, order)}`;
}

function buildRangeSql(schema: Sql, query: AuditQuery, ruleId: number, alias: KeyAlias): Sql {
  const { keys, since, until, after } = query;
  const start = after ?? { timestamp: since?.toISOString() ?? "-infinity", id: "0" };
  const position = keys ? KEY_ORDER : ENTRY_ORDER;
  const lowerBound = [sql`${start.timestamp}::timestamptz`, sql`${start.id}::bigint`];
  const conditions = [sql`expires_at > (select ${NOW})`, buildAliasPeriodCondition(sql`recorded_at`, alias)];
  if (until) conditions.push(sql`recorded_at < ${until}::timestamptz`);
  // A range on the prefix keeps it in the sort order, which only `audit_log_by_key` provides. With an equality,
  // outdated statistics could make the planner filter the primary key's whole range.
  if (keys) {
    const expectedPrefix = buildKeyPrefixSql(sql`${alias.key}::text`);
    lowerBound.unshift(expectedPrefix);
    conditions.push(sql`key_prefix <= ${expectedPrefix} and key = ${alias.key}`);
  } else conditions.push(buildKeyRangeCondition(sql`key`, alias.key));
  conditions.push(sql`(${join(position, ", ")}) > (${join(lowerBound, ", ")})`);
  return sql`(
    select * from (select *, ${buildKeyPrefixSql(sql`key`)} as key_prefix from ${schema}.audit_log) entry
    where rule_id = ${ruleId} and ${join(conditions, " and ")} ${buildTailSql(query, position)})`;
}

function buildTailSql({ isNewestFirst, limit }: AuditQuery, columns: Sql[]): Sql {
  const sortKeys = columns.map((column) => sql`${column} ${isNewestFirst ? sql`desc` : sql`asc`}`);
  return sql`order by ${join(sortKeys, ", ")} limit ${raw(String(limit))}`;
}
