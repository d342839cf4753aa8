import { isDeepStrictEqual } from "node:util";
import type { Database } from "../database/database.ts";
import { expirePreparedStatements } from "../database/driver/statement-cache.ts";
import {
  getSqlState,
  isStalePreparedStatementError,
  listErrorAndCause,
  unwrapQueryError,
} from "../database/errors.ts";
import { QueryCache } from "../database/query-cache.ts";
import type { QueryExecutor } from "../database/sql.ts";
import { ConfigError } from "../errors.ts";
import {
  type BrokenSweep,
  type CompiledSweep,
  compileSweep,
  defineSweep,
  isBroken,
  type SweepDefinition,
} from "./compiled-sweep.ts";
import { createScanSession, isLockTimeout } from "./locks/lock-timeout.ts";
import { isMissingObjectError } from "./rule/catalog-mismatch.ts";

function hasSameTable(sweep: CompiledSweep, other: CompiledSweep | BrokenSweep): boolean {
  if (isBroken(other)) return false;
  const [table, otherTable] = [sweep.predicate.rule.table, other.predicate.rule.table];
  return (
    table.hasRules === otherTable.hasRules &&
    table.hasChildTables === otherTable.hasChildTables &&
    isDeepStrictEqual([table.columns, table.distribution], [otherTable.columns, otherTable.distribution])
  );
}

const catalogSessions = new WeakMap<Database, QueryExecutor>();

/**
 * The compilations that start together, as those of one claim's passes do, share their catalog queries. None can join
 * once a query may have been sent, so each sees every change that was committed before it started.
 */
function getCatalogSession(database: Database): QueryExecutor {
  return catalogSessions.getOrInsertComputed(database, () => {
    queueMicrotask(() => catalogSessions.delete(database));
    return new QueryCache().wrapSession(createScanSession(database.longRunningPool));
  });
}

const CACHE_TTL_MS = 10_000;
/** Syntax errors and access rule violations, such as an undefined column, and unsupported features. */
const DEFINITION_ERROR_STATES = /^(42|0A)/;
const MAX_STALE_RETRIES = 100;
const STALE_RETRY_WINDOW_MS = 10_000;

/**
 * Recompiles a sweep against the current catalog. While the process runs, a column may be added or change its
 * type, a row security policy may be enabled, or the server's time zone may change.
 */
export class CompiledSweepCache {
  readonly definition: SweepDefinition;
  /** The result of the latest compilation. */
  latest: CompiledSweep | BrokenSweep;
  readonly #database: Database;
  readonly #onCompiled: (sweepCache: CompiledSweepCache) => void;
  #compiledAtMs = performance.now();
  #staleRetries = { sinceMs: 0, count: 0 };
  #compilePromise: Promise<CompiledSweep> | undefined;

  /** `onCompiled` is called whenever `latest` has been replaced. */
  constructor(
    database: Database,
    sweep: CompiledSweep | BrokenSweep,
    onCompiled: (sweepCache: CompiledSweepCache) => void,
  ) {
    this.#database = database;
    this.#onCompiled = onCompiled;
    this.definition = sweep;
    this.latest = sweep;
  }

  /** Why the sweep is broken. Undefined if it is not. */
  get error(): ConfigError | undefined {
    return isBroken(this.latest) ? this.latest.error : undefined;
  }

  /** Undefined if the sweep is broken, or was compiled more than `CACHE_TTL_MS` ago. */
  getFresh(): CompiledSweep | undefined {
    const { latest } = this;
    return isBroken(latest) || performance.now() - this.#compiledAtMs >= CACHE_TTL_MS ? undefined : latest;
  }

  /**
   * Continuous passes are too frequent to read the catalog for each, so they reuse a fresh result. The exception
   * is a due column with `assumesUtc`: a change of the server's time zone would make new rows look hours older.
   */
  async getForPass(): Promise<CompiledSweep> {
    const sweep = this.getFresh();
    const isReusing = this.definition.entry.schedule.continuous;
    const mayReuse = sweep && isReusing && !sweep.predicate.rule.dueColumn?.assumesUtc;
    return mayReuse ? sweep : this.refresh();
  }

  /** Rejects with a `ConfigError` if the sweep is broken. */
  refresh(): Promise<CompiledSweep> {
    this.#compilePromise ??= this.#compile().finally(() => {
      this.#compilePromise = undefined;
    });
    return this.#compilePromise;
  }

  /** Whether `error`, from a compilation or from one of the sweep's statements, is due to a broken sweep. */
  async isBrokenBy(error: unknown): Promise<boolean> {
    if (isMissingObjectError(error)) {
      // A compilation in progress may have read the catalog before the object was dropped.
      await this.#compilePromise?.catch(() => {});
      if (!this.error) await this.refresh().catch(() => {});
    } else if (!(error instanceof ConfigError)) return false;
    return this.error !== undefined;
  }

  /** Whether `error`, from a statement of `sweep` or of its handler, came with a change of the table's definition. */
  async isOutdatedBy(error: unknown, sweep: CompiledSweep): Promise<boolean> {
    const serverError = listErrorAndCause(error).find(getSqlState);
    if (!serverError) return false;
    const isStaleStatement = isStalePreparedStatementError(unwrapQueryError(serverError) as Error);
    if (!isStaleStatement && !DEFINITION_ERROR_STATES.test(getSqlState(serverError) as string)) return false;
    // A compilation in progress may have read the catalog before the change.
    await this.#compilePromise?.catch(() => {});
    if (hasSameTable(sweep, this.latest)) {
      // Under a table lock the next statement blocks the sweep, and the migration may be the cause.
      if (await this.refresh().then(() => false, isLockTimeout)) return true;
    }
    // The connection has discarded the statement, which may read any table. A second try parses it again.
    return !hasSameTable(sweep, this.latest) || (isStaleStatement && this.#allowStaleRetry());
  }

  /** The next pass or record compiles the sweep again. */
  expire(): void {
    this.#compiledAtMs = Number.NEGATIVE_INFINITY;
  }

  /** Bounds the free retries, since a handler's own PREPARE stays stale. */
  #allowStaleRetry(): boolean {
    if (performance.now() - this.#staleRetries.sinceMs > STALE_RETRY_WINDOW_MS)
      this.#staleRetries = { sinceMs: performance.now(), count: 0 };
    return ++this.#staleRetries.count <= MAX_STALE_RETRIES;
  }

  async #compile(): Promise<CompiledSweep> {
    const { entry, job } = this.definition;
    const previous = this.latest;
    this.#compiledAtMs = Number.NEGATIVE_INFINITY;
    try {
      this.latest = await compileSweep(this.#database, entry, job, getCatalogSession(this.#database));
      this.#compiledAtMs = performance.now();
      if (!hasSameTable(this.latest, previous)) expirePreparedStatements();
    } catch (error) {
      if (!(error instanceof ConfigError)) throw error;
      this.latest = { ...defineSweep(entry, job), error };
    }
    this.#onCompiled(this);
    if (isBroken(this.latest)) throw this.latest.error;
    return this.latest;
  }
}
