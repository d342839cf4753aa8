import { COORDINATOR_NOW, markPropagated } from "../../database/citus.ts";
import {
  BACKEND_COLUMNS,
  type BackendTransactionId,
  getIdleTimeoutMs,
} from "../../database/handler-transaction.ts";
import { join, literal, markPrepared, NOW, raw, type Sql, type Statement, sql } from "../../database/sql.ts";
import { getDefaultParser } from "../../database/type-parsers.ts";
import { buildTagSql, RECORD_TAG, SET_LOCK_TIMEOUT } from "../locks/lock-timeout.ts";
import { buildPlacementSql } from "../rule/distribution.ts";
import type { DuePredicate } from "../rule/predicate.ts";
import type { RowMapper } from "../rule/row-mapper.ts";
import { SERVER_START } from "./group-commit.ts";
import { type Marks, PROGRESS_COLUMNS, type Progress } from "./progress.ts";
import { buildReadMemorySql, buildRememberLeftDueSql, type Memory } from "./record-memory.ts";

type StatementFactory = (...values: (string | null)[]) => Statement;

/**
 * The statements of a record's transaction, built once for each sweep. For a single record, `keys` and `marks` are its
 * key and its mark. For a page, they are a JSON array and a JSON object from key to mark.
 *
 * A statement reads either the swept table or duesweep's tables, because Citus runs the former on a worker node.
 * On Citus, all of `keys` must have one distribution value, except in `recheck`.
 */
export interface RecordStatements {
  /** (keys) Precedes `lock`, which acquires its table locks before it is executed. Returns one `PlacementRow`. */
  configure: StatementFactory;
  /** (keys) Locks the rows with SKIP LOCKED. Returns one `LockRow`. */
  lock: StatementFactory;
  /**
   * (keys, pass) Returns one `StateRow`. It must follow `lock`, because the row lock's previous holder may commit
   * progress and memory until then.
   */
  readState: StatementFactory;
  /**
   * (keys) Evaluates the rule. Returns a `CheckRow` for each row that exists. Disables `lock_timeout`, except in an
   * action's page.
   */
  check: StatementFactory;
  /**
   * (keys, pass) `lock` and `check` in one statement, followed by `readState`. It returns no `CheckRow` for a row that
   * is locked. Undefined for a page, and where the two statements could have another result.
   */
  lockAndCheck: ((keys: string, pass: string | null) => Statement[]) | undefined;
  /** On Citus, what `check` cannot do on a worker node. Otherwise empty. */
  afterCheck: Statement[];
  /** (keys) Returns one `PlacementRow`. Undefined unless Citus can move the rows to another node. */
  readPlacement: StatementFactory | undefined;
  /**
   * (keys, checkTimes) Returns the keys for which the rule is true. `checkTimes` is a JSON object from key to
   * timestamp.
   */
  recheck: StatementFactory;
  /**
   * (keys, marks) Ends the last round. Writes `sweep_memory`, and returns a `LeftDueRow` for each key left due. On
   * Citus the caller must store those rows, since the worker node that finds them cannot.
   */
  writeMemory: StatementFactory;
  /** (keys) Ends a round that requested another. Returns an `UnfinishedRow` for each row that exists. */
  readUnfinished: StatementFactory;
  /** Undefined for a job. */
  action: ActionStatements | undefined;
}

export interface ActionStatements {
  /** (keys) Runs the action, and returns the number of affected rows as `count`. Not for a table with rules. */
  runAndCount: StatementFactory;
  /** (keys) Runs the action, and returns the affected rows' keys as `keys`. On a table with rules, returns no row. */
  runAndListKeys: StatementFactory;
  /**
   * (keys) Of rows that the action did not affect, returns the keys of those that still exist. A trigger that
   * sets `due` to null has finished its record, so that one is left out.
   */
  findIntercepted: StatementFactory;
}

export interface PlacementRow {
  /** See `buildPlacementSql`. */
  placement?: string | null | undefined;
}

export interface LockRow {
  lockedKeys: string[];
}

export interface StateRow extends BackendTransactionId {
  isRuleActive: boolean;
  /** The database time at which the transaction checks the rule. Null if the rule needs no re-check. */
  checkedAt: string | null;
  serverStart: string;
  /** These two are null instead of empty. */
  progress: Progress[] | null;
  memory: Memory[] | null;
}

export interface CheckRow {
  key: string;
  /** Whether the rule is true, regardless of `sweep_memory`. */
  isDue: boolean;
  mark: string;
  dueMark: string;
  rowVersion: string | null;
  /** In epoch seconds. */
  dueAt: number;
  [column: string]: unknown;
}

export type LeftDueRow = Memory;

export interface UnfinishedRow extends Marks {
  key: string;
  isUnfinished: boolean;
}

export interface RecordStatementOptions {
  predicate: DuePredicate;
  fingerprint: string;
  rowMapper: RowMapper;
  /** A `delete` or `update` statement without its `where` clause. */
  action: Sql | undefined;
  timeoutMs: number;
  /** False under `transaction: false`. */
  holdsLock: boolean;
}

const DISABLE_LOCK_TIMEOUT = sql`set_config('lock_timeout', '0', true)`;
const CONFIGURE_COLUMNS = sql`${SET_LOCK_TIMEOUT}, ${buildTagSql(RECORD_TAG)}`;
const CONFIGURE_LOCKING = markPropagated(markPrepared(sql`select ${CONFIGURE_COLUMNS}`));

/** Whether `fingerprint` is the active rule of the sweep `name`, on which all running processes agree. */
export function buildRuleActiveCondition(schema: Sql, name: string, fingerprint: string): Sql {
  return sql`exists (
    select from ${schema}.sweeps where name = ${literal(name)} and in_force and fingerprint = ${literal(fingerprint)})`;
}

export function buildRecordStatements(
  options: RecordStatementOptions,
  size: "single" | "page",
): RecordStatements {
  const { predicate, rowMapper, action } = options;
  const { rule } = predicate;
  const { schema, name, table, key, repeat } = rule;
  const isCitusTable = table.distribution !== undefined;
  const anyShardKeyCondition =
    size === "single" ? key.buildEqualsCondition(raw("$1")) : key.buildInCondition(raw("$1::json"));
  /** Builds a statement with `parameterCount` parameters of the caller. On Citus, another one selects the shard. */
  const createKeyedFactory = (
    parameterCount: number,
    buildSql: (keyCondition: Sql) => Sql,
    selectParser?: Statement["selectParser"],
  ): StatementFactory => {
    if (!key.distributionColumn) return createStatementFactory(buildSql(anyShardKeyCondition), selectParser);
    const shardCondition = key.buildShardCondition(raw(`$${parameterCount + 1}`));
    const factory = createStatementFactory(
      buildSql(sql`${shardCondition} and ${anyShardKeyCondition}`),
      selectParser,
    );
    return (...values) => factory(...values, getDistributionValue(values[0] as string));
  };
  const getDistributionValue = (keys: string): string | null =>
    key.getDistributionValue(size === "single" ? keys : JSON.parse(keys)[0]);
  const createPlacementFactory = (buildSql: (placement: Sql) => Sql): StatementFactory | undefined => {
    const placement = buildPlacementSql(
      table,
      key.distributionColumn && raw(`$1::${key.distributionColumn.type}`),
    );
    const factory = placement && createStatementFactory(buildSql(sql`${placement} as placement`));
    return (
      factory &&
      ((keys) => (key.distributionColumn ? factory(getDistributionValue(keys as string)) : factory()))
    );
  };

  const clock = isCitusTable ? COORDINATOR_NOW : NOW;
  // A page reads the clock once, not for each row.
  const now = size === "single" ? clock : sql`(select ${clock})`;
  const idleTimeoutMs = literal(String(getIdleTimeoutMs(options.timeoutMs)));
  const markColumns = sql`${predicate.mark} as mark, ${predicate.dueMark} as "dueMark"`;
  // From the check on, `LockMonitor` decides how long the transaction may wait.
  const disablesLockTimeout = !(action && size === "page");
  const checkColumns = [
    sql`${key.text} as key`,
    sql`${predicate.buildRuleCondition(now)} as "isDue"`,
    markColumns,
    sql`${predicate.rowVersion} as "rowVersion"`,
    sql`date_part('epoch', ${predicate.buildDueAtSql(now)}) as "dueAt"`,
    ...rowMapper.columns,
  ];
  const createCheckFactory = (extraColumns: Sql[], lockingClause: Sql): StatementFactory =>
    createKeyedFactory(
      1,
      (keyCondition) => sql`
        select ${join([...checkColumns, ...extraColumns], ", ")} from ${table.sql} where ${keyCondition} ${lockingClause}`,
      (type, column) =>
        column.startsWith("column_") ? rowMapper.selectParser(type) : getDefaultParser(type),
    );

  const progressRows = sql`${schema}.sweep_progress where sweep = ${literal(name)}`;
  // For a page, the EXISTS avoids one index probe per key if the sweep has no row in the table.
  const buildStoredKeyCondition = (column: Sql, rows: Sql): Sql =>
    size === "single"
      ? sql`${column} = $1`
      : sql`exists (select from ${rows}) and ${column} = any(array(select json_array_elements_text($1::json)))`;
  const memory = buildReadMemorySql(
    rule,
    (column) => buildStoredKeyCondition(column, sql`${schema}.sweep_memory where sweep = ${literal(name)}`),
    raw("$2::numeric"),
  );
  const progress = sql`
    select ${PROGRESS_COLUMNS} from ${progressRows} and ${buildStoredKeyCondition(sql`key`, progressRows)}`;
  // Most records have no stored row, for which a scalar subquery evaluates nothing.
  const buildJsonRowsSql = (query: Sql): Sql =>
    sql`(select ${size === "single" ? sql`json_build_array` : sql`json_agg`}(stored) from (${query}) stored)`;
  const createStateFactory = (lastCondition: Sql): StatementFactory =>
    createStatementFactory(sql`
      select ${BACKEND_COLUMNS}, ${SERVER_START} as "serverStart",
        ${rule.readsOtherRows ? sql`to_json(${NOW})` : sql`null`} as "checkedAt",
        ${buildRuleActiveCondition(schema, name, options.fingerprint)} as "isRuleActive",
        ${buildJsonRowsSql(progress)} as progress, ${buildJsonRowsSql(memory)} as memory,
        -- Gives the parameter its type if the rule does not reference it.
        $2::numeric as pass
      where set_config('idle_in_transaction_session_timeout', ${idleTimeoutMs}, true) is not null
        and set_config('synchronous_commit', 'off', true) is not null and ${lastCondition}`);
  // If the row changed after the statement's snapshot, FOR UPDATE reads its latest version, but all other rows from
  // that snapshot. SKIP LOCKED would also hide a child table's row that has the same key.
  const canCheckWhileLocking =
    size === "single" && !rule.readsOtherRows && !isCitusTable && !table.hasChildTables;
  const createLockAndCheckFactory = (): RecordStatements["lockAndCheck"] => {
    const checkWhileLocking = createCheckFactory([], sql`for update skip locked`);
    const readStateAfterCheck = createStateFactory(sql`${DISABLE_LOCK_TIMEOUT} is not null`);
    return (keys, pass) => [checkWhileLocking(keys), readStateAfterCheck(keys, pass)];
  };

  const leftDue = {
    key: key.text,
    mark: size === "single" ? sql`$2::numeric` : sql`($2::jsonb ->> ${key.text})::numeric`,
    // No other transaction can set the flag of a locked row again, so the record is left due in every row version.
    rowVersion: options.holdsLock ? sql`null::bigint` : predicate.rowVersion,
  };
  // A sequential scan evaluates the cheapest condition first, and the rule may throw on other rows. The second
  // argument of COALESCE is never evaluated, but makes the planner's cost exceed that of `keyCondition`.
  const addCondition = (keyCondition: Sql, condition: Sql): Sql =>
    sql`${keyCondition} and coalesce(${condition}, ${anyShardKeyCondition})`;
  // Citus rejects most rules in the condition of a write. There, the rows have always been locked and checked.
  const buildActionSql = (keyCondition: Sql): Sql =>
    sql`${action} where ${predicate.mayUseCitus ? keyCondition : addCondition(keyCondition, predicate.buildRuleCondition(now))}`;
  const keyAliases = key.columnRefs.map((_, index) => raw(`key_${index}`));
  const configureOnCitus = createPlacementFactory(
    (placement) => sql`select ${CONFIGURE_COLUMNS}, ${placement}`,
  );

  return {
    configure: configureOnCitus
      ? (keys) => ({ ...configureOnCitus(keys), settingsAccess: "propagate" })
      : () => CONFIGURE_LOCKING,
    lock: createKeyedFactory(
      1,
      (keyCondition) => sql`
        select to_json(array(select ${key.text} from ${table.sql} where ${keyCondition} for update skip locked))
          as "lockedKeys"`,
    ),
    readState: createStateFactory(sql`true`),
    recheck: createStatementFactory(sql`
      select ${key.text} as key from ${table.sql}
      where ${addCondition(anyShardKeyCondition, predicate.buildRuleCondition(sql`(($2::jsonb ->> ${key.text})::timestamptz)`))}
        -- Gives the parameter its type if the rule does not reference it.
        and $2::jsonb is not null`),
    check: createCheckFactory(
      // A subquery, so that a page runs it once.
      disablesLockTimeout && !isCitusTable ? [sql`(select ${DISABLE_LOCK_TIMEOUT}) as "lockTimeout"`] : [],
      sql``,
    ),
    lockAndCheck: canCheckWhileLocking ? createLockAndCheckFactory() : undefined,
    afterCheck:
      disablesLockTimeout && isCitusTable ? [markPrepared(sql`select ${DISABLE_LOCK_TIMEOUT}`)] : [],
    readPlacement: createPlacementFactory((placement) => sql`select ${placement}`),
    // Under `repeat` no record is left due, so that query only calls the function and returns no row.
    writeMemory: repeat
      ? createStatementFactory(sql`
          select key from ${size === "single" ? sql`(select $1::text, $2::text)` : sql`jsonb_each_text($2::jsonb)`} input (key, value)
          where $1::text is not null and ${schema}.remember(${literal(name)}, key, value::numeric, false) is null`)
      : createKeyedFactory(
          2,
          (keyCondition) => sql`
            select ${isCitusTable ? leftDue.key : buildRememberLeftDueSql(rule, leftDue)} as key,
              ${leftDue.mark} as mark, ${leftDue.rowVersion} as "rowVersion"
            from ${table.sql}
            where ${addCondition(keyCondition, sql`${predicate.buildRuleCondition(now)} and ${predicate.buildHasMarkCondition(leftDue.mark)} is true`)}`,
        ),
    readUnfinished: createKeyedFactory(
      1,
      (keyCondition) => sql`
        select ${key.text} as key, ${markColumns}, ${predicate.buildUnfinishedCondition(now)} as "isUnfinished"
        from ${table.sql} where ${keyCondition}`,
    ),
    action: action && {
      runAndCount: createKeyedFactory(
        1,
        (keyCondition) => sql`
          with affected as (${buildActionSql(keyCondition)} returning 1) select count(*)::integer as count from affected`,
      ),
      // PostgreSQL rejects most rules in a WITH query, and an INSTEAD rule rejects or redefines RETURNING. Citus
      // rejects the functions of `key.text` in RETURNING.
      runAndListKeys: createKeyedFactory(1, (keyCondition) =>
        table.hasRules
          ? buildActionSql(keyCondition)
          : sql`
            with affected (${join(keyAliases, ", ")}) as (${buildActionSql(keyCondition)} returning ${join(key.columnRefs, ", ")})
            select json_agg(${key.buildTextSql(keyAliases)}) as keys from affected`,
      ),
      findIntercepted: createKeyedFactory(
        1,
        (keyCondition) => sql`
          select ${key.text} as key from ${table.sql} where ${keyCondition} and ${predicate.dueMark} is not null`,
      ),
    },
  };
}

function createStatementFactory({ text }: Sql, selectParser?: Statement["selectParser"]): StatementFactory {
  return (...values) => ({ text, values, shouldPrepare: true, selectParser });
}
