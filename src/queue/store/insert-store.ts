import { randomUUID } from "node:crypto";
import type { Database } from "../../database/database.ts";
import type { Notification, Notifier } from "../../database/notifier.ts";
import {
  declareColumns,
  json,
  literal,
  markPrepared,
  NOW,
  type QueryExecutor,
  type Row,
  type Sql,
  sql,
} from "../../database/sql.ts";
import type { EnqueueResult, InsertBatch, InsertParams } from "../insert-options.ts";
import { buildDeleteSupersededSql, FULL_SEARCH, RECENT_SEARCH } from "./debounce-order.ts";
import {
  buildInsertFromQuerySql,
  buildInsertSql,
  type InsertResultMapper,
  PER_JOB_RESULTS,
} from "./insert-sql.ts";

/** Runs first in the transaction of an insert, and prevents the insert by throwing. */
export type InsertGuard = (transaction: QueryExecutor) => Promise<void>;

const MAX_JOBS_PER_STATEMENT = 5000;
const MAX_ARGS_LENGTH_PER_STATEMENT = 4_000_000;
const LOCK_TIMEOUT_MS = 100;
const PER_JOB_COLUMNS = ["ids", "keys"];

// A unique key that an open transaction has just used would otherwise block every enqueue merged with it.
const SET_LOCK_TIMEOUT = markPrepared(
  sql`select set_config('lock_timeout', ${literal(`${LOCK_TIMEOUT_MS}ms`)}, true)`,
);

/** Inserts jobs. Each statement also notifies all processes when it commits. */
export class InsertStore {
  readonly #database: Database;
  readonly #notifier: Notifier;
  readonly #requesterId = randomUUID();

  constructor(database: Database, notifier: Notifier) {
    this.#database = database;
    this.#notifier = notifier;
  }

  /**
   * Inserts the chunks in one round trip, and returns one result for each. Rejects with LOCK_NOT_AVAILABLE if an
   * open transaction holds one of their keys for `LOCK_TIMEOUT_MS`.
   */
  async insertChunks<Result>(chunks: InsertBatch[], mapper: InsertResultMapper<Result>): Promise<Result[]> {
    const settings = chunks.some(({ onConflict }) => onConflict) ? [SET_LOCK_TIMEOUT] : [];
    const rows = await this.#database.enqueuePool.runInTransaction(() => [
      ...settings,
      ...chunks.map((chunk) => this.#buildStatement(chunk, mapper, false)),
      ...this.#buildSupersededCleanup(chunks),
    ]);
    this.#notifyLocally(chunks);
    const results = chunks.map((chunk, index) =>
      mapper.parse(chunk, rows[settings.length + index]?.[0] as Row),
    );
    const deletedRows = rows[settings.length + chunks.length];
    return deletedRows ? results.map((result) => mapper.omitDeleted(result, deletedRows)) : results;
  }

  /** Inserts the chunks in one transaction, with a round trip for each. */
  async insertChunksSequentially(chunks: InsertBatch[], guard?: InsertGuard): Promise<EnqueueResult[]> {
    const results = await this.#database.enqueuePool.transaction(async (connection) => {
      await guard?.(connection);
      const inserted = await this.insertInTransaction(connection, chunks);
      const [cleanup] = this.#buildSupersededCleanup(chunks);
      return cleanup ? PER_JOB_RESULTS.omitDeleted(inserted, await connection.query(cleanup)) : inserted;
    });
    this.#notifyLocally(chunks);
    return results;
  }

  async insertInTransaction(transaction: QueryExecutor, chunks: InsertBatch[]): Promise<EnqueueResult[]> {
    const results: EnqueueResult[][] = [];
    for (const chunk of chunks) {
      const statement = this.#buildStatement(chunk, PER_JOB_RESULTS, true);
      const [row] = await transaction.query(declareColumns(statement, PER_JOB_COLUMNS));
      results.push(PER_JOB_RESULTS.parse(chunk, row as Row));
    }
    return results.flat();
  }

  /**
   * Inserts the scheduler's runs in its transaction. Each has a lane of its own, so they cannot share a chunk. A run is
   * due at once, has a slot key, and has no unique key or batch.
   */
  async insertRuns(transaction: QueryExecutor, runs: InsertBatch[]): Promise<void> {
    const { schema } = this.#database;
    const rows = runs.flatMap(({ placement, items }) => items.map((item) => ({ ...placement, ...item })));
    const source = sql`
      select ${NOW} as run_at, priority, ${schema}.first_stage("slotKey", "rateKey") as stage, queue, lane, name,
        args::json, "slotKey" as slot_key, "rateKey" as rate_key, "expiresIn" as expires_in
      from json_to_recordset(${json(rows)}) as run (
        priority integer, queue text, lane text, name text, args text, "slotKey" text, "rateKey" text, "expiresIn" interval)`;
    await transaction.query(
      markPrepared(sql`
        with inserted as (${buildInsertFromQuerySql(schema, source)})
        select ${schema}.commit_durably(), ${this.#notifier.buildNotifySql({ topic: "blocked_jobs_changed" })}`),
    );
  }

  /**
   * An insert for `duesweep import`, which runs it in a statement of its own. `source` is a from-item with the
   * columns `run_at`, `args`, `slot_key` and `rate_key`.
   */
  buildImportSql({ name, queue, priority, expiresIn }: InsertParams, source: Sql): Sql {
    const { schema } = this.#database;
    const jobs = sql`
      select run_at, ${priority}::integer as priority, 'scheduled'::${schema}.stage as stage, ${queue}::text as queue,
        '' as lane, ${name}::text as name, args, slot_key, rate_key, ${expiresIn}::interval as expires_in
      from ${source} order by run_at`;
    return buildInsertFromQuerySql(schema, jobs);
  }

  #buildStatement(batch: InsertBatch, mapper: InsertResultMapper<unknown>, isTransactional: boolean): Sql {
    const notify = this.#notifier.buildNotifySql(getNotification(batch));
    const selectList = sql`${mapper.buildColumns(batch)}, ${notify} as notified`;
    return buildInsertSql(this.#database.schema, batch, selectList, {
      id: this.#requesterId,
      isTransactional,
    });
  }

  /**
   * While a debounce request is delayed, a newer one may be stored and run. It is delayed by a backoff, or by a lock
   * on another key of its transaction. Returns no statement if neither is possible.
   */
  #buildSupersededCleanup(chunks: InsertBatch[]): Sql[] {
    const items = chunks.flatMap((chunk) => (chunk.onConflict === "replace" ? chunk.items : []));
    if (items.length === 0) return [];
    const cutoffMs = performance.now() - LOCK_TIMEOUT_MS;
    const isDelayed = items.some(({ calledAtMs }) => calledAtMs !== undefined && calledAtMs <= cutoffMs);
    if (!isDelayed && chunks.length === 1 && items.length === 1) return [];
    const keys = items.map(({ uniqueKey }) => uniqueKey as string);
    return [buildDeleteSupersededSql(this.#database.schema, keys, isDelayed ? FULL_SEARCH : RECENT_SEARCH)];
  }

  #notifyLocally(batches: InsertBatch[]): void {
    for (const batch of batches) this.#notifier.deliver(getNotification(batch));
  }
}

/** Splits a batch into chunks that fit one statement each. */
export function splitIntoChunks(batch: InsertBatch): InsertBatch[] {
  const chunks: InsertBatch[] = [];
  let start = 0;
  let size = 0;
  batch.items.forEach(({ args }, index) => {
    size += args.length;
    const isFull = size >= MAX_ARGS_LENGTH_PER_STATEMENT || index + 1 - start >= MAX_JOBS_PER_STATEMENT;
    if (!isFull && index + 1 < batch.items.length) return;
    chunks.push({ ...batch, items: batch.items.slice(start, index + 1) });
    start = index + 1;
    size = 0;
  });
  return chunks;
}

function getNotification({ placement, items }: InsertBatch): Notification {
  const { queue, lane, priority, at, delay, followsBatch } = placement;
  if (items[0]?.slotKey ?? items[0]?.rateKey ?? followsBatch) return { topic: "blocked_jobs_changed" };
  return (at ?? delay)
    ? { topic: "jobs_scheduled" }
    : { topic: "jobs_ready", payload: { queue, lane, priority } };
}
