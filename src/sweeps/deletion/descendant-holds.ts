// No pass selects the due descendants that a record brings with it, so the sweep's holds are applied to them here.

import type { Database } from "../../database/database.ts";
import { sql } from "../../database/sql.ts";
import type { Attempt } from "../../queue/worker/attempt.ts";
import type { CompiledSweep } from "../compiled-sweep.ts";
import { HeldRecords } from "../holds/held-records.ts";
import { exceedsThreshold, type HoldState, readHoldState } from "../holds/hold-state.ts";
import { countDueRows, TableRecords } from "../holds/reviewed-records.ts";
import { InvalidRowFilter } from "../invalid-rows/invalid-row-filter.ts";
import { CONFIGURE_SCAN } from "../locks/lock-timeout.ts";
import { readDatabaseTimestamp } from "../pass/due-key-scanner.ts";
import type { RecordBatch } from "../record/record-batch.ts";
import { discoverSchemas, type TenantSchema } from "../schemas/discovery.ts";
import { SchemaReader } from "../schemas/schema-reader.ts";

export interface DescendantHoldDependencies {
  appDatabase: Database;
  queueDatabase: Database;
}

/** What one pass or job may take under `hold_above` before it counts the due records again. */
interface Allowance {
  /** The sweep whose records were counted. Under `schemas`, each schema has its own. */
  sweep: CompiledSweep | undefined;
  remainingCount: number;
  takenCount: number;
  /** All schemas of the rule, once a percentage has needed them. */
  schemas?: TenantSchema[];
}

export class DescendantHolds {
  readonly #dependencies: DescendantHoldDependencies;
  readonly #allowances = new WeakMap<Attempt, Allowance>();

  constructor(dependencies: DescendantHoldDependencies) {
    this.#dependencies = dependencies;
  }

  /** Returns those of `keys` that are held, or that the next review would hold. The caller must hold no connection. */
  async findHeldKeys(batch: RecordBatch, keys: string[]): Promise<Set<string>> {
    const { sweep } = batch;
    const { schema, workerPool } = this.#dependencies.appDatabase;
    const state = await readHoldState(workerPool, schema, sweep);
    const heldRecords = new HeldRecords(workerPool, schema, sweep.name, state.approvedHoldIds);
    const heldKeys = state.hasHeldRecords ? await heldRecords.findUnapproved(keys) : new Set<string>();
    if (!sweep.entry.sweep.holdAbove) return heldKeys;
    const approvedKeys = state.hasHeldRecords ? await heldRecords.findApproved(keys) : new Set<string>();
    const unapprovedKeys = new Set(keys).difference(approvedKeys);
    const isAllowed = await this.#tryTake(batch, state, unapprovedKeys.difference(heldKeys).size);
    return isAllowed ? heldKeys : unapprovedKeys;
  }

  async #tryTake(batch: RecordBatch, state: HoldState, keyCount: number): Promise<boolean> {
    if (keyCount === 0) return true;
    const allowance = this.#allowances.getOrInsert(batch.attempt, {
      sweep: undefined,
      remainingCount: 0,
      takenCount: 0,
    });
    if (allowance.sweep !== batch.sweep || allowance.remainingCount < keyCount) {
      const dueCount = await this.#countWithinThreshold(batch, state, allowance);
      if (dueCount === undefined) return false;
      Object.assign(allowance, { sweep: batch.sweep, remainingCount: dueCount });
    }
    allowance.remainingCount -= keyCount;
    allowance.takenCount += keyCount;
    return true;
  }

  /** Counts the due records as a review does. Undefined if they exceed `hold_above`, with `takenCount` for a count. */
  async #countWithinThreshold(
    batch: RecordBatch,
    state: HoldState,
    allowance: Allowance,
  ): Promise<number | undefined> {
    const { appDatabase, queueDatabase } = this.#dependencies;
    const database = batch.sweep.scopedDatabase ?? appDatabase;
    const { holdAbove = { count: Number.POSITIVE_INFINITY } } = batch.sweep.entry.sweep;
    const cutoff = { timestamp: await readDatabaseTimestamp(database), pass: batch.pass };
    const throwIfAborted = (): void => batch.controller.throwIfAborted();
    const now = sql`${cutoff.timestamp}::timestamptz`;
    const invalidRows = new InvalidRowFilter(database, batch.sweep, now, throwIfAborted);
    const { total, isExceeded } = await invalidRows.run((sweep) =>
      database.longRunningPool.transaction(async (connection) =>
        database.runInTransactionContext(connection.client, async () => {
          await connection.query(CONFIGURE_SCAN);
          const input = { queueDatabase, sweep, cutoff, state, throwIfAborted };
          const records = new TableRecords(connection, input);
          const heldRecords = new HeldRecords(connection, database.schema, sweep.name, state.approvedHoldIds);
          const { total } = await countDueRows(heldRecords.filterUnapproved(records.scanDue(cutoff, false)));
          const count = "count" in holdAbove ? total + allowance.takenCount : total;
          const isExceeded = await exceedsThreshold(connection, sweep.predicate.rule.table, count, holdAbove);
          return { total, isExceeded };
        }),
      ),
    );
    if (!isExceeded) return total;
    if (!database.scope || "count" in holdAbove) return undefined;

    // The percentage is of the rows in all schemas, so a small schema may exceed it on its own.
    const { entry } = batch.sweep;
    const reader = new SchemaReader(appDatabase, { pool: "longRunningPool", throwIfAborted });
    allowance.schemas ??= await discoverSchemas(appDatabase, reader.session, entry);
    const schemas = allowance.schemas.filter(({ problem }) => !problem);
    const count = total + allowance.takenCount;
    return (await reader.exceedsThreshold(schemas, entry.sweep.table, count, holdAbove)) ? undefined : total;
  }
}
