// Restores many records, so that a record that cannot be restored does not hold back the others.

import type { Connection } from "../../../database/connection.ts";
import type { Database } from "../../../database/database.ts";
import { json, NOW, sql } from "../../../database/sql.ts";
import { DuesweepError } from "../../../errors.ts";
import { type AuditWriter, formatAuditTableName, type RowCounts } from "../../audit/audit-writer.ts";
import type { DuePredicate } from "../../rule/predicate.ts";
import type { RecordKey } from "../../rule/record-key.ts";
import type { RequiredDeletion } from "./archived-references.ts";
import type { DeletionRef } from "./deletion-store.ts";
import { RestoreConflictError } from "./restore-conflict.ts";
import {
  listRequiredDeletions,
  type RestoredTable,
  type RestoreResult,
  restoreDeletions,
} from "./restore-deletions.ts";

export interface RestoreReport {
  /** `rowCount` counts inserted rows, and rows in which a nulled value was written back. */
  restored: { key: string; rowCount: number }[];
  /** Nothing of these records was restored. */
  failed: { key: string; reason: string }[];
  /** One sentence for each way in which the restored rows differ from their copies. */
  warnings: string[];
}

/** The unpaused sweeps that delete from the records' table, and the key by which the records are found in it. */
export interface DueGuard {
  key: RecordKey;
  /** The prefix of the stored keys. It differs from that of `key` if their schema has been renamed. */
  storedKeyPrefix: string;
  predicates: DuePredicate[];
}

export interface RestorerDependencies {
  database: Database;
  dueGuard: DueGuard | undefined;
  auditWriter: AuditWriter | undefined;
}

class StillDueError extends DuesweepError {
  readonly keys: string[];

  constructor(sweepName: string, keys: string[]) {
    super(
      `it is still due, so the sweep "${sweepName}" would take it again. Pause the sweep with "duesweep pause ${sweepName}", ` +
        "restore the record, update it so that it is no longer due, and resume the sweep",
    );
    this.keys = keys;
  }
}

const PAGE_SIZE = 200;
/** Isolates one conflict in three levels, and adds a fifth to the transactions if every record has one. */
const SPLIT_FACTOR = 6;
const MAX_NAMED_RECORDS = 5;
const NOT_RESTORABLE_REASON = "it has just been restored, or its copies have just expired";

export class Restorer {
  readonly #dependencies: RestorerDependencies;
  readonly #report: RestoreReport = { restored: [], failed: [], warnings: [] };
  /** The deletions that have no outcome yet, by key. */
  readonly #pending: Map<string, DeletionRef>;

  /** `deletions` have distinct keys. Newest first, their order is the reverse of the deletions' own. */
  constructor(dependencies: RestorerDependencies, deletions: DeletionRef[]) {
    this.#dependencies = dependencies;
    this.#pending = new Map(deletions.map((deletion) => [deletion.key, deletion]));
  }

  async restoreAll(): Promise<RestoreReport> {
    while (this.#pending.size > 0) await this.#restorePage(this.#pending.values().take(PAGE_SIZE).toArray());
    return { ...this.#report, warnings: [...new Set(this.#report.warnings)] };
  }

  /** Gives each of `deletions` an outcome. A page with a conflict is split, in order, to isolate its records. */
  async #restorePage(deletions: DeletionRef[]): Promise<void> {
    const page = deletions.filter(({ key }) => this.#pending.has(key));
    if (page.length <= 1) return page[0] && this.#restoreWithParents(page[0]);
    const partSize = (await this.#tryRestore(page)) ? Math.ceil(page.length / SPLIT_FACTOR) : page.length;
    for (let offset = 0; offset < page.length; offset += partSize)
      await this.#restorePage(page.slice(offset, offset + partSize));
  }

  /** Adds the selected records whose copies include its missing parents, so that records that reference each other succeed. */
  async #restoreWithParents(deletion: DeletionRef): Promise<void> {
    for (let group = [deletion]; this.#pending.has(deletion.key);) {
      const conflict = await this.#tryRestore(group);
      group = group.filter(({ key }) => this.#pending.has(key));
      if (!conflict) continue;
      const required = conflict.isMissingParent
        ? await listRequiredDeletions(this.#dependencies.database, group)
        : [];
      const unselected = required.filter(
        ({ key, archiveId }) => this.#pending.get(key)?.archiveId !== archiveId,
      );
      if (required.length > 0 && unselected.length === 0) group.push(...required);
      else this.#markFailed([deletion.key], conflict.message + describeRequiredDeletions(unselected));
    }
  }

  /** Returns the conflict, if there was one. Otherwise at least one record of `group` now has an outcome. */
  async #tryRestore(group: DeletionRef[]): Promise<RestoreConflictError | undefined> {
    try {
      const { records, warnings } = await restoreDeletions(this.#dependencies.database, group, {
        onRestored: (transaction, result) => this.#validateAndAudit(transaction, result),
      });
      for (const [key, tables] of records) {
        const rowCount = tables.reduce((sum, table) => sum + table.insertedCount + table.updatedCount, 0);
        this.#report.restored.push({ key, rowCount });
        this.#pending.delete(key);
      }
      this.#report.warnings.push(...warnings);
      this.#markFailed(
        group.map(({ key }) => key),
        NOT_RESTORABLE_REASON,
      );
    } catch (error) {
      if (error instanceof RestoreConflictError) return error;
      if (!(error instanceof StillDueError)) throw error;
      this.#markFailed(error.keys, error.message);
    }
    return undefined;
  }

  /** A rule may read the record's other rows, so it is evaluated on the restored data. */
  async #validateAndAudit(transaction: Connection, { records }: RestoreResult): Promise<void> {
    const { dueGuard, auditWriter } = this.#dependencies;
    for (const predicate of dueGuard?.predicates ?? []) {
      const { key, storedKeyPrefix } = dueGuard as DueGuard;
      const keys = [...records.keys()].map(
        (storedKey) => key.prefix + storedKey.slice(storedKeyPrefix.length),
      );
      const dueRows = await transaction.query<{ key: string }>(sql`
        select ${key.text} as key from ${predicate.rule.table.sql}
        where ${key.buildInCondition(json(keys))} and ${predicate.buildRecheckCondition(NOW)}`);
      if (dueRows.length > 0)
        throw new StillDueError(
          predicate.rule.name,
          dueRows.map((row) => storedKeyPrefix + key.removePrefix(row.key)),
        );
    }
    if (!auditWriter) return;
    await transaction.query(
      auditWriter.buildInsertSql(
        [...records].map(([key, tables]) => ({ key, outcome: "restored", rowCounts: toRowCounts(tables) })),
      ),
    );
  }

  /** Ignores a key that already has an outcome. */
  #markFailed(keys: string[], reason: string): void {
    for (const key of keys) if (this.#pending.delete(key)) this.#report.failed.push({ key, reason });
  }
}

function toRowCounts(tables: RestoredTable[]): RowCounts {
  return Object.fromEntries(
    tables.map(({ table, insertedCount, updatedCount }) => [
      formatAuditTableName(table),
      {
        ...(insertedCount > 0 && { restored: insertedCount }),
        ...(updatedCount > 0 && { updated: updatedCount }),
      },
    ]),
  );
}

function describeRequiredDeletions(required: RequiredDeletion[]): string {
  if (required.length === 0) return "";
  const names = required.slice(0, MAX_NAMED_RECORDS).map(({ key, sweep }) => `${key} of "${sweep}"`);
  if (required.length > names.length) names.push("others");
  return `. It references rows that were deleted with the record ${names.join(", ")}. Restore that first, or name all of the keys in one restore`;
}
