import type { Command } from "commander";
import { ConfigError } from "../../errors.ts";
import { withApp, withEntry } from "../load-app.ts";
import { type AppOptions, createAppCommand, formatExamples } from "../options.ts";
import { print } from "../output.ts";

export const pauseCommand: Command = createPauseStateCommand("pause", "Paused")
  .summary("pause an entry or a queue, for all processes")
  .description(
    "Pause an entry or a queue, for all processes. Running jobs finish; a sweep's queued records wait.",
  );

export const resumeCommand: Command = createPauseStateCommand("resume", "Resumed")
  .summary("resume a paused entry or queue")
  .description("Resume a paused entry or queue, for all processes.");

/** Creates `pause` or `resume`, which take the same arguments. */
function createPauseStateCommand(action: "pause" | "resume", resultVerb: string): Command {
  return createAppCommand(action)
    .argument("[entry]", "an entry of recurring.yml, or a schedule added at run time")
    .option("--queue <name>", "a queue, in place of an entry")
    .addHelpText("after", formatExamples(`${action} empty_trash`, `${action} --queue mail`))
    .action(async (entry: string | undefined, { queue, ...options }: AppOptions & { queue?: string }) => {
      if ((entry === undefined) === (queue === undefined)) {
        throw new ConfigError(`${action} requires exactly one target: an entry, or a queue with --queue.`);
      }
      if (entry !== undefined) await withEntry(options, entry, ({ app }) => app[action]({ entry }));
      if (queue !== undefined) await withApp(options, ({ app }) => app[action]({ queue }));
      print(`${resultVerb} ${entry ?? `the queue ${queue}`}.`);
    });
}
