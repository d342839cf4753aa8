import type { Connection } from "../database/connection.ts";
import type { Database } from "../database/database.ts";
import type { Notifier } from "../database/notifier.ts";
import { buildAdvisoryLockSql, markPrepared, NOW, type QueryExecutor, sql } from "../database/sql.ts";
import type { InsertBatch } from "../queue/insert-options.ts";
import type { InsertStore } from "../queue/store/insert-store.ts";
import type { LaneStore } from "../queue/store/lane-store.ts";
import type { RecurringTask } from "./recurring-task.ts";

export interface RunDependencies {
  queueDatabase: Database;
  laneStore: LaneStore;
  insertStore: InsertStore;
  notifier: Notifier;
}

const SELECT_NOW_MS = markPrepared(sql`select floor(extract(epoch from ${NOW}) * 1000)::float8 as now`);

export async function readDatabaseTime(session: QueryExecutor): Promise<Date> {
  const [row] = await session.query<{ now: number }>(SELECT_NOW_MS);
  return new Date(row?.now as number);
}

/** Runs `callback` in a transaction that holds the advisory lock "ticks", and passes it the database's time. */
export function withTicksLocked<Result>(
  database: Database,
  callback: (connection: Connection, now: Date) => Promise<Result>,
): Promise<Result> {
  return database.workerPool.transaction(async (connection) => {
    const [, timeRows] = await connection.batch([buildAdvisoryLockSql(database, "ticks"), SELECT_NOW_MS]);
    return callback(connection, new Date(timeRows?.[0]?.now as number));
  });
}

/**
 * Enqueues the runs. A run is coalesced with an unstarted run of its task, but not with one that is running, has
 * failed or waits for a retry.
 */
export async function enqueueRuns(
  { laneStore, insertStore }: RunDependencies,
  connection: Connection,
  runs: InsertBatch[],
): Promise<void> {
  if (runs.length === 0) return;
  const coalescedLanes = await laneStore.updateUnstartedRuns(connection, runs);
  const newRuns = runs.filter(({ placement }) => !coalescedLanes.has(placement.lane));
  if (newRuns.length > 0) await insertStore.insertRuns(connection, newRuns);
}

/** Enqueues a run of each task now, regardless of its schedule. */
export async function enqueueRunsNow(
  dependencies: RunDependencies,
  tasks: Pick<RecurringTask, "run">[],
): Promise<void> {
  await withTicksLocked(dependencies.queueDatabase, (connection, now) =>
    enqueueRuns(
      dependencies,
      connection,
      tasks.map((task) => task.run(now)),
    ),
  );
  dependencies.notifier.emitLocal("blocked_jobs_changed");
}
