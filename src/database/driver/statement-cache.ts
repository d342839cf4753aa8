import type pg from "pg";
import { isStalePreparedStatementError } from "../errors.ts";
import { onReadyForQuery, onServerError } from "./pg-client.ts";

/** A statement that the server has parsed under a name. */
export interface PreparedStatement {
  name: string;
  /**
   * When Parse was sent. Unset after an error, since the server skips a Parse that follows a failed
   * statement.
   */
  parsedAtMs?: number;
  /** The number of executions since `parsedAtMs`. */
  runCount: number;
  /** How long its plan is used if it is executed often. */
  hotLifetimeMs: number;
  /** Its result's columns, once the server has described them. */
  fields?: pg.FieldDef[];
}

const MAX_STATEMENT_COUNT = 200;
// Plans expire, so that one made for an empty table is not used after the table has grown. A rarely executed
// statement gets a longer lifetime: its stale plan costs little, and it would otherwise be planned for nearly
// every execution. A statement in continuous use doubles its lifetime with each plan, since a steady load takes ever
// longer to double a table.
const PLAN_LIFETIME_MS = { hot: 2000, maxHot: 16_000, cold: 30_000 };
const MIN_HOT_RUN_COUNT = 20;

// PostgreSQL evaluates these words in a date or time literal when it parses the statement.
const RELATIVE_TIME_LITERAL = /(?<![a-z_])(?:now|today|tomorrow|yesterday)(?![a-z_]|\s*\()/i;

let expiredAtMs = Number.NEGATIVE_INFINITY;

/** Makes every connection parse its statements again. A statement keeps its parameters' types when a column's changes. */
export function expirePreparedStatements(): void {
  expiredAtMs = performance.now();
}

const cachesByWire = new WeakMap<pg.Connection, StatementCache>();

/**
 * The prepared statements of one connection. A pooler pins a backend only during a transaction, so behind one
 * the cache lasts until the transaction ends, which for chained transactions spans many records.
 */
export class StatementCache {
  /** Whether the connection goes through a pooler. */
  isPooled = true;
  readonly #wire: pg.Connection;
  readonly #byText = new Map<string, PreparedStatement>();
  #isInTransaction = false;

  /** Returns the cache of `client`, and creates it on first use. */
  static forClient(client: pg.PoolClient): StatementCache {
    return cachesByWire.getOrInsertComputed(client.connection, () => new StatementCache(client));
  }

  /** Returns the cache of the client that owns `wire`, if it has one. */
  static findByWire(wire: pg.Connection): StatementCache | undefined {
    return cachesByWire.get(wire);
  }

  private constructor(client: pg.PoolClient) {
    this.#wire = client.connection;
    onReadyForQuery(client, (isInTransaction) => {
      this.#isInTransaction = isInTransaction;
      if (this.isPooled && !isInTransaction) this.#byText.clear();
    });
    // A column change or a DEALLOCATE invalidates many statements, and each would otherwise fail one job.
    onServerError(client, (error) => {
      if (isStalePreparedStatementError(error)) this.#byText.clear();
    });
  }

  /** Sends Parse for `text` unless its plan is fresh. Returns undefined if the statement cannot be cached. */
  prepare(text: string, nowMs: number): PreparedStatement | undefined {
    if (this.isPooled && !this.#isInTransaction) return undefined;
    const cached = this.#byText.get(text);
    if (cached && isFresh(cached, nowMs)) {
      cached.runCount++;
      return cached;
    }
    if (!cached && RELATIVE_TIME_LITERAL.test(text)) return undefined;
    const prepared = {
      name: cached?.name ?? this.#allocateName(),
      parsedAtMs: nowMs,
      runCount: 1,
      hotLifetimeMs: getNextHotLifetimeMs(cached, nowMs),
    };
    this.#byText.set(text, prepared);
    // Behind a pooler the name may be left over from another client, even one that crashed.
    this.#wire.close({ type: "S", name: prepared.name }, true);
    this.#wire.parse(
      { name: prepared.name, text: this.isPooled ? appendEpochComment(text, nowMs) : text, types: [] },
      true,
    );
    return prepared;
  }

  #allocateName(): string {
    if (this.#byText.size < MAX_STATEMENT_COUNT) return `duesweep_${this.#byText.size}`;
    const [text, oldest] = this.#byText.entries().next().value as [string, PreparedStatement];
    this.#byText.delete(text);
    return oldest.name;
  }
}

function getNextHotLifetimeMs(previous: PreparedStatement | undefined, nowMs: number): number {
  const { hot, maxHot } = PLAN_LIFETIME_MS;
  const isInContinuousUse =
    previous?.parsedAtMs !== undefined &&
    Math.abs(nowMs - previous.parsedAtMs - previous.hotLifetimeMs) < hot / 4;
  return isInContinuousUse ? Math.min(2 * previous.hotLifetimeMs, maxHot) : hot;
}

function isFresh({ parsedAtMs, runCount, hotLifetimeMs }: PreparedStatement, nowMs: number): boolean {
  const lifetimeMs = runCount < MIN_HOT_RUN_COUNT ? PLAN_LIFETIME_MS.cold : hotLifetimeMs;
  return parsedAtMs !== undefined && parsedAtMs > expiredAtMs && nowMs - parsedAtMs < lifetimeMs;
}

/**
 * A pooler may cache statements by their text for the lifetime of a server connection. A comment that changes
 * periodically stops it from reusing a stale plan, or one that fails after a column change.
 */
function appendEpochComment(text: string, nowMs: number): string {
  return `${text}\n-- ${Math.floor((performance.timeOrigin + nowMs) / PLAN_LIFETIME_MS.hot)}`;
}
