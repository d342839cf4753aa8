import type { HandlerTransaction } from "../../database/handler-transaction.ts";
import { markPrepared, type Row, type Statement, sql, textArray } from "../../database/sql.ts";
import { Snooze } from "../../queue/attempt-result.ts";
import { getAuditWriter } from "../audit/audit-writer.ts";
import { buildLogPageSql } from "../pass-history.ts";
import {
  advanceProgress,
  buildAbandonProgressSql,
  buildDeleteProgressSql,
  buildSaveProgressSql,
  type Progress,
} from "./progress.ts";
import { encodeKeys, type RecordBatch, type RecordBatchResult } from "./record-batch.ts";
import { buildWriteLeftDueSql, isRemembered } from "./record-memory.ts";
import { buildInsertInterceptedSql } from "./record-outcomes.ts";
import type { CheckRow, LeftDueRow, UnfinishedRow } from "./record-statements.ts";
import type { LockResult } from "./record-transactions.ts";
import { RoundAudit } from "./round-audit.ts";

/** A locked record that is due. */
export interface DueRecord {
  row: CheckRow;
  progress: Progress;
  /** Whether `progress` has a row in `sweep_progress`. */
  isStarted: boolean;
}

/**
 * A round is one call of a handler or action, with its own transaction. A record takes one round, unless its
 * handler requests another by returning `again()` or `snooze()`.
 */
export interface Round {
  batch: RecordBatch;
  records: DueRecord[];
  /** Started records that the check found no longer due. */
  abandonedKeys: string[];
  /** Records whose `delete` or `update` a trigger suppressed. */
  interceptedKeys: Set<string>;
  /** On Citus, the records that the work has left due, which are still to be written to `sweep_memory`. */
  unstoredLeftDue?: LeftDueRow[];
  /** False under `transaction: false`. */
  holdsLock: boolean;
  /** The `again()` or `snooze()` that the handler returned, if any. */
  next: RecordBatchResult["next"];
  /** Undefined without `audit_for`. */
  audit: RoundAudit | undefined;
}

export type ActionRunner = (action: ActionRound) => Promise<unknown>;

/** What an `ActionRunner` works on. It may move records from `round` to a list of `batchResult`. */
export interface ActionRound {
  round: Round;
  transaction: HandlerTransaction;
  batchResult: RecordBatchResult;
  /** Runs the action's own `delete` or `update` on the records of `round`. Returns the affected rows' keys. */
  runStatement(round: Round): Promise<Set<string>>;
}

/**
 * Without a row lock, a row that was updated during the handler and is still due is ambiguous: its flag may have
 * been set again, or the handler may have left it due. It is rerun this many consecutive times before it counts as
 * left due.
 */
const MAX_RERUNS = 2;

// Returns a row if the transaction has written. A row lock alone takes only RowShareLock on its table.
const READ_WRITE_LOCK = markPrepared(sql`
  select from pg_locks where pid = pg_backend_pid() and locktype = 'relation' and mode like '%Exclusive%' limit 1`);

/** Selects the records to work on, and adds the other due records to `batchResult`. */
export function planRound(
  batch: RecordBatch,
  locked: LockResult,
  staleKeys: Set<string>,
  batchResult: RecordBatchResult,
): Round {
  const lockedKeys = new Set(locked.keys);
  const progressByKey = new Map(locked.progress.map((progress) => [progress.key, progress]));
  const { predicate } = batch.sweep;
  const memoryByKey = new Map(locked.memory.map((memory) => [memory.key, memory]));
  const hasMemory = (row: CheckRow): boolean => {
    const memory = memoryByKey.get(row.key);
    return memory !== undefined && isRemembered(predicate, memory, row);
  };
  const dueRows = (locked.rows as CheckRow[]).filter(
    (row) => row.isDue && !staleKeys.has(row.key) && !(predicate.rule.repeat && hasMemory(row)),
  );
  // A bulk handler has already run on this page, and each further rollback would repeat its external side effects
  // for the whole page. As single jobs, the other records run at most once more.
  const splitsPage = staleKeys.size > 0 && batch.size === "page" && batch.sweep.job !== undefined;
  const records: DueRecord[] = [];
  for (const row of dueRows) {
    const previous = progressByKey.get(row.key);
    if (hasMemory(row)) {
      batchResult.leftDue.push(row.key);
      if (batch.sweep.job?.transaction === false) batch.leftDueVersion = row.rowVersion;
    } else if (!lockedKeys.has(row.key) || splitsPage) batchResult.untouched.push(row.key);
    else if (previous) records.push({ row, progress: advanceProgress(previous, row), isStarted: true });
    else records.push({ row, progress: createProgress(batch, row), isStarted: false });
  }
  for (const { key } of dueRows) progressByKey.delete(key);
  const holdsLock = records.length === 0 || (batch.sweep.job?.transaction ?? true);
  const abandonedKeys = [...progressByKey.keys()];
  const audit = batch.sweep.entry.auditFor && new RoundAudit(batch.sweep, records);
  return { batch, records, abandonedKeys, interceptedKeys: new Set(), holdsLock, next: undefined, audit };
}

function createProgress({ sweep, attempt, rerunCount }: RecordBatch, row: CheckRow): Progress {
  const { key, mark, dueMark, rowVersion } = row;
  // A retry without stored progress was first attempted by version 0.1.0, which always derives `idempotencyKey`
  // from the mark.
  const isLegacyRetry =
    attempt.number > 1 && rerunCount === 0 && attempt.job.optionalFields?.progress === undefined;
  // Under a flag rule every occurrence has the same mark, but differs in its job ID or row version.
  const occurrenceId =
    sweep.predicate.isFlagRule && !isLegacyRetry ? `${attempt.job.id}/${rowVersion}` : mark;
  return { key, mark, dueMark, occurrenceId, rounds: 0 };
}

/** The statements whose results `classifyRecords` needs. They run in the round's transaction, after its work. */
export function buildInspectionStatements({ batch, records, next, holdsLock, audit }: Round): Statement[] {
  if (records.length === 0) return [];
  const statements = batch.sweep.statements[batch.size];
  const keys = encodeKeys(
    batch,
    records.map(({ row }) => row.key),
  );
  if (next)
    return [
      statements.readUnfinished(keys),
      ...(next instanceof Snooze && holdsLock ? [READ_WRITE_LOCK] : []),
    ];
  const writeMemory = statements.writeMemory(keys, encodeMarks(batch, records));
  return audit ? [writeMemory, statements.readUnfinished(keys)] : [writeMemory];
}

/** The `marks` parameter of `RecordStatements`. */
function encodeMarks({ size, pass }: RecordBatch, records: DueRecord[]): string {
  if (size === "single") return pass ?? (records[0] as DueRecord).row.mark;
  return JSON.stringify(Object.fromEntries(records.map(({ row }) => [row.key, pass ?? row.mark])));
}

/**
 * Whether `buildWriteStatements` is empty for every result, so that the inspection and the commit can share a
 * round trip.
 */
export function needsNoWrites(round: Round): boolean {
  const { batch, records, abandonedKeys, interceptedKeys, next } = round;
  const isFinalWithoutOutcomes =
    !next && abandonedKeys.length === 0 && interceptedKeys.size === 0 && !mayRerun(round);
  const isOnCitus = records.length > 0 && batch.sweep.predicate.rule.table.distribution !== undefined;
  return (
    batch.size === "single" && isFinalWithoutOutcomes && !records[0]?.isStarted && !round.audit && !isOnCitus
  );
}

/** Adds each record of `round` to one list of `batchResult`. Returns the progress of the unfinished records. */
export function classifyRecords(
  round: Round,
  [rows = [], extraRows]: Row[][],
  batchResult: RecordBatchResult,
): Progress[] {
  const { batch, records, interceptedKeys, holdsLock, next } = round;
  const rowsByKey = new Map(rows.map((row) => [row.key, row as unknown]));
  // `extraRows` is the result of `READ_WRITE_LOCK` under `next`, and otherwise of the audit's `readUnfinished`.
  const committedRoundCount = extraRows?.length === 0 ? 0 : 1;
  round.audit?.setRemainingRows(next ? rows : (extraRows ?? []));
  if (!next && batch.sweep.predicate.rule.table.distribution)
    round.unstoredLeftDue = rows as unknown as LeftDueRow[];
  const unfinished: Progress[] = [];
  for (const { row, progress } of records) {
    const { key } = row;
    if (next) {
      const current = rowsByKey.get(key) as UnfinishedRow | undefined;
      // Without a lock, another transaction may have made the rule false. The next round's check reports that.
      if (current && (current.isUnfinished || !holdsLock)) {
        batchResult.unfinished.push(key);
        unfinished.push({
          ...advanceProgress(progress, current),
          rounds: progress.rounds + committedRoundCount,
        });
      } else batchResult.handled.push(key);
      continue;
    }
    const leftDue = rowsByKey.get(key) as LeftDueRow | undefined;
    if (leftDue && mayRerun(round) && leftDue.rowVersion !== row.rowVersion) batchResult.rewritten.push(key);
    else if (leftDue) {
      batchResult.leftDue.push(key);
      batch.leftDueVersion = leftDue.rowVersion;
    } else if (interceptedKeys.has(key))
      batchResult.outcomes.push({ key, outcome: "intercepted", rounds: null });
    else batchResult.handled.push(key);
  }
  if (unfinished.length > 0) batchResult.next = next;
  return unfinished;
}

/**
 * The writes to duesweep's tables that commit with `round`, after `classifyRecords`. Their result rows are the
 * `partial` outcomes.
 */
export function buildWriteStatements(
  round: Round,
  batchResult: RecordBatchResult,
  unfinished: Progress[],
): Statement[] {
  const { batch, records, abandonedKeys } = round;
  const { schema, name } = batch.sweep.predicate.rule;
  const jobId = batch.size === "single" ? batch.attempt.job.id : undefined;
  const unfinishedKeys = new Set(batchResult.unfinished);
  const finishedKeys = records
    .filter(({ row, isStarted }) => isStarted && !unfinishedKeys.has(row.key))
    .map(({ row }) => row.key);
  const interceptedKeys = batchResult.outcomes.map(({ key }) => key);
  const abandoned = abandonedKeys.map((key) => ({ key, jobId }));
  const { handled, rewritten } = batchResult;

  const writes = [];
  if (round.unstoredLeftDue?.length)
    writes.push(buildWriteLeftDueSql(batch.sweep.predicate.rule, round.unstoredLeftDue));
  if (abandoned.length > 0)
    writes.push(buildAbandonProgressSql(schema, name, abandoned, getAuditWriter(batch.sweep)));
  if (finishedKeys.length > 0) writes.push(buildDeleteProgressSql(schema, name, finishedKeys));
  if (unfinished.length > 0) writes.push(buildSaveProgressSql(schema, name, unfinished));
  if (interceptedKeys.length > 0)
    writes.push(buildInsertInterceptedSql(schema, name, interceptedKeys, jobId));
  if (batch.size === "page" && handled.length > 0) writes.push(buildLogPageSql(schema, name, handled));
  if (rewritten.length > 0)
    writes.push(
      sql`delete from ${schema}.sweep_memory where sweep = ${name} and key = any(${textArray(rewritten)})`,
    );
  if (round.audit) writes.push(...round.audit.buildWrites(batchResult, round.interceptedKeys));
  return writes.map(markPrepared);
}

function mayRerun({ batch, holdsLock }: Round): boolean {
  return !holdsLock && batch.sweep.predicate.isFlagRule && batch.rerunCount < MAX_RERUNS;
}
