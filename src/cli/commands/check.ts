import type { Command } from "commander";
import { ConfigError } from "../../errors.ts";
import type { Check } from "../../monitoring/types.ts";
import { formatCount } from "../../util/format.ts";
import { EXIT_FAILURE } from "../exit.ts";
import { formatInstant, formatWindow } from "../format.ts";
import { withApp } from "../load-app.ts";
import { createReadCommand, formatExamples, parseInstant, type ReadOptions } from "../options.ts";
import { print, printErrorLine, printErrorLines, printJson, printTable } from "../output.ts";
import { printTableTree } from "../table-tree.ts";

interface Options extends ReadOptions {
  offline?: true;
  queueFile?: string;
  from?: Date;
  timeZone?: string;
}

export const checkCommand: Command = createReadCommand("check")
  .summary("validate recurring.yml, queue.yml, the handlers, and each sweep's table and index")
  .description(
    "Validate recurring.yml, queue.yml, the handlers, and each sweep's table, columns, SQL and index, and list the next " +
      "runs. Changes nothing. Exits with 1 on an error; a missing index or an uncovered foreign key is a warning.",
  )
  .argument("[file]", "with --offline: the file (default: config/recurring.yml)")
  .option("--offline", "check the file alone, with no app and no database")
  .option("--queue-file <file>", "the workers to check (default: config/queue.yml, if it exists)")
  .option("--from <instant>", "count the next runs from this ISO 8601 instant (default: now)", parseInstant)
  .option("--time-zone <zone>", "with --offline: the app's timeZone (default: UTC)")
  .addHelpText("after", formatExamples("check", "check --offline --env production config/recurring.yml"))
  .action(async (file: string | undefined, options: Options) => {
    const result = await (options.offline ? checkOffline : checkApp)(file, options);
    (options.json ? printJson : printCheck)(result);
    if (!result.ok) process.exitCode = EXIT_FAILURE;
  });

async function checkOffline(
  file: string | undefined,
  { env, from, timeZone, queueFile, showSecrets }: Options,
): Promise<Check> {
  const { checkFile } = await import("../../monitoring/check-file.ts");
  const { checkQueueFile } = await import("../check-queue-file.ts");
  const { ResultMasker } = await import("../../monitoring/masking/result-masker.ts");
  const { MaskingPolicy } = await import("../../queue/masking-policy.ts");
  const check = checkFile(file ?? "config/recurring.yml", { env, from, timeZone, showSecrets });
  const masker = new ResultMasker(new MaskingPolicy());
  return checkQueueFile(showSecrets ? check : masker.maskResult(check), queueFile, env);
}

function checkApp(file: string | undefined, options: Options): Promise<Check> {
  if (file !== undefined || options.timeZone !== undefined) {
    throw new ConfigError(
      "The file argument and --time-zone require --offline. Otherwise both come from the app's options.",
    );
  }
  return withApp(options, async ({ app, appContext }) => {
    const { checkQueueFile } = await import("../check-queue-file.ts");
    const { getDefaultQueue } = await import("../../app/settings.ts");
    const { env, jobs } = appContext.settings;
    const getJobQueue = (name: string): string => getDefaultQueue(jobs.get(name));
    return checkQueueFile(await app.check({ from: options.from }), options.queueFile, env, getJobQueue);
  });
}

function printCheck({ ok, entries, problems }: Check): void {
  for (const { level, message, fix } of problems) {
    printErrorLines(`${level === "warning" ? "warning: " : ""}${message}`);
    if (fix) printErrorLine(`  ${fix}`);
  }
  if (!ok) return;
  printTable(entries, {
    ENTRY: ({ name }) => name,
    JOB: ({ job }) => job ?? "(built in)",
    SCHEDULE: ({ schedule }) => schedule,
    "NEXT RUNS": ({ next }) => next.slice(0, 2).map(formatInstant).join(", "),
    WINDOW: ({ window }) => (window ? formatWindow(window) : undefined),
  });
  const deletes = entries.filter(({ reached = [] }) => reached.length > 1);
  for (const { name, reached = [] } of deletes) printTableTree(name, reached);
  if (deletes.length > 0) print();
  print(`${entries.length > 0 ? "" : "No entries. "}No errors, ${formatCount(problems.length, "warning")}.`);
}
