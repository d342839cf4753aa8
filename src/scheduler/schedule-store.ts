import type { Database } from "../database/database.ts";
import { json, markPrepared, NOW, type QueryExecutor, type Sql, sql, textArray } from "../database/sql.ts";
import { parseSchedule, type Schedule } from "../schedule/schedule.ts";
import { withTicksLocked } from "./enqueue-runs.ts";
import { getEarliestRunTime, type RecurringTask } from "./recurring-task.ts";

export interface ScheduleRow {
  name: string;
  schedule: string;
  timeZone: string;
  revision: string | null;
  nextAt: Date;
  lastAt: Date | null;
  missed: number;
  definition: unknown;
}

export async function readTicks(
  { schema }: Database,
  session: QueryExecutor,
  condition: Sql,
): Promise<ScheduleRow[]> {
  return session.query<ScheduleRow>(sql`
    select name, schedule, time_zone as "timeZone", revision, next_at as "nextAt", last_at as "lastAt",
      missed::float8, definition
    from ${schema}.ticks where ${condition} order by next_at, name`);
}

/** Matches the rows of `tasks` and of all dynamic schedules. */
export function buildTaskNamesCondition(tasks: RecurringTask[]): Sql {
  return sql`(definition is not null or name = any(${buildTaskNamesSql(tasks)}))`;
}

export async function readNextTickDelayMs(
  { schema, workerPool: pool }: Database,
  tasks: RecurringTask[],
): Promise<number | null> {
  const [row] = await pool.query<{ delayMs: number | null }>(
    markPrepared(sql`
      select extract(epoch from min(next_at) - ${NOW})::float8 * 1000 as "delayMs"
      from ${schema}.ticks where ${buildTaskNamesCondition(tasks)}`),
  );
  return row?.delayMs ?? null;
}

export async function writeTicks(
  { schema }: Database,
  session: QueryExecutor,
  rows: ScheduleRow[],
): Promise<void> {
  if (rows.length === 0) return;
  await session.query(sql`
    insert into ${schema}.ticks (name, schedule, time_zone, revision, next_at, last_at, missed, definition)
    select * from json_to_recordset(${json(rows)}) as tick (
      name text, schedule text, "timeZone" text, revision text,
      "nextAt" timestamptz, "lastAt" timestamptz, missed bigint, definition json)
    on conflict (name) do update set
      (schedule, time_zone, revision, next_at, last_at, missed, definition) = (
        excluded.schedule, excluded.time_zone, excluded.revision,
        excluded.next_at, excluded.last_at, excluded.missed, excluded.definition)`);
}

/**
 * Prefers the stored schedule. Otherwise an old process in a rolling deploy would compute the next tick from an
 * outdated schedule.
 */
export function getActiveSchedule({ schedule }: RecurringTask, stored: ScheduleRow): Schedule {
  return matchesStoredSchedule(schedule, stored)
    ? schedule
    : parseSchedule(stored.schedule, { timeZone: stored.timeZone });
}

/** The row to store for `task`, given its current row. */
export function buildScheduleRow(
  task: RecurringTask,
  stored: ScheduleRow | undefined,
  now: Date,
): ScheduleRow {
  const { name, schedule, revision = null } = task;
  // A tick that is already due survives a change of schedule, so that its run is not lost.
  const scheduledAt =
    stored && (matchesStoredSchedule(schedule, stored) || stored.nextAt <= now)
      ? stored.nextAt
      : schedule.next(now);
  const runsImmediately = task.catchUp && revision !== null && revision !== stored?.revision;
  const earliestAt = runsImmediately ? getEarliestRunTime(task, now) : scheduledAt;
  return {
    name,
    schedule: schedule.text,
    timeZone: schedule.timeZone,
    revision,
    nextAt: new Date(Math.min(earliestAt.getTime(), scheduledAt.getTime())),
    lastAt: stored?.lastAt ?? null,
    missed: stored?.missed ?? 0,
    definition: null,
  };
}

/** Inserts a row for each new task, and updates the rows of changed tasks. */
export function syncTicks(database: Database, tasks: RecurringTask[]): Promise<void> {
  return withTicksLocked(database, (session, now) =>
    rewriteTicks(database, session, tasks, (task, stored) => buildScheduleRow(task, stored, now)),
  );
}

/** Call it within `withTicksLocked`. */
export async function rewriteTicks(
  database: Database,
  session: QueryExecutor,
  tasks: RecurringTask[],
  buildRow: (task: RecurringTask, stored: ScheduleRow | undefined) => ScheduleRow,
): Promise<void> {
  const storedRows = await readTicks(database, session, sql`name = any(${buildTaskNamesSql(tasks)})`);
  const rowsByName = new Map(storedRows.map((row) => [row.name, row]));
  const rows = tasks.map((task) => buildRow(task, rowsByName.get(task.name)));
  await writeTicks(database, session, rows);
}

function buildTaskNamesSql(tasks: RecurringTask[]): Sql {
  return textArray(tasks.map(({ name }) => name));
}

function matchesStoredSchedule({ text, timeZone }: Schedule, stored: ScheduleRow): boolean {
  return stored.schedule === text && stored.timeZone === timeZone;
}
