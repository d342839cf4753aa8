import type { Database } from "../../database/database.ts";
import { json, sql } from "../../database/sql.ts";

/** Keys that count against `limit` and `per`. `tenants` is empty without `per`. */
export interface Selection {
  keys: string[];
  tenants: string[];
}

/** The progress of a pass's previous attempts. */
export interface PassProgress {
  startedAt: string;
  selection: Selection;
  enqueued: number;
  handled: number;
}

interface CheckpointRow extends Selection {
  startedAt: string;
  enqueued: number;
}

export function createEmptyProgress(startedAt: string): PassProgress {
  return { startedAt, selection: { keys: [], tenants: [] }, enqueued: 0, handled: 0 };
}

/** Persists a pass's progress across a pause, a restart or a crash. A pass is identified by its job's id. */
export class PassCheckpoints {
  readonly #database: Database;
  readonly #sweepName: string;
  readonly #jobId: string;
  readonly #startedAt: string;
  #savedEnqueuedCount = 0;

  constructor(database: Database, sweepName: string, jobId: string, startedAt: string) {
    this.#database = database;
    this.#sweepName = sweepName;
    this.#jobId = jobId;
    this.#startedAt = startedAt;
  }

  /** Also deletes the checkpoints of earlier passes. */
  async load(): Promise<PassProgress> {
    const { schema, longRunningPool: pool } = this.#database;
    const rows = await pool.query<CheckpointRow>(sql`
      with outdated as (delete from ${schema}.pass_checkpoints where sweep = ${this.#sweepName} and job_id <> ${this.#jobId})
      select to_json(started_at) as "startedAt", keys, tenants, enqueued::float8 from ${schema}.pass_checkpoints
      where sweep = ${this.#sweepName} and job_id = ${this.#jobId} order by id`);
    const startedAt = rows[0]?.startedAt;
    return {
      startedAt: startedAt ?? this.#startedAt,
      selection: { keys: rows.flatMap(({ keys }) => keys), tenants: rows.flatMap(({ tenants }) => tenants) },
      enqueued: rows.reduce((sum, { enqueued }) => sum + enqueued, 0),
      handled: startedAt === undefined ? 0 : await this.#countHandledSince(startedAt),
    };
  }

  /** Save a selection before its records are processed, so that a crash cannot make the pass exceed its limit. */
  async save(enqueued: number, { keys, tenants }: Selection = { keys: [], tenants: [] }): Promise<void> {
    const { schema, longRunningPool: pool } = this.#database;
    await pool.query(sql`
      insert into ${schema}.pass_checkpoints (sweep, job_id, started_at, keys, tenants, enqueued)
      values (
        ${this.#sweepName}, ${this.#jobId}, ${this.#startedAt}, ${json(keys)}, ${json(tenants)}, ${enqueued - this.#savedEnqueuedCount})`);
    this.#savedEnqueuedCount = enqueued;
  }

  // A page is logged in the transaction that processes it, so this count is also exact after a crash.
  async #countHandledSince(timestamp: string): Promise<number> {
    const { schema, longRunningPool: pool } = this.#database;
    const [row] = await pool.query<{ count: number }>(sql`
      select coalesce(sum(json_array_length(keys)), 0)::float8 as count from ${schema}.handled_pages
      where sweep = ${this.#sweepName} and handled_at >= ${timestamp}`);
    return row?.count as number;
  }
}
