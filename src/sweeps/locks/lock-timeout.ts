import { randomInt } from "node:crypto";
import { markPropagated } from "../../database/citus.ts";
import { getSqlState, LOCK_NOT_AVAILABLE, listErrorAndCause } from "../../database/errors.ts";
import type { Pool } from "../../database/pool.ts";
import { literal, markPrepared, raw, type Sql, type Statement, sql } from "../../database/sql.ts";

/** How long a statement of duesweep's waits for a lock on one of the application's tables. */
export const LOCK_TIMEOUT_MS = 100;
/** The delay before a retry, if the lock that caused a timeout was not found. It has usually been released. */
export const LOCK_RETRY_DELAY_MS = 250;
export const SET_LOCK_TIMEOUT: Sql = sql`set_config('lock_timeout', ${literal(String(LOCK_TIMEOUT_MS))}, true)`;

/**
 * A tag is a shared advisory lock that excludes nothing. It identifies a transaction in `pg_locks`, which works for
 * every role and behind a pooler. This is the first key of every tag.
 */
export const TAG_CLASS_ID: Sql = raw("1685415283");
/** The tag of record transactions, in all processes. */
export const RECORD_TAG = 0;
/** The tag of this process's scans. */
export const SCAN_TAG: number = randomInt(1, 2 ** 31);

export function buildTagSql(tag: number): Sql {
  return sql`pg_try_advisory_xact_lock_shared(${TAG_CLASS_ID}, ${raw(String(tag))})`;
}

/**
 * Precedes each statement that reads the application's tables outside a record's transaction. It also turns off JIT
 * compilation, which takes longer than evaluating a predicate on any page.
 */
export const CONFIGURE_SCAN: Sql = markPropagated(
  markPrepared(sql`select set_config('jit', 'off', true), ${SET_LOCK_TIMEOUT}, ${buildTagSql(SCAN_TAG)}`),
);

/** Runs each statement in a transaction of its own, after `CONFIGURE_SCAN`. */
export function createScanSession(pool: Pool): Pick<Pool, "query"> {
  return {
    query: async <Result>(statement: Statement) =>
      (await pool.runInTransaction<[unknown, Result[]]>([CONFIGURE_SCAN, statement]))[1],
  };
}

/** Whether `error` or its direct cause is a `lock_timeout` or a failed NOWAIT. */
export function isLockTimeout(error: unknown): boolean {
  return listErrorAndCause(error).some((candidate) => getSqlState(candidate) === LOCK_NOT_AVAILABLE);
}
