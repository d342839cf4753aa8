import { DateTime } from "luxon";
import type { Database } from "../../database/database.ts";
import { getErrorMessage } from "../../database/errors.ts";
import { NOW, sql } from "../../database/sql.ts";
import {
  DAY_MS,
  type Duration,
  formatDuration,
  HOUR_MS,
  parseDuration,
  toMilliseconds,
} from "../../schedule/duration.ts";
import type { Logger } from "../../util/logger.ts";

export interface RetentionSettings {
  history: Duration;
  /** Stored retentions that are longer than `history`, up to this one, are deleted. */
  historyShortenedFrom: Duration | undefined;
  logger: Logger;
}

/** The rows that may be pruned: those from `notBefore` on that are older than `keptFor`. */
export interface PrunableRange {
  keptFor: Duration;
  /** A timestamptz, as text. */
  notBefore: string;
}

interface StoredRetention {
  period: string;
  /** Whether a migration derived it from the oldest row, because no process had stored one. */
  isInferred: boolean;
  recordedAt: Date;
}

interface MeasuredRetention extends StoredRetention {
  lengthMs: number;
}

/**
 * Decides how long the job history and the sweep logs are kept. Each process stores its `history`, and the
 * longest stored value applies until a process names it in `historyShortenedFrom`.
 */
export class HistoryRetention {
  readonly #settings: RetentionSettings;
  readonly #queueDatabase: Database;
  readonly #loggedWarnings = new Set<string>();

  constructor(settings: RetentionSettings, queueDatabase: Database) {
    this.#settings = settings;
    this.#queueDatabase = queueDatabase;
  }

  /** Never rejects: a role that may only enqueue must keep working, and pruning stores the value again. */
  async tryStore(database: Database): Promise<void> {
    await this.#store(database).catch((error: unknown) => {
      this.#warnOnce(
        `Cannot store this process's "history" for the other processes: ${getErrorMessage(error)}`,
      );
    });
  }

  /** Applies a requested shortening, and returns what may be pruned in `database`. */
  async resolvePrunableRange(database: Database): Promise<PrunableRange> {
    const { history } = this.#settings;
    await this.#store(database);
    const { schema, longRunningPool } = this.#queueDatabase;
    const processes = await longRunningPool.query<{ history: string | null }>(sql`
      select distinct history from ${schema}.processes`);
    const periodsInUse = new Set(processes.map((process) => process.history));
    // A process of an older version has not stored its retention, and prunes by it on its own.
    if (periodsInUse.has(null)) return { keptFor: history, notBefore: "infinity" };

    const retentions = await this.#deleteObsoleteRetentions(database, periodsInUse);
    const [longest] = retentions.toSorted((one, other) => other.lengthMs - one.lengthMs);
    if (!longest) return { keptFor: history, notBefore: "-infinity" };
    const keptFor = parseDuration(longest.period);
    if (toMilliseconds(keptFor) !== toMilliseconds(history)) this.#warnOfLongerRetention(longest);
    // The oldest row's age is only a lower bound of the retention, so the rows that it was derived from all stay.
    return { keptFor, notBefore: longest.isInferred ? longest.recordedAt.toISOString() : "-infinity" };
  }

  async #store({ schema, enqueuePool }: Database): Promise<void> {
    await enqueuePool.query(sql`
      insert into ${schema}.history_retentions (period) values (${formatDuration(this.#settings.history)})
      on conflict do nothing`);
  }

  /** Returns the retentions that remain. */
  async #deleteObsoleteRetentions(
    { schema, longRunningPool }: Database,
    periodsInUse: Set<string | null>,
  ): Promise<MeasuredRetention[]> {
    const { history, historyShortenedFrom = history, logger } = this.#settings;
    const rows = await longRunningPool.query<StoredRetention & { now: Date }>(sql`
      select period, is_inferred as "isInferred", recorded_at as "recordedAt", ${NOW} as now
      from ${schema}.history_retentions`);
    const retentions = rows.map((row) => ({
      ...row,
      lengthMs: measurePeriod(parseDuration(row.period), row.now),
    }));
    const longestDeclaredMs = Math.max(
      0,
      ...retentions.map(({ isInferred, lengthMs }) => (isInferred ? 0 : lengthMs)),
    );

    const remaining: MeasuredRetention[] = [];
    for (const retention of retentions) {
      const { period, isInferred, lengthMs, now } = retention;
      const isExplained = isInferred && lengthMs <= addPruningLag(longestDeclaredMs);
      const namedMs = measurePeriod(historyShortenedFrom, now);
      const isShortened =
        lengthMs > measurePeriod(history, now) &&
        (isInferred ? lengthMs <= addPruningLag(namedMs) : lengthMs <= namedMs && !periodsInUse.has(period));
      if (!isExplained && !isShortened) {
        remaining.push(retention);
        continue;
      }
      const deleted = await longRunningPool.query(sql`
        delete from ${schema}.history_retentions where period = ${period} and is_inferred = ${isInferred} returning 1`);
      if (isExplained || deleted.length === 0) continue;
      logger.warn('The history\'s retention was shortened, as "historyShortenedFrom" asks', {
        from: formatDuration(parseDuration(period)),
        to: formatDuration(history),
      });
    }
    return remaining;
  }

  #warnOfLongerRetention({ period, isInferred, lengthMs }: MeasuredRetention): void {
    const longer = isInferred
      ? formatDuration({ months: 0, milliseconds: Math.ceil(lengthMs / DAY_MS) * DAY_MS })
      : period;
    const reason = isInferred
      ? `the history was up to ${longer} old when the schema was upgraded. Those rows stay until a process has a "history" as long`
      : `another process has set it to ${longer}, which applies`;
    this.#warnOnce(
      `"history" is ${formatDuration(this.#settings.history)} in this process, but ${reason}. ` +
        `To shorten the retention, set historyShortenedFrom: "${longer}"`,
    );
  }

  #warnOnce(message: string): void {
    if (this.#loggedWarnings.has(message)) return;
    this.#loggedWarnings.add(message);
    this.#settings.logger.warn(message);
  }
}

/** The length of `period` when it ends at `now`, since months differ in length. */
function measurePeriod(period: Duration, now: Date): number {
  return now.getTime() - DateTime.fromJSDate(now, { zone: "UTC" }).minus(period).toMillis();
}

/** The age that the oldest row can reach under a retention of `lengthMs`, since pruning is periodic. */
function addPruningLag(lengthMs: number): number {
  return lengthMs + Math.min(Math.max(lengthMs / 10, HOUR_MS), DAY_MS);
}
