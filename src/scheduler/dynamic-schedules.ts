import type { Database } from "../database/database.ts";
import { sql } from "../database/sql.ts";
import type { InsertBatch } from "../queue/insert-options.ts";
import { formatScheduleLane } from "../queue/lanes.ts";
import { parseSchedule, type Schedule } from "../schedule/schedule.ts";
import { withTicksLocked } from "./enqueue-runs.ts";
import type { RecurringTask } from "./recurring-task.ts";
import { buildScheduleRow, readTicks, type ScheduleRow, writeTicks } from "./schedule-store.ts";

/** Stored in full in `ticks.definition`, so that any scheduler can enqueue a run without the job's definition. */
export interface DynamicScheduleDefinition {
  catchUp: boolean;
  run: InsertBatch;
}

/** Calls that share `parsedSchedules` parse each distinct schedule once. */
export function toRecurringTask(
  { name, schedule: text, timeZone, definition }: ScheduleRow,
  parsedSchedules = new Map<string, Schedule>(),
): RecurringTask {
  const { catchUp, run } = definition as DynamicScheduleDefinition;
  const schedule = parsedSchedules.getOrInsertComputed(`${timeZone} ${text}`, () =>
    parseSchedule(text, { timeZone }),
  );
  return { name, schedule, catchUp, run: () => run };
}

/** Idempotent, so it is safe to call at every start. Returns the time of the next tick. */
export function addSchedule(
  database: Database,
  name: string,
  schedule: Schedule,
  definition: DynamicScheduleDefinition,
): Promise<Date> {
  return withTicksLocked(database, async (connection, now) => {
    const [storedRow] = await readTicks(database, connection, sql`name = ${formatScheduleLane(name)}`);
    const task = {
      name: formatScheduleLane(name),
      schedule,
      catchUp: definition.catchUp,
      run: () => definition.run,
    };
    const row = { ...buildScheduleRow(task, storedRow, now), definition };
    await writeTicks(database, connection, [row]);
    return row.nextAt;
  });
}

/** Returns whether the schedule existed. */
export function removeSchedule(database: Database, name: string): Promise<boolean> {
  return withTicksLocked(database, async (connection) => {
    const deletedRows = await connection.query(sql`
      delete from ${database.schema}.ticks where name = ${formatScheduleLane(name)} returning name`);
    return deletedRows.length > 0;
  });
}
