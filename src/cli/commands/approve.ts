import type { Command } from "commander";
import { formatCount } from "../../util/format.ts";
import { withEntry } from "../load-app.ts";
import { type AppOptions, createAppCommand, createIntegerParser, formatExamples } from "../options.ts";
import { print } from "../output.ts";

export const approveCommand: Command = createAppCommand("approve")
  .summary("approve the records of a held sweep")
  .description(
    'Approve the records that "hold_above" or "on_rule_change" has held. Review them first with "plan".',
  )
  .argument("<name>", "the held sweep")
  .option(
    "--hold <id>",
    "the hold that you reviewed, as status and the log name it",
    createIntegerParser(1, Number.MAX_SAFE_INTEGER),
  )
  .option(
    "--up-to <records>",
    "fail if more than this many records are held",
    createIntegerParser(1, Number.MAX_SAFE_INTEGER),
  )
  .addHelpText(
    "after",
    formatExamples("plan empty_trash", "approve empty_trash --hold 3", "approve empty_trash --up-to 5000"),
  )
  .action(async (name: string, { hold, upTo, ...options }: AppOptions & { hold?: number; upTo?: number }) => {
    const approvedCount = await withEntry(options, name, ({ app }) => app.approve(name, { hold, upTo }));
    print(
      `Approved ${formatCount(approvedCount, "record")} of ${name}. A running worker or the next "run" takes them.`,
    );
  });
