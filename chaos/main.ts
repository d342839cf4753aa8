import { constants } from "node:os";
import type { Topology } from "./environment.ts";
import { installPackage } from "./installation.ts";
import type { InvariantResult } from "./invariant-checker.ts";
import { MUTATIONS } from "./mutations.ts";
import { parseOptions } from "./options.ts";
import { runChaosTest } from "./run.ts";

const options = parseOptions();
const { seed, records, faults, mutation } = options;
const topologies: Topology[] = options.topology === "both" ? ["single", "split"] : [options.topology];

// Processes, servers and directories are all removed on exit, which a signal's default action would skip.
for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"] as const) {
  process.once(signal, () => process.exit(128 + constants.signals[signal]));
}

function summarizeResults(results: InvariantResult[]): { passed: boolean; conclusion: string } {
  const violated = results.filter(({ violations }) => violations > 0).map(({ name }) => name);
  if (!mutation) {
    const passed = violated.length === 0;
    return { passed, conclusion: passed ? "no violation" : `violated ${violated.join(", ")}` };
  }
  const { detectedBy } = MUTATIONS[mutation];
  const missedBy = detectedBy.filter((name) => !violated.includes(name));
  const passed = missedBy.length === 0;
  return {
    passed,
    conclusion: `the ${mutation} mutation was ${passed ? "detected" : "missed"} by ${(passed ? detectedBy : missedBy).join(", ")}`,
  };
}

console.log(`seed ${seed}, ${records} records, ${faults} faults`);
const installDirectory = await installPackage(mutation);
for (const topology of topologies) {
  const { passed, conclusion } = summarizeResults(await runChaosTest(installDirectory, topology, options));
  console.log(`${passed ? "PASSED" : "FAILED"} (${topology}, seed ${seed}): ${conclusion}`);
  if (!passed) process.exitCode = 1;
}
