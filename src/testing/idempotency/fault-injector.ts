import { EventEmitter } from "node:events";
import type pg from "pg";
import { DuesweepError } from "../../errors.ts";
import { Mutex } from "../../util/mutex.ts";

type Query = string | pg.QueryConfig;
type QueryCallback = (error: unknown, result?: unknown) => void;

interface Transaction {
  savepoint: string;
  /** The index of its first entry in the replay log. */
  logIndex: number;
}

const MAX_STATEMENT_COUNT = 500;

/**
 * Routes the statements of one attempt to a client whose transaction will be rolled back, and simulates a crash
 * at one of them. The handler's own transactions become savepoints.
 */
export class FaultInjector {
  /** The text of each statement that the handler tried to send, up to the fault. */
  readonly statements: string[] = [];
  hasInjectedFault = false;
  readonly #client: pg.ClientBase;
  readonly #faultIndex: number;
  readonly #openTransactions = new Set<Transaction>();
  readonly #replayLog: { transaction: Transaction | undefined; send(): Promise<unknown> }[] = [];
  readonly #mutex = new Mutex();

  /** The statement at `faultIndex` and all later ones fail. */
  constructor(client: pg.ClientBase, faultIndex: number) {
    this.#client = client;
    this.#faultIndex = faultIndex;
  }

  /** Throws if the statement is at or after `faultIndex`. */
  countStatement(text: string): void {
    if (!this.hasInjectedFault) this.statements.push(text);
    this.hasInjectedFault ||= this.statements.length > this.#faultIndex;
    if (this.hasInjectedFault)
      throw new DuesweepError(
        `assertIdempotent() interrupted the handler at statement ${this.#faultIndex + 1}.`,
      );
    if (this.statements.length > MAX_STATEMENT_COUNT) {
      throw new DuesweepError(
        `assertIdempotent() supports handlers of up to ${MAX_STATEMENT_COUNT} statements. Use less data.`,
      );
    }
  }

  /** Returns a stub of a pool's client, with its own transaction state. */
  createClient(): pg.PoolClient {
    let transaction: Transaction | undefined;
    const send = async (query: Query, values: unknown[] | undefined): Promise<unknown> => {
      const text = (typeof query === "string" ? query : query.text).trim();
      this.countStatement(text);
      if (/^(begin|start transaction)\b/i.test(text)) transaction = await this.#beginTransaction();
      else if (!/^(commit|rollback);?$/i.test(text)) return this.#sendAndLog(transaction, query, values);
      else if (transaction) {
        if (/^rollback/i.test(text)) await this.#rollBackTransaction(transaction);
        this.#openTransactions.delete(transaction);
        transaction = undefined;
      }
      return { rows: [] };
    };
    const query = (query: Query, values?: unknown[], callback?: QueryCallback): Promise<unknown> => {
      if (typeof query !== "string" && "submit" in query) {
        throw new DuesweepError(
          "assertIdempotent() supports queries and enqueues, but not cursors or admin operations.",
        );
      }
      const resultPromise = this.#mutex.runExclusive(() => send(query, values));
      if (callback) resultPromise.then((result) => callback(undefined, result), callback);
      return resultPromise;
    };
    return Object.assign(new EventEmitter(), { query, release: () => {} }) as unknown as pg.PoolClient;
  }

  async rollBackOpenTransactions(): Promise<void> {
    await this.#mutex.waitUntilIdle();
    for (const transaction of [...this.#openTransactions].reverse())
      await this.#rollBackTransaction(transaction);
  }

  async #beginTransaction(): Promise<Transaction> {
    const transaction = { savepoint: `duesweep_${this.statements.length}`, logIndex: this.#replayLog.length };
    this.#openTransactions.add(transaction);
    await this.#sendAndLog(transaction, `savepoint ${transaction.savepoint}`);
    return transaction;
  }

  async #sendAndLog(
    transaction: Transaction | undefined,
    query: Query,
    values?: unknown[],
  ): Promise<unknown> {
    const send = (): Promise<unknown> => this.#client.query(query, values);
    const result = await (transaction ? send() : this.#sendInSavepoint(send));
    this.#replayLog.push({ transaction, send });
    return result;
  }

  // Emulates autocommit: outside a transaction, a handler may catch a statement's error and continue.
  async #sendInSavepoint(send: () => Promise<unknown>): Promise<unknown> {
    await this.#client.query("savepoint duesweep_statement");
    return send().catch(async (error: unknown) => {
      await this.#client.query("rollback to duesweep_statement");
      throw error;
    });
  }

  // The handler's writes on other clients since the savepoint would survive a real rollback, so they are replayed.
  async #rollBackTransaction(transaction: Transaction): Promise<void> {
    await this.#client.query(`rollback to ${transaction.savepoint}`);
    for (const entry of this.#replayLog.slice(transaction.logIndex)) {
      if (entry.transaction === transaction) entry.send = async () => {};
      await entry.send();
    }
  }
}
