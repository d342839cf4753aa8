import type { Database } from "../database/database.ts";
import { ConfigError } from "../errors.ts";
import type { QueueAdmin } from "../queue/admin.ts";
import { validateArguments } from "../queue/args-validation.ts";
import { buildInsertRow } from "../queue/enqueue/enqueuer.ts";
import { resolveInsertParams } from "../queue/insert-options.ts";
import { type JobSpec, validateJobSpec } from "../queue/job.ts";
import { formatScheduleLane } from "../queue/lanes.ts";
import { parseSchedule } from "../schedule/schedule.ts";
import { addSchedule, removeSchedule } from "../scheduler/dynamic-schedules.ts";
import { validateBoolean, validateName, validateOptionKeys } from "../util/validation.ts";
import type { Settings } from "./settings.ts";

export interface DynamicScheduleDependencies {
  queueDatabase: Database;
  queueAdmin: QueueAdmin;
  settings: Pick<Settings, "timeZone">;
  /** Returns a promise until the schema has been checked. */
  waitUntilReady(): Promise<void> | undefined;
}

export interface ScheduleOptions {
  /** Default: the app's. */
  timeZone?: string;
  /** `false` skips a tick that is over five minutes late. */
  catchUp?: boolean;
}

/** Adds or replaces a schedule, and returns its next tick. */
export async function addDynamicSchedule(
  dependencies: DynamicScheduleDependencies,
  name: string,
  expression: string,
  jobSpec: JobSpec,
  options: ScheduleOptions = {},
): Promise<Date> {
  validateName("A schedule's name", name);
  validateOptionKeys("schedule()", options, ["timeZone", "catchUp"]);
  const { timeZone = dependencies.settings.timeZone, catchUp = true } = options;
  validateBoolean('"catchUp"', catchUp);
  const { job, args, options: insertOptions } = validateJobSpec("The job to schedule", jobSpec);
  if (insertOptions.delay ?? insertOptions.at)
    throw new ConfigError(`Schedule "${name}": job "${job.name}" must not have "delay" or "at".`);
  if (job.schema) await validateArguments(job.name, job.schema, args);
  const lane = formatScheduleLane(name);
  const row = buildInsertRow(job, args);
  const run = {
    placement: { ...resolveInsertParams("schedule()", insertOptions, job.insertParams), lane },
    items: [{ ...row, slotKey: row.slotKey ?? lane }],
  };
  const parsedSchedule = parseSchedule(expression, { timeZone });
  if (parsedSchedule.continuous)
    throw new ConfigError(
      `Schedule "${name}": only a sweep can run "continuously". Use an interval instead.`,
    );
  await dependencies.waitUntilReady();
  return addSchedule(dependencies.queueDatabase, name, parsedSchedule, { catchUp, run });
}

/** Deletes a schedule and discards its waiting runs. Returns whether the schedule existed. */
export async function removeDynamicSchedule(
  dependencies: DynamicScheduleDependencies,
  name: string,
): Promise<boolean> {
  await dependencies.waitUntilReady();
  const existed = await removeSchedule(dependencies.queueDatabase, validateName("A schedule's name", name));
  if (!existed) return false;
  await dependencies.queueAdmin.discardJobs({ lane: formatScheduleLane(name) });
  // A remaining pause would silently apply to the next schedule with this name.
  await dependencies.queueAdmin.resume("lane", [formatScheduleLane(name)]);
  return true;
}
