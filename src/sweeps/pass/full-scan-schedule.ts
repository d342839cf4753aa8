// Records that are processed under `repeat: once`, or have failed, stay in the index range of due rows. Only a scan
// of that whole range finds a backdated row among them. A continuous sweep therefore scans only the recently due
// rows, and makes full scans at an interval that keeps their average cost constant.

import type { Database } from "../../database/database.ts";
import { NOW, type Sql, sql } from "../../database/sql.ts";
import type { CompiledSweep } from "../compiled-sweep.ts";
import { buildFirstRowsSql, countRows } from "../inspection/counts.ts";
import { createScanSession } from "../locks/lock-timeout.ts";
import { buildLiveRecordJobsSql } from "../record-job-queries.ts";
import { joinConditions } from "../rule/predicate.ts";

export type ScanRange = "full" | "recent";

/** The average number of skipped records that full scans read in a second. With fewer, every scan is full. */
const PROCESSED_RECORDS_PER_SECOND = 10_000;
const FAILED_RECORDS_PER_SECOND = 2500;
const MIN_MEASUREMENT_INTERVAL_MS = 10_000;
/** Half the time between two polls, so that a full scan falls on the poll nearest to the end of its interval. */
const POLL_TOLERANCE_MS = 500;
const RECENT_PERIOD = sql`interval '1 minute'`;
/** After a longer gap between two polls, a record may have become due before `RECENT_PERIOD`. */
const MAX_POLL_GAP_MS = 30_000;

/** The earliest due time in the range `recent` at `now`. The margin covers rows that commit late. */
export function buildRecentStartSql(now: Sql): Sql {
  return sql`(${now} - ${RECENT_PERIOD})`;
}

/** Decides which range each poll of one continuous sweep scans. */
export class FullScanSchedule {
  readonly #appDatabase: Database;
  readonly #queueDatabase: Database;
  #intervalMs = 0;
  #measuredAtMs = Number.NEGATIVE_INFINITY;
  #fullScanAtMs = Number.NEGATIVE_INFINITY;
  #pollAtMs = Number.NEGATIVE_INFINITY;

  constructor(appDatabase: Database, queueDatabase: Database) {
    this.#appDatabase = appDatabase;
    this.#queueDatabase = queueDatabase;
  }

  /** Calls `poll` with the range that is next. If it throws, that range is next again. */
  async runPoll<Result>(sweep: CompiledSweep, poll: (range: ScanRange) => Promise<Result>): Promise<Result> {
    const nowMs = performance.now();
    const isFull =
      nowMs - this.#fullScanAtMs >= this.#intervalMs || nowMs - this.#pollAtMs >= MAX_POLL_GAP_MS;
    if (isFull && nowMs - this.#measuredAtMs >= MIN_MEASUREMENT_INTERVAL_MS) {
      this.#intervalMs = await this.#measureIntervalMs(sweep);
      this.#measuredAtMs = nowMs;
    }
    const result = await poll(isFull ? "full" : "recent");
    this.#pollAtMs = performance.now();
    if (isFull) this.#fullScanAtMs = nowMs;
    return result;
  }

  async #measureIntervalMs(sweep: CompiledSweep): Promise<number> {
    const { due, limit, per, repeat } = sweep.entry.sweep;
    // Under these rules a pass leaves old records that the next one must select.
    if (due === undefined || limit !== undefined || per || repeat === "every_pass") return 0;
    const processedCount = repeat === "once" ? await this.#countProcessedRecords(sweep) : 0;
    const failedCount = await countRows(
      createScanSession(this.#queueDatabase.longRunningPool),
      sql`(select from ${buildLiveRecordJobsSql(this.#queueDatabase, sweep.name)}
        and stage in ('scheduled', 'failed_for_now'))`,
    );
    const seconds = processedCount / PROCESSED_RECORDS_PER_SECOND + failedCount / FAILED_RECORDS_PER_SECOND;
    return seconds > 1 ? seconds * 1000 - POLL_TOLERANCE_MS : 0;
  }

  /** An upper bound on the processed records that a full scan reads. It does not read those past `until`. */
  async #countProcessedRecords({ name, predicate }: CompiledSweep): Promise<number> {
    const { schema, longRunningPool } = this.#appDatabase;
    const session = createScanSession(longRunningPool);
    const limit = await countRows(session, sql`(select from ${schema}.sweep_memory where sweep = ${name})`);
    if (limit === 0) return 0;
    const now = sql`(select ${NOW})`;
    const where = joinConditions([
      predicate.buildDueIgnoringUntilCondition(now),
      predicate.buildUntilCondition(now),
    ]);
    return countRows(session, buildFirstRowsSql(predicate, { columns: sql`1`, dueBy: now, where, limit }));
  }
}
