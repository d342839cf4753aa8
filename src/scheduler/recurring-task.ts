import type { InsertBatch } from "../queue/insert-options.ts";
import type { Schedule } from "../schedule/schedule.ts";

/** A task, a sweep or a dynamic schedule, as the scheduler sees it. */
export interface RecurringTask {
  name: string;
  schedule: Schedule;
  /** Whether a tick that is more than `MAX_ON_TIME_DELAY_MS` late still runs. */
  catchUp: boolean;
  /** If this differs from the stored revision, the task runs immediately. */
  revision?: string;
  /** Whether the schedule's range of hours is a window, outside which no run starts. True for sweeps. */
  observesWindow?: boolean;
  /** Builds the job of one run, in the task's own lane and with a slot key that prevents overlapping runs. */
  run(at: Date): InsertBatch;
}

/** `now`, or the next opening if the task's window is closed. */
export function getEarliestRunTime({ observesWindow, schedule }: RecurringTask, now: Date): Date {
  return (observesWindow && schedule.window?.getEarliestOpenTime(now)) || now;
}

export interface SchedulerEvents {
  /** `missed` counts the earlier ticks that were coalesced into this one, up to 100. */
  tick: { name: string; at: Date; missed: number };
  /** Under `catch_up: false`, a tick was over five minutes late. */
  "tick:skipped": { name: string; at: Date };
}

export const MAX_ON_TIME_DELAY_MS = 5 * 60_000;
