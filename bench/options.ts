import { existsSync } from "node:fs";
import { join, resolve } from "node:path";
import { Argument, Command, InvalidArgumentError, Option } from "commander";
import { PEER_NAMES, type PeerName, type WorkloadOptions } from "./suite.ts";
import { loadSuite, SUITES, type SuiteName } from "./suite-registry.ts";

export interface Options {
  suiteNames: SuiteName[];
  caseNames: string[] | undefined;
  peerNames: readonly PeerName[];
  baselineDirectories: string[];
  roundCount: number | undefined;
  roundCountByCase: Map<string, number>;
  profileDirectory: string | undefined;
  workload: WorkloadOptions;
}

/** A `--rounds` value. Without a case name it applies to every case. */
type RoundSetting = [caseName: string | undefined, roundCount: number];

interface Flags extends Omit<WorkloadOptions, "waitingJobs"> {
  cases?: string[];
  peers?: PeerName[] | false;
  baseline?: string[];
  rounds?: RoundSetting[];
  profile?: string;
  list?: boolean;
  waitingJobs?: number[];
}

const MIN_WAITING_JOB_COUNT = 1000;

export async function parseOptions(): Promise<Options> {
  const command = createCommand().parse();
  const { cases, peers, baseline = [], rounds = [], profile, list, ...flags } = command.opts<Flags>();
  const workload = { ...flags, waitingJobs: flags.waitingJobs ?? [1000, 1_000_000] };
  const suiteNames: SuiteName[] = command.processedArgs[0];

  const knownNames = new Set<string>();
  for (const suiteName of suiteNames) {
    for (const { name, title } of (await loadSuite(suiteName)).createCases(workload)) {
      knownNames.add(name);
      if (list) console.log(`${suiteName.padEnd(10)} ${name.padEnd(25)} ${title}`);
    }
  }
  if (list) process.exit(0);

  const caseRounds = rounds.filter((setting): setting is [string, number] => setting[0] !== undefined);
  const unknownName = [...(cases ?? []), ...caseRounds.map(([name]) => name)].find(
    (name) => !knownNames.has(name),
  );
  if (unknownName !== undefined) {
    command.error(`Unknown case "${unknownName}". Expected one of: ${[...knownNames].join(", ")}.`);
  }
  return {
    suiteNames,
    caseNames: cases,
    peerNames: peers === false ? [] : (peers ?? PEER_NAMES),
    baselineDirectories: baseline,
    roundCount: rounds.findLast(([name]) => name === undefined)?.[1],
    roundCountByCase: new Map(caseRounds),
    profileDirectory: profile,
    workload,
  };
}

function createCommand(): Command {
  const suiteLines = Object.entries(SUITES).map(
    ([name, suite]) => `  ${name.padEnd(11)}${suite.description}`,
  );
  return new Command("npm run bench --")
    .description("Measures duesweep at its default settings, on a temporary PostgreSQL cluster.")
    .addArgument(
      new Argument("[suite...]", "suites to run").choices(Object.keys(SUITES)).default(["peers"], "peers"),
    )
    .option("--list", "list the cases of the suites, and exit")
    .option("--cases <names...>", "run only these cases")
    .option(
      "--rounds <[case=]count>",
      "runs per median, for all cases or for one; repeatable (default: 3 for peers, otherwise 1)",
      collectValues(parseRoundSetting),
    )
    .option(
      "--scale <factor>",
      "multiply data sizes and durations; 0.01 is a smoke run",
      parsePositiveNumber,
      1,
    )
    .option(
      "--baseline <directory>",
      "also measure this checkout, which needs dist/ and node_modules/; repeatable",
      collectValues(parseBaselineDirectory),
    )
    .addOption(new Option("--peers <names...>", "measure only these peers").choices(PEER_NAMES))
    .option("--no-peers", "measure only duesweep and the baselines")
    .option("--profile <directory>", "write a CPU profile of each run to this directory", resolveUserPath)
    .option(
      "--seconds <seconds>",
      "features: duration of a run (default: 2); sweeps: duration of a continuous sweep (default: 10)",
      parsePositiveNumber,
    )
    .option(
      "--waiting-jobs <counts...>",
      "features: backlog sizes (default: 1000 1000000)",
      collectValues((text) => parseInteger(text, MIN_WAITING_JOB_COUNT)),
    )
    .option("--stale-statistics", "features: run ANALYZE before the queue is filled", false)
    .option("--live-jobs <count>", "reads: live jobs", parseCount, 1_000_000)
    .option("--finished-jobs <count>", "reads: finished jobs", parseCount, 4_000_000)
    .option("--table-rows <count>", "reads: rows in the swept table", parseCount, 10_000_000)
    .option("--entries <count>", "reads: sweeps in the large recurring.yml", parseCount, 1000)
    .option("--samples <count>", "reads: calls per median", parseCount, 5)
    .addHelpText("after", `\nSuites:\n${suiteLines.join("\n")}`);
}

function collectValues<Value>(parse: (text: string) => Value): (text: string, previous?: Value[]) => Value[] {
  return (text, previous = []) => [...previous, parse(text)];
}

function parseInteger(text: string, minValue: number): number {
  if (/^\d+$/.test(text) && Number(text) >= minValue) return Number(text);
  throw new InvalidArgumentError(`Expected an integer of at least ${minValue}, received "${text}".`);
}

function parseCount(text: string): number {
  return parseInteger(text, 1);
}

function parsePositiveNumber(text: string): number {
  if (Number(text) > 0 && Number.isFinite(Number(text))) return Number(text);
  throw new InvalidArgumentError(`Expected a number greater than 0, received "${text}".`);
}

function parseRoundSetting(text: string): RoundSetting {
  const separatorIndex = text.indexOf("=");
  const caseName = separatorIndex < 0 ? undefined : text.slice(0, separatorIndex);
  return [caseName, parseCount(text.slice(separatorIndex + 1))];
}

/** npm runs a script in the package root, and passes the caller's directory as INIT_CWD. */
function resolveUserPath(path: string): string {
  return resolve(process.env.INIT_CWD ?? "", path);
}

function parseBaselineDirectory(text: string): string {
  const directory = resolveUserPath(text);
  for (const entry of ["package.json", "dist/index.js", "node_modules"]) {
    if (existsSync(join(directory, entry))) continue;
    throw new InvalidArgumentError(
      `${join(directory, entry)} does not exist. Run "npm install" and "npm run build" in that checkout.`,
    );
  }
  return directory;
}
