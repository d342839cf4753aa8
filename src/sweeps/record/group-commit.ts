import type { Database } from "../../database/database.ts";
import { json, markPrepared, NOW, type Sql, sql } from "../../database/sql.ts";
import { Batcher, type BatchRequest } from "../../util/batcher.ts";
import { waitWithTimeout } from "../../util/timeout.ts";

/** Records that were committed with `synchronous_commit = off`. `#flush` reads these fields by name in SQL. */
export interface PendingCommit {
  sweep: string;
  /** The value of `GroupCommitter.serverEpoch` before their transaction began. */
  serverEpoch: string | undefined;
  /** The value of `SERVER_START` in their transaction. */
  serverStart: string | undefined;
  handled: number;
  skipped: number;
}

const FLUSH_DELAY_MS = { perCommit: 2, max: 50 };
const MAX_BATCH_SIZE = 100_000;

/**
 * Changes when another postmaster takes over, and when crash recovery resets the statistics. It detects a restart
 * or failover where unlogged tables, and so `server_run`, survive one, as on Aurora.
 */
export const SERVER_START: Sql = sql`encode(
  timestamptz_send(pg_postmaster_start_time())
    || coalesce(timestamptz_send(pg_stat_get_bgwriter_stat_reset_time()), ''), 'hex')`;

/**
 * Makes many asynchronous commits durable with one WAL flush. A crash may undo the last few transactions, each
 * atomically. Their records are then still due, and none has been reported as handled.
 */
export class GroupCommitter {
  /** The last `server_run.id` that was read. It changes with each crash or failover of the server. */
  serverEpoch: string | undefined;
  readonly #database: Database;
  readonly #batcher = new Batcher<PendingCommit, boolean>(
    (requests) => this.#flush(requests),
    MAX_BATCH_SIZE,
  );
  #openTransactionCount = 0;
  #onLastTransactionEnded: (() => void) | undefined;

  constructor(database: Database) {
    this.#database = database;
  }

  /** Until `endTransaction`, a flush may wait for this transaction's commit. */
  beginTransaction(): void {
    this.#openTransactionCount++;
  }

  endTransaction(): void {
    if (--this.#openTransactionCount === 0) this.#onLastTransactionEnded?.();
  }

  /** Adds `commit` to `sweep_tallies`. Resolves to false if the server restarted, and so may have lost it. */
  confirmDurable(commit: PendingCommit): Promise<boolean> {
    return this.#batcher.add(commit);
  }

  // The synchronous commit of the `sweep_tallies` write also flushes every earlier commit in the WAL.
  async #flush(requests: BatchRequest<PendingCommit, boolean>[]): Promise<void> {
    const { schema, connectionName, workerPool } = this.#database;
    const [, epochRows] = await workerPool.runInTransaction([
      markPrepared(sql`insert into ${schema}.server_run default values on conflict do nothing`),
      markPrepared(sql`
        with counted as (
          insert into ${schema}.sweep_tallies as tally (sweep, hour, counted_by, handled, skipped)
          select sweep, date_trunc('hour', ${NOW}, 'UTC'), ${connectionName}, handled, skipped
          from json_to_recordset(${json(sumCommits(requests))})
            as commit (sweep text, "serverEpoch" uuid, "serverStart" text, handled bigint, skipped bigint)
          where "serverEpoch" = (select id from ${schema}.server_run) and "serverStart" = ${SERVER_START}
          on conflict (sweep, hour, counted_by) do update
          set handled = tally.handled + excluded.handled, skipped = tally.skipped + excluded.skipped
        ) select id, ${SERVER_START} as "serverStart" from ${schema}.server_run`),
    ]);
    this.serverEpoch = epochRows?.[0]?.id as string;
    const serverStart = epochRows?.[0]?.serverStart;
    for (const { item, resolve } of requests)
      resolve(item.serverEpoch === this.serverEpoch && item.serverStart === serverStart);
    if (requests.length > 2) await this.#waitForMoreCommits(requests.length);
  }

  // A flush costs as much as several single records, so under load the next batch accumulates first.
  async #waitForMoreCommits(lastCommitCount: number): Promise<void> {
    if (this.#openTransactionCount === 0) return;
    const { promise, resolve } = Promise.withResolvers<void>();
    this.#onLastTransactionEnded = resolve;
    await waitWithTimeout(Math.min(lastCommitCount * FLUSH_DELAY_MS.perCommit, FLUSH_DELAY_MS.max), promise);
  }
}

function sumCommits(requests: BatchRequest<PendingCommit, boolean>[]): PendingCommit[] {
  const totals: PendingCommit[] = [];
  for (const { item } of requests) {
    const total = totals.find(
      ({ sweep, serverEpoch, serverStart }) =>
        sweep === item.sweep && serverEpoch === item.serverEpoch && serverStart === item.serverStart,
    );
    if (!total) totals.push({ ...item });
    else {
      total.handled += item.handled;
      total.skipped += item.skipped;
    }
  }
  return totals;
}
