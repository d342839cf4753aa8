import type { Command } from "commander";
import {
  applyJobAction,
  createJobActionCommand,
  type JobSelectorOptions,
  parseJobSelector,
} from "../job-selection.ts";
import { formatExamples } from "../options.ts";

export const discardCommand: Command = createJobActionCommand(
  "discard",
  ["failed", "scheduled", "ready", "blocked"],
  "every failed job",
)
  .summary("discard failed jobs")
  .description(
    "Move failed jobs to the history. Waiting jobs are selected only by id or with --state. A record that is " +
      'still due is found again by the next pass; to stop a sweep, use "pause".',
  )
  .usage("[options] [id... | entry]")
  .argument("[target...]", "ids of jobs, or an entry")
  .addHelpText(
    "after",
    formatExamples("discard 1042", "discard --name sendReport", "discard --queue mail --state ready"),
  )
  .action(async (targets: string[], options: JobSelectorOptions) => {
    const selector = parseJobSelector("discard", targets, options);
    if (!selector.ids) selector.state ??= "failed";
    await applyJobAction("discard", selector, options);
  });
