import type pg from "pg";
import { DuesweepError } from "../errors.ts";
import { USE_LOGIN_ROLE } from "./backends.ts";
import { CLOSING_STATEMENTS } from "./citus.ts";
import type { Connection } from "./connection.ts";
import type { Database, SchemaScope } from "./database.ts";
import type { Tx } from "./driver/drizzle.ts";
import { type HandlerQueryConfig, runCustomQuery, runHandlerQuery } from "./driver/handler-query.ts";
import { createDrizzleTransaction, type TransactionOwner } from "./handler/drizzle-transaction.ts";
import { type Session, SharedTransaction } from "./handler/shared-transaction.ts";
import { RUN_DEFERRED_TRIGGERS, type SessionSettings } from "./session-settings.ts";
import { type QueryExecutor, type Row, type Sql, type Statement, sql } from "./sql.ts";
import { resetsSetting } from "./transaction-settings.ts";

/** Identifies a transaction on the server, even behind a pooler. */
export interface BackendTransactionId {
  pid: number;
  /** `now()` as text, in the ISO date style. */
  began: string;
}

/** Selects a `BackendTransactionId`. */
export const BACKEND_COLUMNS: Sql = sql`pg_backend_pid() as pid, now()::text as began`;

const IDLE_TIMEOUT_MARGIN_MS = 10_000;
const MAX_TIMEOUT_SETTING_MS = 2 ** 31 - 1;

/** The `idle_in_transaction_session_timeout` that ends the transaction of a handler whose process has frozen. */
export function getIdleTimeoutMs(handlerTimeoutMs: number): number {
  return Math.min(handlerTimeoutMs + IDLE_TIMEOUT_MARGIN_MS, MAX_TIMEOUT_SETTING_MS);
}

/** The transaction of a record or a job, which its handler can use until duesweep revokes its access. */
export class HandlerTransaction implements QueryExecutor, TransactionOwner {
  readonly connection: Connection;
  readonly backend: BackendTransactionId;
  /** Whether one of its statements was cancelled to end a lock wait or a deadlock. It must then roll back. */
  isCancelled = false;
  readonly database: Database;
  readonly #settings: SessionSettings;
  #isAccessible = true;
  #mayHaveChangedSettings = false;
  #tx: Tx | undefined;
  #shared: SharedTransaction | undefined;

  constructor(
    database: Database,
    connection: Connection,
    settings: SessionSettings,
    backend: BackendTransactionId,
  ) {
    this.database = database;
    this.connection = connection;
    this.#settings = settings;
    this.backend = backend;
  }

  get tx(): Tx {
    this.#tx ??= createDrizzleTransaction(this, this.shared.rootSession);
    return this.#tx;
  }

  /** The queue of the handler's statements. It is created on first use, so an action has none. */
  get shared(): SharedTransaction {
    const { client } = this.connection;
    const { scope } = this.database;
    this.#shared ??= new SharedTransaction({
      send: scope
        ? (config, values) => this.#sendInScope(scope, config, values)
        : (config, values) => runHandlerQuery(client, config, values),
      submit: (query) => runCustomQuery(client, query),
      createEndedError: () => createEndedError(this.backend),
    });
    if (!this.#isAccessible) this.#shared.revoke();
    return this.#shared;
  }

  /** Call it when the handler has returned, and await any result before the commit. See `SharedTransaction.finish`. */
  finishHandler(): Promise<void> | undefined {
    return this.#shared?.finish();
  }

  /** Runs one of duesweep's statements, such as an enqueue, under the connection's own role. */
  async query<Result = Row>(statement: Statement, session?: Session): Promise<Result[]> {
    const { shared, connection } = this;
    const { switchToOwnRole, switchToHandlerRole } = this.#settings;
    const results = await shared.run(shared.resolveSession(session ?? shared.rootSession), () =>
      this.#isAccessible
        ? connection.batch([switchToOwnRole, statement, switchToHandlerRole], Number.POSITIVE_INFINITY)
        : Promise.reject(createEndedError(this.backend)),
    );
    return results[1] as Result[];
  }

  createExecutor(session: Session): QueryExecutor {
    return { query: (statement) => this.query(statement, session) };
  }

  /**
   * Runs an action's statement. It has no timeout, since the action's timeout terminates the whole
   * transaction.
   */
  execute(statement: Statement): Promise<Row[]> {
    return this.#isAccessible
      ? this.connection.query(statement, Number.POSITIVE_INFINITY)
      : Promise.reject(createEndedError(this.backend));
  }

  /** Runs application code or an action, either of which may change the connection's settings. */
  runHandler<Result>(callback: () => Result): Result | Promise<Awaited<Result>> {
    this.#mayHaveChangedSettings = true;
    return this.database.runInTransactionContext(this.connection.client, callback);
  }

  /** The statements that must precede any further statement of duesweep's. Each `runHandler` yields them once. */
  consumeRestoreStatements(): Statement[] {
    if (!this.#mayHaveChangedSettings) return [];
    this.#mayHaveChangedSettings = false;
    const { scope } = this.database;
    const guard = scope?.fallbackGuard.flatMap((statement) => [RUN_DEFERRED_TRIGGERS, statement]);
    const statements = scope
      ? [...(guard ?? []), ...this.#settings.restore, scope.setSearchPath]
      : this.#settings.restore;
    return this.connection.hasCitus ? [...statements, ...CLOSING_STATEMENTS] : statements;
  }

  /** Rejects all later statements, which would otherwise run in the next record's transaction. */
  revokeAccess(): void {
    this.#isAccessible = false;
    this.#shared?.revoke();
  }

  /**
   * Terminates the backend from another connection: this one may be blocked in a statement or partitioned,
   * and closing it would then not release the locks. Returns whether another backend was waiting for those
   * locks.
   */
  async terminate(): Promise<boolean> {
    const { isEmbedded, workerPool } = this.database;
    const { pid, began } = this.backend;
    this.revokeAccess();
    try {
      if (isEmbedded) return false;
      const [, [terminated]] = await workerPool.runInTransaction<[unknown, { blocking: boolean }[]]>([
        USE_LOGIN_ROLE,
        sql`
        select blocking, pg_terminate_backend(pid) from (
          select pid, exists (
            select from pg_stat_activity waiter
            where waiter.wait_event_type = 'Lock' and target.pid = any(pg_blocking_pids(waiter.pid))
          ) as blocking
          from pg_stat_activity target where pid = ${pid} and xact_start = ${began}::timestamptz offset 0
        ) target`,
      ]);
      return terminated?.blocking ?? false;
    } catch {
      // The transaction's `idle_in_transaction_session_timeout` is the fallback.
      return false;
    } finally {
      this.connection.destroy();
    }
  }

  /** Nothing is prepared, since a prepared statement would keep the parameter types of another schema. */
  async #sendInScope(
    { fallbackGuard, setSearchPath }: SchemaScope,
    config: HandlerQueryConfig,
    values: unknown[],
  ): Promise<pg.QueryResult> {
    const { client } = this.connection;
    const result = await runHandlerQuery(client, config, values, false);
    // The guard comes first, so that it sees the search path that the statement has left.
    const followUps = resetsSetting(config.text, "search_path")
      ? [...fallbackGuard, setSearchPath]
      : fallbackGuard;
    for (const { text, values } of followUps)
      if (this.#isAccessible) await runHandlerQuery(client, { text }, [...values], false);
    return result;
  }
}

/** The error for a handler that has returned although its transaction was aborted. */
export function createAbortedTransactionError(owner: "record" | "job"): DuesweepError {
  return new DuesweepError(
    `A statement in the ${owner}'s transaction failed, and the handler caught the error and returned. ` +
      "Nothing was committed. Let the error through, or run that statement in tx.transaction().",
  );
}

function createEndedError({ pid }: BackendTransactionId): DuesweepError {
  return new DuesweepError(
    `This handler's transaction has ended. Await every use of tx before the handler returns. The statement was not sent to backend pid ${pid}.`,
  );
}
