import type { SweepConfig } from "../../config/entry.ts";
import {
  buildAddIntervalSql,
  buildIntervalSql,
  join,
  json,
  replaceFragment,
  type Sql,
  sql,
} from "../../database/sql.ts";
import type { Duration } from "../../schedule/duration.ts";
import type { Table } from "./catalog.ts";
import type { Expression } from "./expression.ts";
import type { IntervalExpression, TenantJoin } from "./interval-expression.ts";
import { buildDueMarkSql, buildOncePerMarkSql, buildSameMarkCondition } from "./mark.ts";
import {
  buildProcessedByPassCondition,
  buildProcessedOnceCondition,
  buildStoredLeftDueCondition,
  type MemoryLookup,
  type MemoryOperands,
} from "./memory-condition.ts";
import type { RecordKey } from "./record-key.ts";
import type { TimeColumn } from "./time-column.ts";

export interface CompiledRule {
  /** The entry's name, which keys its rows in `sweep_memory`. */
  name: string;
  schema: Sql;
  table: Table;
  key: RecordKey;
  dueColumn: TimeColumn | undefined;
  period: IntervalExpression | undefined;
  direction: "after" | "before";
  where: Sql | undefined;
  until: { period: Duration } | { deadline: TimeColumn } | undefined;
  repeat: SweepConfig["repeat"];
  oncePer: Expression | undefined;
  /** Whether the rule can become false while the swept row is locked. */
  readsOtherRows: boolean;
  /**
   * The keys of rows on which the rule's SQL throws. If it is set, even to an empty list, `buildRowsSql` and
   * `buildRecheckCondition` evaluate the rule in a fixed order, and take these keys as a bind parameter.
   */
  excludedKeys?: string[];
}

export interface RowQuery {
  columns: Sql;
  /** Selects only rows that are due by this timestamp. */
  dueBy: Sql;
  /** Bounds the index range to the rows that are due at or after this timestamp, and a few earlier ones. */
  dueSince?: Sql | undefined;
  where: Sql;
  /** The `order by` and `limit` clauses. Under a per-tenant period they may apply to each tenant separately. */
  tail?: Sql;
}

/**
 * The records that a condition on `sweep_memory` is about. By default they are any rows of the swept table. `keys` is
 * a JSON array that limits them. `operands` are the columns of a subquery that has already read the swept table.
 */
export type MemorySubject = { keys?: Sql | undefined } | { operands: MemoryOperands };

// Months differ in length, so subtracting a period is not the exact inverse of adding it.
const MONTH_END_MARGIN = sql`interval '14 days'`;

/**
 * The single definition of when a record is due, used by the pass, the re-check and every count. Each method
 * builds SQL over the sweep's table, evaluated at the timestamp `now`, and adds no bind parameters.
 */
export class DuePredicate {
  readonly rule: CompiledRule;
  /** The record's due value in epoch seconds, independent of the period and the time zones. */
  readonly dueMark: Sql;
  /** The mark that `sweep_memory` stores: that of `once_per` if it is set, otherwise `dueMark`. See mark.ts. */
  readonly mark: Sql;
  /** A rule with neither `due` nor `repeat`, such as `where: dirty`. All its occurrences have the same mark. */
  readonly isFlagRule: boolean;
  /** Under a flag rule the row's `xmin`, which changes with every write. Otherwise null. */
  readonly rowVersion: Sql;
  /** Whether Citus may plan the rule: it manages the swept table, or possibly a table that the rule reads. */
  readonly mayUseCitus: boolean;

  constructor(rule: CompiledRule) {
    this.rule = rule;
    this.dueMark = buildDueMarkSql(rule.dueColumn);
    this.mark = rule.oncePer
      ? buildOncePerMarkSql(rule.schema, rule.oncePer, rule.table.distribution !== undefined)
      : this.dueMark;
    this.mayUseCitus = rule.table.distribution !== undefined || (rule.table.hasCitus && rule.readsOtherRows);
    this.isFlagRule = !rule.dueColumn && !rule.repeat;
    this.rowVersion = this.isFlagRule
      ? sql`${rule.table.buildColumnSql({ name: "xmin" })}::text::bigint`
      : sql`null::bigint`;
  }

  /** Whether the row's `mark` is still `storedMark`. Null if either is null. */
  buildHasMarkCondition(storedMark: Sql): Sql {
    return buildSameMarkCondition(storedMark, this.mark);
  }

  /** The timestamp at which the record becomes due, or null if it never does. */
  buildDueAtSql(now: Sql): Sql {
    const { dueColumn, period } = this.rule;
    if (!dueColumn) return now;
    if (!period) return dueColumn.timestamp;
    return buildAddIntervalSql(dueColumn.timestamp, this.#buildSignedIntervalSql(period.interval));
  }

  /** The complete rule. `pass` is the time of the pass in epoch seconds, and is used only under `every_pass`. */
  buildDueCondition(now: Sql, pass?: Sql): Sql {
    return joinConditions([
      this.buildDueIgnoringUntilCondition(now),
      this.buildUntilCondition(now),
      sql`not ${this.buildProcessedCondition(pass)}`,
    ]);
  }

  /**
   * `buildDueCondition` for rows that are selected by key. `is true` keeps the planner from choosing another
   * index. `keys` is the JSON array by which they are selected.
   */
  buildRecheckCondition(now: Sql, pass?: Sql, keys?: Sql): Sql {
    return this.#buildKeyedCondition(now, sql`not ${this.buildProcessedCondition(pass, { keys })}`);
  }

  /** `buildRecheckCondition` without `sweep_memory`, so that it reads none of duesweep's tables. */
  buildRuleCondition(now: Sql): Sql {
    return this.#buildKeyedCondition(now, undefined);
  }

  /** Whether a row that is selected by key still needs work, even if `until` has passed. */
  buildUnfinishedCondition(now: Sql): Sql {
    return sql`(${this.#buildMatchCondition(now)} is true)`;
  }

  /** The records that would be due, but whose `until` has passed, regardless of `sweep_memory`. */
  buildExpiredRowQuery(now: Sql): Pick<RowQuery, "dueBy" | "where"> {
    const { until } = this.rule;
    // Either bound keeps the records whose `until` has not passed out of an index range.
    const dueBy = until && "period" in until ? buildLatestStartSql(now, buildIntervalSql(until.period)) : now;
    const deadline = until && "deadline" in until ? until.deadline : undefined;
    const where = joinConditions([
      this.buildDueIgnoringUntilCondition(dueBy),
      deadline && sql`${deadline.sql} <= ${deadline.buildIndexBoundSql(now, "later")}`,
      sql`${this.buildUntilCondition(now)} is not true`,
    ]);
    return { dueBy, where };
  }

  /** Whether `where` is true and the due time is not after `now`. */
  buildDueIgnoringUntilCondition(now: Sql): Sql {
    const { period } = this.rule;
    // A per-tenant period gets its index bound in `buildRowsSql`, where each tenant's period is known.
    const indexBound = period?.tenantJoin ? undefined : this.#buildIndexBoundCondition(now, period?.interval);
    return joinConditions([indexBound, this.#buildMatchCondition(now)]);
  }

  /** Whether a period read from data is valid. Undefined for any other rule. */
  buildUsablePeriodCondition(): Sql | undefined {
    const { period } = this.rule;
    return period?.isFromData ? sql`(${period.interval} is not null)` : undefined;
  }

  /** Whether `until` has not passed at `now`. */
  buildUntilCondition(now: Sql): Sql {
    const { until } = this.rule;
    if (!until) return sql`true`;
    if ("deadline" in until) return sql`((${until.deadline.timestamp} < ${now}) is not true)`;
    const untilInterval = buildIntervalSql(until.period);
    return joinConditions([
      this.buildLowerBoundCondition(
        buildAddIntervalSql(now, sql`(- ${untilInterval})`),
        until.period.months > 0,
      ),
      sql`${buildAddIntervalSql(this.buildDueAtSql(now), untilInterval)} >= ${now}`,
    ]);
  }

  /** Whether `sweep_memory` records this occurrence as processed. */
  buildProcessedCondition(pass: Sql = sql`null::numeric`, subject: MemorySubject = {}): Sql {
    switch (this.rule.repeat) {
      case "once":
        return buildProcessedOnceCondition(this.#createMemoryLookup(subject));
      case "every_pass":
        return buildProcessedByPassCondition(this.#createMemoryLookup(subject), pass);
      default:
        return sql`false`;
    }
  }

  /** Whether a handler has already run on this due value, or this version of a flag, and left the record due. */
  buildLeftDueCondition(subject: MemorySubject = {}): Sql {
    if (this.rule.repeat) return sql`false`;
    return buildStoredLeftDueCondition(this.#createMemoryLookup(subject), this.isFlagRule);
  }

  /**
   * An indexable condition that is true for every record due at or after `timestamp`, and for a few earlier ones.
   */
  buildLowerBoundCondition(timestamp: Sql, isInexact = false): Sql | undefined {
    const { period } = this.rule;
    if (period?.isFromData) return undefined;
    return this.#buildEarliestCondition(timestamp, period?.interval, isInexact);
  }

  #buildEarliestCondition(timestamp: Sql, interval: Sql | undefined, isInexact: boolean): Sql | undefined {
    const { dueColumn } = this.rule;
    if (!dueColumn) return undefined;
    const offset = interval ? this.#buildSignedIntervalSql(interval) : sql`interval '0'`;
    const isExact = isInexact ? sql`false` : sql`date_trunc('month', ${offset}) = interval '0'`;
    const earliest = buildAddIntervalSql(
      timestamp,
      sql`(- ${offset} - case when ${isExact} then interval '0' else ${MONTH_END_MARGIN} end)`,
    );
    return sql`${dueColumn.sql} >= ${dueColumn.buildIndexBoundSql(earliest, "earlier")}`;
  }

  /** A query for rows of the table, shaped so that it can use the table's indexes. */
  buildRowsSql({ columns, dueBy, dueSince, where, tail = sql`` }: RowQuery): Sql {
    const { table } = this.rule;
    const lowerBound = dueSince && this.buildLowerBoundCondition(dueSince);
    const tenants = this.#getIndexedTenantJoin();
    const buildSelectSql = (condition: Sql): Sql =>
      sql`select ${columns} from ${table.sql} where ${lowerBound ? joinConditions([lowerBound, condition]) : condition}`;
    if (this.rule.excludedKeys) {
      const conditions = [this.buildColumnBoundCondition(dueBy), this.#buildGuardedCondition(dueBy, where)];
      return sql`${buildSelectSql(joinConditions(conditions))} ${tail}`;
    }
    if (!tenants) return sql`${buildSelectSql(where)} ${tail}`;

    const tenantCondition = sql`${table.buildColumnSql(tenants.via)} = duesweep_tenant.duesweep_id`;
    const tenantPeriod = sql`duesweep_tenant.duesweep_period`;
    const indexBound = joinConditions([
      this.#buildIndexBoundCondition(dueBy, tenantPeriod),
      dueSince && this.#buildEarliestCondition(dueSince, tenantPeriod, false),
    ]);
    const tenantRows = sql`${buildSelectSql(joinConditions([tenantCondition, indexBound, where]))} ${tail}`;
    // The tenant's row has the period, so no row looks it up. The lookup stays as an argument that is never
    // evaluated: without its cost, the planner sorts all of a tenant's rows instead of reading the first by index.
    const lookup = this.rule.period?.interval as Sql;
    const rowsWithTenantPeriod = replaceFragment(
      tenantRows,
      lookup,
      sql`coalesce(${tenantPeriod}, ${lookup})`,
    );
    // `offset 0` keeps one index range per tenant, where the planner would read the whole table for a join.
    return sql`
      select duesweep_row.*
      from (select * from ${tenants.rows} where duesweep_period is not null offset 0) duesweep_tenant,
        lateral (${rowsWithTenantPeriod} offset 0) duesweep_row`;
  }

  /**
   * The value of `per.key`, for use within `buildRowsSql`. It is read from the tenant's row if possible, so that a
   * condition on it skips the tenant's whole index range instead of filtering each row.
   */
  buildGroupKeySql(key: Expression): Sql {
    const via = this.#getIndexedTenantJoin()?.via;
    return via && via === key.column ? sql`duesweep_tenant.duesweep_id` : key.sql;
  }

  /** An indexable upper bound on the rows that are due by `now`, which throws on no row. Undefined if there is none. */
  buildColumnBoundCondition(now: Sql): Sql | undefined {
    const { dueColumn, period } = this.rule;
    return dueColumn?.column && !period?.isFromData
      ? this.#buildIndexBoundCondition(now, period?.interval)
      : undefined;
  }

  /** Whether the row's key is one of `excludedKeys`. */
  buildExcludedCondition(): Sql {
    const { key, excludedKeys } = this.rule;
    if (!excludedKeys?.length) return sql`false`;
    return sql`(${key.text} collate "C" in (select json_array_elements_text(${json(excludedKeys)})))`;
  }

  /**
   * Under `excludedKeys`, evaluates `condition` only on other rows that match by `now`. The planner reorders the
   * operands of AND, but not the branches of CASE. `where` precedes a computed due time, which it may protect.
   */
  #buildGuardedCondition(now: Sql, condition: Sql): Sql {
    const { dueColumn, period, where, excludedKeys } = this.rule;
    if (!excludedKeys) return condition;
    const hasTimeCome = dueColumn && sql`(${this.buildDueAtSql(now)} <= ${now})`;
    const guards = dueColumn?.column && !period?.isFromData ? [hasTimeCome, where] : [where, hasTimeCome];
    const branches = guards.flatMap((guard) => (guard ? sql`when ${guard} is not true then false` : []));
    return sql`(case when ${this.buildExcludedCondition()} then false ${join(branches, " ")} else ${condition} end)`;
  }

  #buildKeyedCondition(now: Sql, condition: Sql | undefined): Sql {
    const dueCondition = joinConditions([
      this.#buildMatchCondition(now),
      this.buildUntilCondition(now),
      condition,
    ]);
    const guardedCondition = this.#buildGuardedCondition(now, dueCondition);
    return sql`(${guardedCondition} is true)`;
  }

  /** The tenant join, if an index on (`via`, `due`) lets `buildRowsSql` scan one range per tenant. */
  #getIndexedTenantJoin(): TenantJoin | undefined {
    const { table, dueColumn, period } = this.rule;
    // Citus rejects a lateral subquery with OFFSET across shards.
    if (table.distribution) return undefined;
    const isIndexed = table.indexes.some(
      ({ columns: [first, second] }) =>
        first === period?.tenantJoin?.via.name && second === dueColumn?.column?.name,
    );
    return isIndexed ? period?.tenantJoin : undefined;
  }

  #buildMatchCondition(now: Sql): Sql {
    const { dueColumn, where } = this.rule;
    return joinConditions([dueColumn && sql`${this.buildDueAtSql(now)} <= ${now}`, where]);
  }

  #buildSignedIntervalSql(interval: Sql): Sql {
    return this.rule.direction === "after" ? interval : sql`(- ${interval})`;
  }

  /** An indexable upper bound on the due values that can be due by `now`. */
  #buildIndexBoundCondition(now: Sql, interval: Sql | undefined): Sql | undefined {
    const { dueColumn } = this.rule;
    if (!dueColumn) return undefined;
    const latest = interval ? buildLatestStartSql(now, this.#buildSignedIntervalSql(interval)) : now;
    return sql`${dueColumn.sql} <= ${dueColumn.buildIndexBoundSql(latest, "later")}`;
  }

  #createMemoryLookup(subject: MemorySubject): MemoryLookup {
    const { rule, mark, rowVersion } = this;
    if ("operands" in subject) return { rule, ...subject.operands, isOnWorkerNode: false };
    const isOnWorkerNode = rule.table.distribution !== undefined;
    return { rule, key: rule.key.text, mark, rowVersion, isOnWorkerNode, keys: subject.keys };
  }
}

/**
 * An upper bound on the timestamps that are not after `end` once `offset` is added. Adding months clamps to the end of
 * the month, so from the 28th on the bound includes all the last days of the earlier month.
 */
function buildLatestStartSql(end: Sql, offset: Sql): Sql {
  const months = sql`date_trunc('month', ${offset})`;
  const utcTimestamp = sql`((${end} at time zone 'UTC') - (${offset} - ${months}))`;
  return sql`(case when ${months} <> interval '0' and date_part('day', ${utcTimestamp}) >= 28
      then date_trunc('month', ${utcTimestamp} - ${months}) + interval '1 month'
      else ${utcTimestamp} - ${months} end at time zone 'UTC')`;
}

export function joinConditions(conditions: (Sql | undefined)[]): Sql {
  const definedConditions = conditions.filter((condition) => condition !== undefined);
  return definedConditions.length === 0 ? sql`true` : sql`(${join(definedConditions, " and ")})`;
}
