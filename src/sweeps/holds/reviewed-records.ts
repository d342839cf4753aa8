import type { SweepConfig } from "../../config/entry.ts";
import type { Connection } from "../../database/connection.ts";
import type { Database } from "../../database/database.ts";
import { fetchPages, type Sql, sql } from "../../database/sql.ts";
import type { CompiledSweep } from "../compiled-sweep.ts";
import { buildDueRowQuery, buildUnprocessedRowsSql } from "../inspection/unprocessed-rows.ts";
import { buildDueKeysSql, type Cutoff } from "../pass/due-key-scanner.ts";
import { findKeysWithJobs, hasRecordJobs } from "../record-job-queries.ts";
import type { DuePredicate } from "../rule/predicate.ts";
import { exceedsThreshold, findOutdatedMemoryKey, type HoldState } from "./hold-state.ts";
import { convertMemory } from "./memory-conversion.ts";
import type { NewlyDueCounts, RuleChange } from "./rule-change.ts";

export interface DueRow {
  key: string;
  shortened?: boolean;
  reviewable?: boolean;
}

export type DueRowPages = AsyncIterable<DueRow[]> | Iterable<DueRow[]>;

/** The arguments of `RuleChange.buildNewlyDueSql`. */
export type ReviewTimes = [now: Sql, reviewedAt: Sql];

/** What a review reads from the application's tables. Without `includesQueued`, a scan omits records that have jobs. */
export interface ReviewedRecords {
  /** The names of the key columns, if `sweeps.memory_key` must be replaced by them. */
  readonly outdatedMemoryKey: string[] | undefined;
  scanDue(cutoff: Cutoff, includesQueued: boolean): DueRowPages;
  scanNewlyDue(times: ReviewTimes, includesQueued: boolean): DueRowPages;
  findDueKeys(keys: string[]): Promise<Set<string>>;
  requiresEditHold(countNewlyDue: () => Promise<NewlyDueCounts>): Promise<boolean>;
  exceedsThreshold(count: number, threshold: NonNullable<SweepConfig["holdAbove"]>): Promise<boolean>;
  convertMemory(): Promise<void>;
}

export interface TableRecordsInput {
  queueDatabase: Database;
  sweep: CompiledSweep;
  cutoff: Cutoff;
  state: HoldState;
  /** Undefined if no edit is reviewed. */
  change?: RuleChange | undefined;
  /** The result of `removesProtection` for that edit. */
  removesProtection?: boolean;
  /** The predicate under which the memory was written, if the memory needs converting. */
  memoryPredicate?: DuePredicate | undefined;
  /** Called for each page. */
  throwIfAborted(): void;
}

export async function countDueRows(pages: DueRowPages): Promise<NewlyDueCounts> {
  const counts = { total: 0, shortened: 0, reviewable: 0 };
  for await (const rows of pages) {
    counts.total += rows.length;
    counts.shortened += rows.filter(({ shortened }) => shortened).length;
    counts.reviewable += rows.filter(({ reviewable }) => reviewable).length;
  }
  return counts;
}

/** The records of one table, read in the transaction of `connection`. */
export class TableRecords implements ReviewedRecords {
  readonly outdatedMemoryKey: string[] | undefined;
  readonly #connection: Connection;
  readonly #input: TableRecordsInput;

  constructor(connection: Connection, input: TableRecordsInput) {
    this.#connection = connection;
    this.#input = input;
    this.outdatedMemoryKey = findOutdatedMemoryKey(input.sweep, input.state);
  }

  scanDue(cutoff: Cutoff, includesQueued: boolean): AsyncIterable<DueRow[]> {
    const { sweep } = this.#input;
    const columns = sql`${sweep.predicate.rule.key.text} as key`;
    const query = buildDueRowQuery(sweep.predicate, sql`${cutoff.timestamp}::timestamptz`);
    const rows = buildUnprocessedRowsSql(sweep.predicate, {
      columns,
      ...query,
      pass: sql`${cutoff.pass}::numeric`,
    });
    return this.#scanRows(sql`select key from ${rows} due`, includesQueued);
  }

  scanNewlyDue(times: ReviewTimes, includesQueued: boolean): AsyncIterable<DueRow[]> {
    return this.#scanRows((this.#input.change as RuleChange).buildNewlyDueSql(...times), includesQueued);
  }

  async findDueKeys(keys: string[]): Promise<Set<string>> {
    const { sweep, cutoff } = this.#input;
    const rows = await this.#connection.query<DueRow>(buildDueKeysSql(sweep, cutoff, keys));
    return new Set(rows.map(({ key }) => key));
  }

  async requiresEditHold(countNewlyDue: () => Promise<NewlyDueCounts>): Promise<boolean> {
    if (this.#input.removesProtection) return true;
    const change = this.#input.change as RuleChange;
    return change.mayBeHeld && change.requiresHold(this.#connection, await countNewlyDue());
  }

  exceedsThreshold(count: number, threshold: NonNullable<SweepConfig["holdAbove"]>): Promise<boolean> {
    return exceedsThreshold(this.#connection, this.#input.sweep.predicate.rule.table, count, threshold);
  }

  async convertMemory(): Promise<void> {
    const { sweep, memoryPredicate } = this.#input;
    if (memoryPredicate) await convertMemory(this.#connection, sweep.predicate, memoryPredicate);
  }

  async *#scanRows(query: Sql, includesQueued: boolean): AsyncGenerator<DueRow[]> {
    const { queueDatabase, sweep, throwIfAborted } = this.#input;
    const excludesJobs = !includesQueued && (await hasRecordJobs(queueDatabase, sweep));
    for await (const rows of fetchPages<DueRow>(this.#connection, query)) {
      throwIfAborted();
      if (!excludesJobs) {
        yield rows;
        continue;
      }
      const keys = rows.map(({ key }) => key);
      // Not `longRunningPool`: concurrent reviews may hold all of its connections.
      const queued = await findKeysWithJobs(queueDatabase, sweep, keys, queueDatabase.workerPool);
      // A record whose job has finished since the cursor's snapshot would otherwise count as due without a job.
      const dueKeys = await this.findDueKeys(keys.filter((key) => !queued.has(key)));
      yield rows.filter(({ key }) => dueKeys.has(key));
    }
  }
}
