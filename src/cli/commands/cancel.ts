import type { Command } from "commander";
import { LIVE_STATES } from "../../queue/store/job-states.ts";

import {
  applyJobAction,
  createJobActionCommand,
  type JobSelectorOptions,
  parseJobSelector,
} from "../job-selection.ts";
import { formatExamples } from "../options.ts";

export const cancelCommand: Command = createJobActionCommand(
  "cancel",
  LIVE_STATES,
  "every job that has not finished",
)
  .summary("cancel waiting jobs, and abort running ones")
  .description(
    "Cancel the selected jobs that have not finished. A running one has its signal aborted, and is not retried.",
  )
  .usage("[options] [id... | entry]")
  .argument("[target...]", "ids of jobs, or an entry")
  .addHelpText("after", formatExamples("cancel 1042", "cancel --name exportAccount --state running"))
  .action(async (targets: string[], options: JobSelectorOptions) => {
    const selector = parseJobSelector("cancel", targets, options);
    await applyJobAction("cancel", selector, options);
  });
