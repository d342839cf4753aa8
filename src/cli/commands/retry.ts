import type { Command } from "commander";
import { ConfigError, DuesweepError } from "../../errors.ts";
import {
  applyJobAction,
  createJobActionCommand,
  isNumericTarget,
  type JobSelectorOptions,
  parseJobSelector,
  pickFilterOptions,
} from "../job-selection.ts";
import { withEntry } from "../load-app.ts";
import { formatExamples } from "../options.ts";
import { print } from "../output.ts";
import { createSchemaOption } from "../schema-table.ts";

interface RetryOptions extends JobSelectorOptions {
  schema?: string;
}

export const retryCommand: Command = createJobActionCommand(
  "retry",
  ["failed", "scheduled"],
  "every failed or retrying job",
)
  .summary("run failed jobs or records again")
  .description(
    "Run failed jobs again with fresh attempts, and retrying ones now. With a sweep and a key, run that " +
      "record again even if it is already processed. A record is always checked against the rule first.",
  )
  .usage("[options] [id... | entry [key]]")
  .argument("[target...]", "ids of jobs, or an entry, or a sweep and one record's key")
  .addOption(createSchemaOption())
  .addHelpText(
    "after",
    formatExamples("retry empty_trash", "retry empty_trash 42", "retry 1042 1043", "retry --error timeout"),
  )
  .action(async (targets: string[], options: RetryOptions) => {
    const [name = "", key = ""] = targets;
    if (targets.length === 2 && !isNumericTarget(name)) return retryRecord(name, key, options);
    const selector = parseJobSelector("retry", targets, options);
    if (options.schema !== undefined) {
      if (selector.entry === undefined || selector.args !== undefined)
        throw new ConfigError("--schema needs a sweep's name, and cannot be combined with --args.");
      selector.args = `"schema":${JSON.stringify(options.schema)}`;
    }
    await applyJobAction("retry", selector, options);
  });

async function retryRecord(name: string, key: string, options: RetryOptions): Promise<void> {
  if (options.id || Object.keys(pickFilterOptions(options)).length > 0) {
    throw new ConfigError(
      `--id and filter options cannot be combined with a record key (sweep "${name}", key "${key}").`,
    );
  }
  if (
    !(await withEntry(options, name, ({ app }) => app.retryRecord(name, key, { schema: options.schema })))
  ) {
    throw new DuesweepError(
      `${name} has no job and no deduplication state for the key "${key}". See "duesweep why".`,
    );
  }
  print(`Retrying the record ${key} of ${name}.`);
}
