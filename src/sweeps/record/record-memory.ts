import { json, literal, type Sql, sql } from "../../database/sql.ts";
import { isSameMark } from "../rule/mark.ts";
import { buildMemoryRowsSql, buildStoredPassCondition } from "../rule/memory-condition.ts";
import type { CompiledRule, DuePredicate } from "../rule/predicate.ts";

/** A row of `sweep_memory`. A record's transaction reads it apart from the swept row, and compares them here. */
export interface Memory {
  key: string;
  mark: string;
  /** Under a flag rule, the row version that was left due. Null stands for every version. */
  rowVersion: string | null;
}

/** A query for the `Memory` columns of each record that may be processed or left due. */
export function buildReadMemorySql(rule: CompiledRule, buildKeyCondition: (key: Sql) => Sql, pass: Sql): Sql {
  const conditions = { once: sql`true`, every_pass: buildStoredPassCondition(pass) };
  return sql`
    select duesweep_key as key, duesweep_mark::text as mark, left_due_xmin::text as "rowVersion"
    ${buildMemoryRowsSql(rule)} and ${buildKeyCondition(sql`duesweep_key`)}
      and ${rule.repeat ? conditions[rule.repeat] : sql`duesweep_left_due`}`;
}

/** Whether `memory` is about the row's current occurrence: under `repeat` it is processed, and otherwise left due. */
export function isRemembered(
  { rule, isFlagRule }: DuePredicate,
  memory: Memory,
  row: Omit<Memory, "key">,
): boolean {
  if (rule.repeat === "every_pass") return true;
  const isSameVersion = !isFlagRule || memory.rowVersion === null || memory.rowVersion === row.rowVersion;
  return isSameVersion && isSameMark(memory.mark, row.mark);
}

/** A call that stores a record as left due, and returns its key. */
export function buildRememberLeftDueSql(
  { schema, name }: CompiledRule,
  { key, mark, rowVersion }: Record<keyof Memory, Sql>,
): Sql {
  return sql`${schema}.remember_left_due(${literal(name)}, ${key}, ${mark}, ${rowVersion})`;
}

/** Stores `records` as left due. Returns no row. */
export function buildWriteLeftDueSql(rule: CompiledRule, records: Memory[]): Sql {
  return sql`
    select from json_to_recordset(${json(records)}) as input (key text, mark numeric, "rowVersion" bigint)
    where ${buildRememberLeftDueSql(rule, { key: sql`key`, mark: sql`mark`, rowVersion: sql`"rowVersion"` })} is null`;
}
