import { sql } from "../database/sql.ts";
import type { ErrorReporter } from "../errors.ts";
import type { EventSink } from "../queue/events.ts";
import type { InsertBatch } from "../queue/insert-options.ts";
import type { Schedule } from "../schedule/schedule.ts";
import type { Logger } from "../util/logger.ts";
import { PollingLoop, type Service } from "../util/polling-loop.ts";
import { toRecurringTask } from "./dynamic-schedules.ts";
import type { RunDependencies } from "./enqueue-runs.ts";
import { enqueueRuns, withTicksLocked } from "./enqueue-runs.ts";
import {
  getEarliestRunTime,
  MAX_ON_TIME_DELAY_MS,
  type RecurringTask,
  type SchedulerEvents,
} from "./recurring-task.ts";
import {
  buildTaskNamesCondition,
  getActiveSchedule,
  readNextTickDelayMs,
  readTicks,
  type ScheduleRow,
  writeTicks,
} from "./schedule-store.ts";

export interface SchedulerDependencies extends RunDependencies {
  events: EventSink<SchedulerEvents>;
  logger: Logger;
  reportError: ErrorReporter;
}

interface TickResult {
  tick: ScheduleRow;
  /** The time of the due tick. */
  at: Date;
  missed: number;
  run: InsertBatch | undefined;
  /** The tick was moved to a later time, such as the next opening of its task's window. */
  isDeferred: boolean;
}

const POLL_INTERVAL_MS = 1000;
const UNUSABLE_SCHEDULE_DELAY_MS = 60_000;
const MAX_MISSED_COUNT = 100;
const TICK_BATCH_SIZE = 200;

/**
 * Enqueues a run for each due tick. Advancing a tick and enqueuing its run are one transaction, so no leader is
 * needed.
 */
export class Scheduler implements Service {
  readonly #dependencies: SchedulerDependencies;
  readonly #getTasks: () => RecurringTask[];
  readonly #loop: PollingLoop;

  constructor(dependencies: SchedulerDependencies, getTasks: () => RecurringTask[]) {
    this.#dependencies = dependencies;
    this.#getTasks = getTasks;
    this.#loop = new PollingLoop(
      () => this.#poll(),
      (error) => dependencies.reportError("Scheduler", error),
    );
  }

  start(): void {
    this.#loop.start();
  }

  stop(): Promise<void> {
    return this.#loop.stop();
  }

  wake(): void {
    this.#loop.wake();
  }

  /** Advances every due tick and enqueues its run. Returns the lanes of the runs. */
  async enqueueDueTasks(tasks: RecurringTask[]): Promise<string[]> {
    const lanes = new Set<string>();
    for (let tickCount = TICK_BATCH_SIZE; tickCount === TICK_BATCH_SIZE;) {
      const results = await this.#advanceDueTicks(tasks);
      for (const result of results) this.#reportTick(result);
      for (const { run } of results) if (run) lanes.add(run.placement.lane);
      this.#dependencies.notifier.emitLocal("blocked_jobs_changed");
      tickCount = results.length;
    }
    return [...lanes];
  }

  async #poll(): Promise<number> {
    const tasks = this.#getTasks();
    const delayMs = (await readNextTickDelayMs(this.#dependencies.queueDatabase, tasks)) ?? POLL_INTERVAL_MS;
    if (delayMs > 0) return Math.min(Math.ceil(delayMs), POLL_INTERVAL_MS);
    await this.enqueueDueTasks(tasks);
    return 0;
  }

  #advanceDueTicks(tasks: RecurringTask[]): Promise<TickResult[]> {
    const { queueDatabase: database } = this.#dependencies;
    const tasksByName = new Map(tasks.map((task) => [task.name, task]));
    return withTicksLocked(database, async (connection, now) => {
      const dueRows = await readTicks(
        database,
        connection,
        sql`name in (
        select name from ${database.schema}.ticks where next_at <= ${now} and ${buildTaskNamesCondition(tasks)}
        order by next_at limit ${TICK_BATCH_SIZE})`,
      );
      const parsedSchedules = new Map<string, Schedule>();
      const getTask = (tick: ScheduleRow): RecurringTask =>
        tasksByName.get(tick.name) ?? toRecurringTask(tick, parsedSchedules);
      const results = dueRows.map((tick) => this.#tryAdvanceTick(getTask, tick, now));
      await writeTicks(
        database,
        connection,
        results.map(({ tick }) => tick),
      );
      await enqueueRuns(
        this.#dependencies,
        connection,
        results.flatMap(({ run }) => run ?? []),
      );
      return results;
    });
  }

  /** A stored schedule that this version cannot parse is postponed, so that it delays no other tick. */
  #tryAdvanceTick(getTask: (tick: ScheduleRow) => RecurringTask, stored: ScheduleRow, now: Date): TickResult {
    try {
      return advanceTick(getTask(stored), stored, now);
    } catch (error) {
      this.#dependencies.reportError(`The stored schedule of "${stored.name}"`, error);
      const tick = { ...stored, nextAt: new Date(now.getTime() + UNUSABLE_SCHEDULE_DELAY_MS) };
      return { tick, at: stored.nextAt, missed: 0, run: undefined, isDeferred: true };
    }
  }

  #reportTick({ tick: { name }, at, missed, run, isDeferred }: TickResult): void {
    if (isDeferred) return;
    const { events, logger } = this.#dependencies;
    if (run) {
      events.emit("tick", { name, at, missed });
      return;
    }
    logger.warn("A tick was over five minutes late and was skipped, as catch_up is false", {
      entry: name,
      at,
    });
    events.emit("tick:skipped", { name, at });
  }
}

/** Missed ticks are coalesced into one run. */
function advanceTick(task: RecurringTask, stored: ScheduleRow, now: Date): TickResult {
  const schedule = getActiveSchedule(task, stored);
  const at = stored.nextAt;
  let missed = 0;
  for (let next = schedule.next(at); next <= now && missed < MAX_MISSED_COUNT; next = schedule.next(next))
    missed++;

  const earliestAt = getEarliestRunTime({ ...task, schedule }, now);
  const isOpen = earliestAt <= now;
  const isDeferred = !isOpen && task.catchUp;
  let run: InsertBatch | undefined;
  if (isOpen) run = task.catchUp ? task.run(now) : buildOnTimeRun({ ...task, schedule }, at, now);
  const tick = {
    ...stored,
    nextAt: isDeferred ? earliestAt : schedule.next(now),
    lastAt: run ? now : stored.lastAt,
    missed: stored.missed + missed + (run ? 0 : 1),
  };
  return { tick, at, missed, run, isDeferred };
}

/**
 * For `catch_up: false`. The run expires `MAX_ON_TIME_DELAY_MS` after its tick, so that a delay in the queue
 * cannot make it start late either.
 */
function buildOnTimeRun(task: RecurringTask, storedTickAt: Date, now: Date): InsertBatch | undefined {
  const earliestAt = new Date(now.getTime() - MAX_ON_TIME_DELAY_MS);
  let tick = storedTickAt > earliestAt ? storedTickAt : task.schedule.next(earliestAt);
  if (tick > now) return undefined;
  for (let next = task.schedule.next(tick); next <= now; next = task.schedule.next(next)) tick = next;
  const run = task.run(now);
  const expiresIn = `${tick.getTime() - earliestAt.getTime()} milliseconds`;
  return { ...run, placement: { ...run.placement, expiresIn } };
}
