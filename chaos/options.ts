import { randomInt } from "node:crypto";
import { Command, InvalidArgumentError, Option } from "commander";
import type { Topology } from "./environment.ts";
import { FAULTS, type FaultName, listDefaultFaults } from "./faults.ts";
import { MUTATIONS, type MutationName } from "./mutations.ts";

export interface Options {
  seed: number;
  records: number;
  faults: number;
  /** In milliseconds. */
  faultInterval: number;
  /** In seconds. */
  sweepInterval?: number;
  /** In milliseconds. */
  itemTimeout: number;
  topology: Topology | "both";
  only?: FaultName[];
  mutation?: MutationName;
  logs?: string;
}

export function parseOptions(): Options {
  const kinds = Object.keys(FAULTS);
  const defaultFaultCount = listDefaultFaults(false).length;
  const command = new Command("npm run chaos --")
    .description("Runs workers on PostgreSQL through a schedule of faults, then checks the invariants.")
    .option(
      "--seed <n>",
      "determines the faults and the writer's choices",
      createIntegerParser(2 ** 32),
      randomInt(1, 1e6),
    )
    .option(
      "--records <n>",
      "the number of records trashed during the run",
      createIntegerParser(10_000_000),
      10_000,
    )
    .option("--faults <n>", "the first are one of each kind", createIntegerParser(2000), defaultFaultCount)
    .option("--fault-interval <ms>", "the mean delay between faults", createIntegerParser(60_000), 1000)
    .option(
      "--sweep-interval <seconds>",
      "of the frequent sweeps (default: 1, or 5 on Citus)",
      createIntegerParser(10),
    )
    .option(
      "--item-timeout <ms>",
      "the recovery time for each outstanding record or job",
      createIntegerParser(1000),
      5,
    )
    .addOption(
      new Option("--topology <name>", "split puts the queue on a separate server; both is single and split")
        .choices(["single", "split", "both", "citus"])
        .default("both"),
    )
    .addOption(new Option("--only <kinds...>", "use no other faults").choices(kinds))
    .addOption(
      new Option(
        "--mutation <name>",
        "remove this check from a copy of the package; pass if an invariant is violated",
      ).choices(Object.keys(MUTATIONS)),
    )
    .option("--logs <directory>", "write each process's log there")
    .exitOverride(({ exitCode }) => process.exit(exitCode && 2))
    .parse();
  const options = command.opts<Options>();
  const isCitus = options.topology === "citus";
  const unsupportedFault = options.only?.find((name) =>
    isCitus ? name === "failover" : "needsCitus" in FAULTS[name],
  );
  if (unsupportedFault)
    command.error(`The fault "${unsupportedFault}" does not apply to --topology ${options.topology}.`);
  return options;
}

function createIntegerParser(max: number): (text: string) => number {
  return (text) => {
    if (/^[1-9]\d*$/.test(text) && Number(text) <= max) return Number(text);
    throw new InvalidArgumentError(`Expected an integer from 1 to ${max}, received "${text}".`);
  };
}
