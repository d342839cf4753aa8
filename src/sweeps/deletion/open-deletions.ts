import type { Database } from "../../database/database.ts";
import { json, sql } from "../../database/sql.ts";
import type { Logger } from "../../util/logger.ts";
import { getAuditWriter } from "../audit/audit-writer.ts";
import type { CompiledSweep } from "../compiled-sweep.ts";
import { createScanSession } from "../locks/lock-timeout.ts";
import type { RecordOutcome } from "../record/record-outcomes.ts";
import {
  buildFinishDeletionSql,
  buildListOpenDeletionsSql,
  type OpenDeletion,
} from "./archive/deletion-store.ts";
import { rollBackDeletion } from "./archive/restore-deletions.ts";
import type { BatchProgress } from "./large-record.ts";

export type UnfinishedDeletion = OpenDeletion<BatchProgress>;

/** The sweep's deletions in batches that are in progress or partial: those of `keys`, or all. */
export async function listOpenDeletions(
  { schema, workerPool }: Database,
  { name, predicate }: CompiledSweep,
  keys?: string[],
): Promise<UnfinishedDeletion[]> {
  const deletions = await workerPool.query<UnfinishedDeletion>(buildListOpenDeletionsSql(schema, name, keys));
  return deletions.filter(({ key }) => key.startsWith(predicate.rule.key.prefix));
}

/**
 * Puts back what the batches of `deletion` have removed. If that is impossible, stores and returns the outcome
 * `partial`, unless the record's own row is gone. The caller must hold no connection.
 */
export async function rollBackBatches(
  { appDatabase: unscopedDatabase, logger }: { appDatabase: Database; logger: Logger },
  sweep: CompiledSweep,
  deletion: UnfinishedDeletion,
  jobId?: string,
): Promise<RecordOutcome[]> {
  const appDatabase = sweep.scopedDatabase ?? unscopedDatabase;
  const { archiveId, key, progress } = deletion;
  const result = await rollBackDeletion(appDatabase, { archiveId, key });
  const fields = { entry: sweep.name, key };
  if (result.outcome === "restored")
    logger.info("An unfinished deletion was rolled back, and its rows are restored", fields);
  if (result.outcome !== "partial") return [];
  if (result.isMissingParent && !(await hasRecordRow(appDatabase, sweep, key))) {
    await finishDeletion(appDatabase, sweep, deletion);
    logger.info("An unfinished deletion has ended, because the record's row no longer exists", fields);
    return [];
  }
  if (deletion.state === "partial") return [];

  logger.error("An unfinished deletion could not be rolled back, so the copies of its rows are kept", {
    ...fields,
    reason: result.reason,
  });
  const { batchCount: rounds = 0, rowCounts, dueMark } = progress ?? {};
  const auditInsert = getAuditWriter(sweep)?.buildInsertSql([
    { key, outcome: "partial", dueMark, rowCounts },
  ]);
  await appDatabase.workerPool.runInTransaction([
    sql`insert into ${appDatabase.schema}.record_outcomes (sweep, key, outcome, rounds, job_id)
      values (${sweep.name}, ${key}, 'partial', ${rounds}, ${jobId})`,
    ...(auditInsert ? [auditInsert] : []),
  ]);
  return [{ key, outcome: "partial", rounds }];
}

export async function hasRecordRow(
  { longRunningPool }: Database,
  { predicate }: CompiledSweep,
  recordKey: string,
): Promise<boolean> {
  const { table, key } = predicate.rule;
  const rows = await createScanSession(longRunningPool).query(
    sql`select from ${table.sql} where ${key.buildInCondition(json([recordKey]))}`,
  );
  return rows.length > 0;
}

/** Without the record's row nothing can be put back. As `partial`, its copies and deferred jobs would never expire. */
function finishDeletion(
  { schema, recordPool }: Database,
  sweep: CompiledSweep,
  deletion: UnfinishedDeletion,
): Promise<void> {
  const { dueMark, rowCounts } = deletion.progress ?? {};
  const auditInsert = getAuditWriter(sweep)?.buildInsertSql([
    { key: deletion.key, outcome: "handled", dueMark, rowCounts },
  ]);
  return recordPool.transaction(async (transaction) => {
    const finishedRows = await transaction.query(
      buildFinishDeletionSql(schema, deletion, sweep.deletionPlan?.action.archiveFor),
    );
    if (auditInsert && finishedRows.length > 0) await transaction.query(auditInsert);
  });
}
