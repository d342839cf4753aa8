import { identifier, json, type QueryExecutor, type Sql, sql, textArray } from "../../database/sql.ts";
import type { CompiledSweep } from "../compiled-sweep.ts";
import { splitTableName } from "../rule/catalog.ts";
import type { SweptTable } from "../rule/record-key.ts";
import type { Rule } from "../rule/rule.ts";
import { RECORD_TAG, TAG_CLASS_ID } from "./lock-timeout.ts";

/** A lock of another transaction that a sweep cannot acquire. The fields are SQL column aliases. */
export interface LockConflict {
  kind: "table" | "row";
  /** Null if PostgreSQL does not show it, as for an insert that waits on a unique index. */
  table: string | null;
  /** The mode of a table lock, as in `pg_locks`. */
  mode: string | null;
  /** Null for a prepared transaction, and if it is unknown. */
  pid: number | null;
  application: string | null;
  /** The blocking transaction's `virtualtransaction` in `pg_locks`. Null if it is unknown. */
  transactionId: string | null;
}

/** The table lock modes that conflict with a read, a row lock or a write. */
export const STRONG_MODES: Sql = sql`('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')`;

/** One snapshot of `pg_locks`, without relations of other databases, whose OIDs mean something else here. */
export const LOCKS_CTE: Sql = sql`locks as materialized (
  select * from pg_locks where locktype <> 'relation'
    or database = (select oid from pg_database where datname = current_database()))`;

/** The columns that identify the transaction of `blocker`, a row of `pg_locks`. */
export const BLOCKER_COLUMNS: Sql = sql`blocker.pid, blocker.virtualtransaction as "transactionId",
  (select nullif(application_name, '') from pg_stat_get_activity(coalesce(blocker.pid, 0))) as application`;

/** Whether the backend `pid` has the tag `tag` in `LOCKS_CTE`. */
export function buildHasTagCondition(pid: Sql, tag: number): Sql {
  return sql`exists (select from locks tag
    where tag.locktype = 'advisory' and tag.classid = ${TAG_CLASS_ID} and tag.objid = ${tag}::oid and tag.pid = ${pid})`;
}

/** A noun phrase for messages. */
export function formatLockConflict({ kind, table, mode, pid, application }: LockConflict): string {
  const tableText = table === null ? "a table" : `the table ${table}`;
  const target = kind === "table" ? `${tableText} (${mode})` : `a row of ${tableText}`;
  const blocker = pid === null ? "another transaction" : `backend pid ${pid}`;
  return `a lock on ${target}, blocked by ${blocker}${application ? ` (${application})` : ""}`;
}

/**
 * Finds the table lock that is most likely to block a sweep, since a lock timeout does not name its table. A lock
 * that is only requested counts too: later requests queue behind it. `isRelated` is true for the swept table, its
 * partitions, the tables that reference it and those that the rule names. Any other may be read by a function.
 */
export async function findTableLock(
  session: QueryExecutor,
  { sweep, work }: Pick<Rule, "sweep" | "work">,
): Promise<(LockConflict & { isRelated: boolean }) | undefined> {
  const tableName = identifier(...splitTableName(sweep.table).slice(-2)).text;
  const ruleWords = listStrings([sweep, work]).flatMap((text) => text.match(/[\p{L}\d_$]+/gu) ?? []);
  const [conflict] = await session.query<LockConflict & { isRelated: boolean }>(sql`
    with recursive ${LOCKS_CTE}, written (oid) as (
      select to_regclass(${tableName})::oid
      union
      select child from written join (
        select inhparent, inhrelid from pg_inherits
        union all select indrelid, indexrelid from pg_index
        union all select confrelid, conrelid from pg_constraint where contype = 'f' and ${work.kind === "delete"}
      ) edge (parent, child) on parent = written.oid)
    select 'table' as kind, relation::regclass::text as table, mode, ${BLOCKER_COLUMNS},
      mode = 'AccessExclusiveLock' and lower(relname) = any(${textArray(ruleWords.map((word) => word.toLowerCase()))})
        or relation in (select oid from written) and (${work.kind !== "job"} or mode like '%ExclusiveLock')
        as "isRelated"
    from locks blocker join pg_class on pg_class.oid = relation
    where locktype = 'relation' and mode in ${STRONG_MODES} and relpersistence <> 't'
    order by "isRelated" desc, relation = to_regclass(${tableName}) desc, mode = 'AccessExclusiveLock' desc, granted desc
    limit 1`);
  return conflict;
}

function listStrings(value: unknown): string[] {
  if (typeof value === "string") return [value];
  return typeof value === "object" && value !== null ? Object.values(value).flatMap(listStrings) : [];
}

/**
 * The conflict of each of `keys` whose row is locked. A row's `xmax` names its blocker, unless that is a
 * subtransaction or a multixact. The oldest transaction that has written or locked rows of the table is then assumed.
 */
export async function findRowLocks(
  session: QueryExecutor,
  { predicate }: CompiledSweep,
  keys: string[],
): Promise<Map<string, LockConflict>> {
  const { table, key } = predicate.rule;
  if (table.distribution) return findWorkerRowLocks(session, predicate.rule, keys);
  const keyedRows = sql`${table.sql} where ${key.buildInCondition(json(keys))}`;
  const groups = await session.query<LockConflict & { keys: string[] }>(sql`
    with ${LOCKS_CTE}, locked as (
      select json_agg(key) as keys, locker, relation from (
        select ${key.text} as key, ${table.buildColumnSql({ name: "xmax" })} as locker, ${table.buildColumnSql({ name: "tableoid" })} as relation
        from ${keyedRows}) existing
      where key not in (select ${key.text} from ${keyedRows} for update skip locked) group by locker, relation)
    select keys, 'row' as kind, ${table.oid}::oid::regclass::text as table, null as mode, ${BLOCKER_COLUMNS}
    from locked left join lateral (
      select own.* from locks own join locks used using (virtualtransaction)
      where own.locktype = 'transactionid' and own.granted and own.pid is distinct from pg_backend_pid()
        and used.relation = locked.relation and used.mode <> 'AccessShareLock'
      order by own.transactionid = locker desc, ${buildHasTagCondition(sql`own.pid`, RECORD_TAG)}, age(own.transactionid) desc
      limit 1) blocker on true`);
  return new Map(
    groups.flatMap(({ keys: lockedKeys, ...conflict }) => lockedKeys.map((text) => [text, conflict])),
  );
}

/** `findRowLocks` on Citus. The coordinator does not know the blocking transaction. */
async function findWorkerRowLocks(
  session: QueryExecutor,
  { table, key }: SweptTable,
  keys: string[],
): Promise<Map<string, LockConflict>> {
  const tableName = table.schema === "public" ? table.name : `${table.schema}.${table.name}`;
  const conflict: LockConflict = {
    kind: "row",
    table: tableName,
    mode: null,
    pid: null,
    application: null,
    transactionId: null,
  };
  const conflicts = new Map<string, LockConflict>();
  for (const group of key.groupByDistributionValue(keys)) {
    const shardCondition = key.buildShardCondition(sql`${key.getDistributionValue(group[0] as string)}`);
    const keyedRows = sql`select ${key.text} as key from ${table.sql} where ${shardCondition} and ${key.buildInCondition(json(group))}`;
    const rows = await session.query<{ key: string }>(sql`
      select key from (${keyedRows}) existing where key not in (${keyedRows} for update skip locked)`);
    for (const row of rows) conflicts.set(row.key, conflict);
  }
  return conflicts;
}

/** Whether the lock of `conflict`, a relation with the columns of `LockConflict`, is still in `LOCKS_CTE`. */
export const IS_CONFLICT_CURRENT: Sql = sql`exists (
  select from locks where virtualtransaction = conflict."transactionId"
    and (conflict.kind = 'row' or locks.mode = conflict.mode and relation::regclass::text = conflict.table))`;

/** Those of `conflicts` whose lock is still held or requested. */
export async function filterCurrentConflicts(
  session: QueryExecutor,
  conflicts: LockConflict[],
): Promise<Set<LockConflict>> {
  if (conflicts.length === 0) return new Set();
  const rows = await session.query<{ index: number }>(sql`
    with ${LOCKS_CTE}
    select index from json_to_recordset(${json(conflicts.map((conflict, index) => ({ ...conflict, index })))})
      as conflict (index integer, kind text, "table" text, mode text, "transactionId" text)
    where ${IS_CONFLICT_CURRENT}`);
  return new Set(rows.map(({ index }) => conflicts[index] as LockConflict));
}
