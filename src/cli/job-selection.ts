import { type Command, Option } from "commander";
import { getInternals } from "../app/internals.ts";
import { countSkippedIds, formatJobActionResult, type JobAction } from "../app/job-actions.ts";
import { ConfigError } from "../errors.ts";
import type { JobFilter } from "../queue/store/job-filter.ts";
import type { JobState } from "../queue/store/job-states.ts";
import { EXIT_FAILURE } from "./exit.ts";
import { type LoadedApp, resolveEntryLane, withApp } from "./load-app.ts";
import { type AppOptions, createAppCommand, createShowSecretsOption } from "./options.ts";
import { print } from "./output.ts";

/** The command-line form of `JobFilter`, with an entry name instead of a lane. */
export type JobSelector = Omit<JobFilter, "lane"> & { entry?: string };

export function addFilterOptions(command: Command, states: readonly JobState[]): Command {
  return command
    .addOption(new Option("--state <state>", "jobs in this state").choices(states))
    .option("--name <job>", "jobs of this name")
    .option("--queue <name>", "jobs on this queue")
    .option("--entry <name>", "the records of this sweep, or the runs of this task")
    .option("--batch-id <id>", "the jobs of this batch")
    .option("--error <text>", "jobs whose last error's class, message or causes contain this")
    .option("--error-group <text>", "jobs whose last error is this, with # for each id and number")
    .option("--args <text>", "jobs whose arguments, as JSON, contain this")
    .option("--search <text>", "jobs with this id, or with this text in their name, last error or arguments");
}

/** Returns the filter options that are not `undefined`. */
export function pickFilterOptions(options: JobSelector): JobSelector {
  const { state, name, queue, entry, batchId, error, errorGroup, args, search } = options;
  const entries = Object.entries({ state, name, queue, entry, batchId, error, errorGroup, args, search });
  return Object.fromEntries(entries.filter(([, value]) => value !== undefined));
}

export async function resolveJobFilter(
  loaded: LoadedApp,
  { entry, ...filter }: JobSelector,
): Promise<JobFilter> {
  return entry === undefined ? filter : { ...filter, lane: await resolveEntryLane(loaded, entry) };
}

export interface JobSelectorOptions extends AppOptions, JobSelector {
  id?: string[];
  all?: true;
}

const RESULT_VERBS = { retry: "Retrying", discard: "Discarded", cancel: "Cancelled" };

/** Creates a command that applies `action` to the jobs that its arguments and options select. */
export function createJobActionCommand(
  action: JobAction,
  states: readonly JobState[],
  allDescription: string,
): Command {
  return addFilterOptions(createAppCommand(action), states)
    .option("--id <id...>", "jobs with these ids")
    .option("--all", `${allDescription}; needed when nothing else is given`)
    .addOption(createShowSecretsOption());
}

/**
 * `targets` holds job ids or one entry name. An empty selector is rejected without `--all`, because an unset
 * shell variable would otherwise select every job.
 */
export function parseJobSelector(
  action: JobAction,
  targets: string[],
  options: JobSelectorOptions,
): JobSelector {
  const selector = pickFilterOptions(options);
  const ids = [...(options.id ?? [])];
  if (targets.every(isNumericTarget)) ids.push(...targets);
  else if (targets.length === 1 && selector.entry === undefined) selector.entry = targets[0];
  else throw new ConfigError(`Expected job ids or one entry name, received: ${targets.join(" ")}`);
  if (ids.length > 0) selector.ids = ids;
  if (options.all || Object.keys(selector).length > 0) return selector;
  throw new ConfigError(
    `No jobs are selected to ${action}. Pass job ids, an entry, a filter such as --name, or --all.`,
  );
}

export async function applyJobAction(
  action: JobAction,
  selector: JobSelector,
  options: AppOptions,
): Promise<void> {
  const result = await withApp(options, async (loaded) =>
    getInternals(loaded.app).runJobAction(action, await resolveJobFilter(loaded, selector)),
  );
  print(formatJobActionResult(RESULT_VERBS[action], result, selector.state && `${selector.state} job`));
  // A filter may match no job, but an id that matches no job is an error.
  if (countSkippedIds(result, selector.ids) === 0) return;
  console.error(
    `Not every id in ${selector.ids?.join(", ")} names a job in a state that allows ${action}. See "duesweep jobs ID".`,
  );
  process.exitCode = EXIT_FAILURE;
}

export function isNumericTarget(target: string): boolean {
  return /^\d+$/.test(target);
}
