import type { Database } from "../database/database.ts";
import { getErrorMessage, getSqlState } from "../database/errors.ts";
import { MIGRATION_FILES } from "../database/migration-files.generated.ts";
import {
  createOutdatedSchemaError,
  FIRST_RELEASED_VERSION,
  readSchemaVersion,
} from "../database/migrator.ts";
import { FORCE_INDEX_SCANS } from "../database/pool.ts";
import { QueryCache } from "../database/query-cache.ts";
import { literal, NOW, type QueryExecutor, type Sql, type Statement, sql } from "../database/sql.ts";
import type { JobsByName } from "../entries/compile-entries.ts";
import { EntryRegistry } from "../entries/entry-registry.ts";
import type { LocalProcess, RegistryDependencies, SourceQuery } from "../entries/sources.ts";
import type { DuesweepError } from "../errors.ts";
import type { PauseStore } from "../queue/store/pause-store.ts";
import type { ProcessStore } from "../queue/store/process-store.ts";
import { parseDurationOption } from "../schedule/duration.ts";
import { compilePredicate } from "../sweeps/compiled-sweep.ts";
import type { BacklogOptions } from "../sweeps/inspection/backlog-counts.ts";
import { UnmigratedDuePredicate } from "../sweeps/inspection/counts.ts";
import type { HistorySession } from "../sweeps/inspection/history-queries.ts";
import { isRowError } from "../sweeps/invalid-rows/row-error.ts";
import type { DuePredicate } from "../sweeps/rule/predicate.ts";
import type { Rule } from "../sweeps/rule/rule.ts";
import { overrideMembers } from "../util/override-members.ts";
import { throwInvalidOption, validateInteger } from "../util/validation.ts";
import { QueryScheduler, QueryTimeoutError } from "./query-scheduler.ts";
import type { Gap, ReadOptions } from "./types.ts";

export interface MonitoringDependencies extends RegistryDependencies {
  /** `appDatabase`, followed by `queueDatabase` if that is a separate database. */
  databases: Database[];
  pauseStore: PauseStore;
  processStore: ProcessStore;
  settings: { jobs: JobsByName; schema: string; timeZone: string; lease: number; migrate: boolean };
}

export const READ_OPTION_KEYS = ["countUpTo", "timeLimit"];

const DEFAULT_COUNT_LIMIT = 100_000;
/** The default of the reads that take many counts, each of which reads this many rows. */
export const OVERVIEW_COUNT_LIMIT = 10_000;
// 500 ms keeps a CLI command, with its startup, under one second. The embedded database is slower, and cannot
// cancel a statement.
const DEFAULT_TIME_LIMIT_MS = { server: 500, embedded: 30_000 };
const DEFAULT_TIME_LIMIT_PER_SWEEP_MS = 10;
const MAX_TIME_LIMIT_MS = 3600_000;
const MIN_REGISTRY_TIME_LIMIT_MS = 500;
const ALLOWED_ROUND_TRIPS = 20;

/** The SQLSTATEs of an undefined table, column and function. */
const UNDEFINED_OBJECT_STATES = ["42P01", "42703", "42883"];

const ROW_ERROR_PREFIX = "The rule's SQL throws on a row, which a pass lists as a failed record: ";

interface ReadContextState {
  dependencies: MonitoringDependencies;
  migrated: boolean;
  outdatedSchemaError: DuesweepError | undefined;
  now: string;
  countLimit: number;
  lookupLimit: number;
  timeLimitMs: number;
  isDefaultTimeLimit: boolean;
  networkAllowanceMs: number;
}

/**
 * The state of one monitoring read: the timestamp at which it evaluates rules, its count limit and its time limit.
 */
export class ReadContext {
  readonly dependencies: MonitoringDependencies;
  /** Whether duesweep's tables exist, in at least the version of the first release. */
  readonly migrated: boolean;
  /** Set if the schema exists and lacks migrations. Only `plan` and `check` read such a schema. */
  readonly outdatedSchemaError: DuesweepError | undefined;
  readonly now: Date;
  /** `now` as an SQL literal, with microsecond precision. */
  readonly nowSql: Sql;
  readonly countLimit: number;
  /** See `BacklogOptions`. It exceeds `OVERVIEW_COUNT_LIMIT` only if the caller's `countUpTo` does. */
  readonly lookupLimit: number;
  readonly queryScheduler: QueryScheduler;
  readonly catalogCache = new QueryCache();
  readonly #state: ReadContextState;
  #scopeCount = 0;

  /** Throws if the schema is newer than this code, or older than `minVersion`. An empty database is accepted. */
  static async open(
    dependencies: MonitoringDependencies,
    options: ReadOptions = {},
    minVersion: number = MIGRATION_FILES.length,
  ): Promise<ReadContext> {
    const { appDatabase, databases } = dependencies;
    const { countUpTo = DEFAULT_COUNT_LIMIT, timeLimit } = options;
    const countLimit = validateInteger('"countUpTo"', countUpTo, 1, Number.MAX_SAFE_INTEGER);
    const isEmbedded = databases.some((database) => database.isEmbedded);
    const defaultTimeLimitMs = DEFAULT_TIME_LIMIT_MS[isEmbedded ? "embedded" : "server"];
    const timeLimitMs =
      timeLimit === undefined ? defaultTimeLimitMs : parseDurationOption('"timeLimit"', timeLimit);
    if (timeLimitMs > MAX_TIME_LIMIT_MS) throwInvalidOption('"timeLimit"', "at most 1 hour", timeLimit);

    const versions = await Promise.all(
      databases.map((database) => readSchemaVersion(database, database.monitoringPool)),
    );
    const version = Math.min(...versions);
    const isOutdated = version < MIGRATION_FILES.length && Math.max(...versions) > 0;
    const outdatedSchemaError = isOutdated ? createOutdatedSchemaError(appDatabase, version) : undefined;
    if (outdatedSchemaError && version < minVersion) throw outdatedSchemaError;

    const startedAtMs = performance.now();
    const [clock] = await appDatabase.monitoringPool.query<{ now: string }>(
      sql`select to_json(${NOW}) as now`,
    );
    const networkAllowanceMs = (performance.now() - startedAtMs) * ALLOWED_ROUND_TRIPS;
    const migrated = version >= FIRST_RELEASED_VERSION;
    return new ReadContext({
      dependencies,
      migrated,
      outdatedSchemaError,
      now: clock?.now as string,
      countLimit,
      lookupLimit: Math.max(options.countUpTo ?? 0, OVERVIEW_COUNT_LIMIT),
      timeLimitMs,
      isDefaultTimeLimit: timeLimit === undefined,
      networkAllowanceMs,
    });
  }

  private constructor(state: ReadContextState) {
    this.#state = state;
    this.dependencies = state.dependencies;
    this.migrated = state.migrated;
    this.outdatedSchemaError = state.outdatedSchemaError;
    this.now = new Date(state.now);
    this.nowSql = sql`${literal(state.now)}::timestamptz`;
    this.countLimit = state.countLimit;
    this.lookupLimit = state.lookupLimit;
    this.queryScheduler = new QueryScheduler(
      state.timeLimitMs,
      state.networkAllowanceMs,
      state.dependencies.appDatabase.monitoringPool.maxSize,
    );
  }

  /** Returns a context with the same `now`, whose time limit restarts and is at least `minTimeLimitMs`. */
  restartTimeLimit(minTimeLimitMs = 0): ReadContext {
    return new ReadContext({
      ...this.#state,
      timeLimitMs: Math.max(this.#state.timeLimitMs, minTimeLimitMs),
    });
  }

  /** Like `restartTimeLimit`. A default time limit grows with `sweepCount`, since each sweep takes several queries. */
  restartForSweeps(sweepCount: number): ReadContext {
    return this.restartTimeLimit(
      this.#state.isDefaultTimeLimit ? sweepCount * DEFAULT_TIME_LIMIT_PER_SWEEP_MS : 0,
    );
  }

  /** Returns a context for a view from `scopeDatabase`. Its time limit restarts. */
  withAppDatabase(appDatabase: Database): ReadContext {
    return new ReadContext({
      ...this.#state,
      dependencies: overrideMembers(this.dependencies, { appDatabase }),
    });
  }

  get timeLimitMs(): number {
    return this.#state.timeLimitMs;
  }

  /** Queries of earlier scopes run first, so that a timeout leaves some scopes complete instead of all incomplete. */
  createScope(): PartialResultScope {
    return new PartialResultScope(this, this.#scopeCount++);
  }
}

/** Runs the queries for one part of a result, such as one sweep, and records their failures in `gaps`. */
export class PartialResultScope {
  readonly context: ReadContext;
  readonly gaps: Gap[] = [];
  /** The application's swept tables. */
  readonly appTables: BacklogOptions;
  /** duesweep's tables in the application's database. */
  readonly sweepTables: HistorySession;
  /** The queue's tables. `indexScanSession` forces index scans, regardless of the planner's statistics. */
  readonly queueTables: {
    database: Database;
    schema: Sql;
    session: QueryExecutor;
    indexScanSession: QueryExecutor;
  };
  readonly #priority: number;

  constructor(context: ReadContext, priority: number) {
    const { queueDatabase: database, appDatabase } = context.dependencies;
    this.context = context;
    this.#priority = priority;
    this.appTables = {
      session: this.createSession(appDatabase),
      now: context.nowSql,
      countLimit: context.countLimit,
      lookupLimit: context.lookupLimit,
    };
    this.sweepTables = { session: this.appTables.session, schema: appDatabase.schema };
    this.queueTables = {
      database,
      schema: database.schema,
      session: this.createSession(database),
      indexScanSession: this.createSession(database, FORCE_INDEX_SCANS),
    };
  }

  createSession(database: Database, ...settings: Statement[]): QueryExecutor {
    if (database.scope) settings.push(database.scope.setSearchPath);
    return {
      query: <Result>(statement: Sql) =>
        this.context.queryScheduler
          .run(database, [...settings, statement], this.#priority)
          .catch((error: unknown) => {
            const isSchemaObjectMissing =
              UNDEFINED_OBJECT_STATES.includes(getSqlState(error) ?? "") &&
              statement.text.includes(database.schema.text);
            throw (isSchemaObjectMissing && this.context.outdatedSchemaError) || error;
          }) as Promise<Result[]>,
    };
  }

  /** If `read` throws or times out, records a gap named `partName` and returns undefined. */
  async tryRead<Result>(partName: string, read: () => Promise<Result>): Promise<Result | undefined> {
    try {
      return await read();
    } catch (error) {
      this.gaps.push({
        part: partName,
        reason: error instanceof QueryTimeoutError ? "slow" : "error",
        message: (isRowError(error) ? ROW_ERROR_PREFIX : "") + getErrorMessage(error),
      });
      return undefined;
    }
  }

  /** Like `tryRead`, for duesweep's own tables. Returns no rows if they do not exist yet. */
  async tryReadRows<Item>(partName: string, read: () => Promise<Item[]>): Promise<Item[] | undefined> {
    return this.context.migrated ? this.tryRead(partName, read) : [];
  }

  /**
   * Like `tryReadRows`, but returns an empty list on failure. Not for rows from which a count or a state is
   * derived.
   */
  async tryReadList<Item>(partName: string, read: () => Promise<Item[]>): Promise<Item[]> {
    return (await this.tryReadRows(partName, read)) ?? [];
  }

  async compileRule(
    name: string,
    rule: Pick<Rule, "sweep" | "timeZone"> & Partial<Rule>,
  ): Promise<DuePredicate> {
    const { catalogCache, migrated } = this.context;
    const { schema, scope } = this.context.dependencies.appDatabase;
    const predicate = await compilePredicate(
      { longRunningPool: catalogCache.wrapSession(this.appTables.session), schema, scope },
      { ...rule, name },
    );
    return migrated ? predicate : new UnmigratedDuePredicate(predicate.rule);
  }
}

/** Whether the rule's SQL threw on a row while the gap's part was read. */
export function isRowErrorGap({ message }: Gap): boolean {
  return message.startsWith(ROW_ERROR_PREFIX);
}

/** Returns the keys of the `counts` that reached `countLimit`. */
export function listCappedFields<Field extends string>(
  counts: Record<Field, number | null>,
  countLimit: number,
): Field[] {
  return (Object.keys(counts) as Field[]).filter((field) => (counts[field] ?? 0) >= countLimit);
}

/**
 * The entries in force, and a context for further queries. `gaps` lists the registry's sources that were
 * unreadable.
 */
export interface RegistryReadResult {
  context: ReadContext;
  registry: EntryRegistry;
  gaps: Gap[];
}

/** The registry has a separate time limit, so that one locked table does not use up the time for all counts. */
export async function readRegistry(
  context: ReadContext,
  localProcess: LocalProcess | undefined,
): Promise<RegistryReadResult> {
  let scope: PartialResultScope | undefined;
  const query: SourceQuery = (database, statement) => {
    // The time limit starts at the first query, since parsing a large recurring.yml would use it up.
    scope ??= context.restartTimeLimit(MIN_REGISTRY_TIME_LIMIT_MS).createScope();
    const session = scope.createSession(database);
    return scope.tryReadList("entries in force", () => session.query(statement));
  };
  const registry = await EntryRegistry.load(context.dependencies, localProcess, query);
  const gaps = scope?.gaps ?? [];
  return { context: context.restartForSweeps(registry.listSweeps().length), registry, gaps };
}
