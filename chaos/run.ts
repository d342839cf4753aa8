import { join } from "node:path";
import type { Topology } from "./environment.ts";
import { Environment } from "./environment.ts";
import { finalizeErasures, startEraser } from "./erasures.ts";
import { START_TIMEOUT_MS } from "./host.ts";
import { InvariantChecker, type InvariantResult } from "./invariant-checker.ts";
import { Launcher } from "./launcher.ts";
import type { Options } from "./options.ts";
import { runFaultSchedule } from "./schedule.ts";

// With a pass of each sweep every second, three Citus nodes on a small machine have no CPU time left for records.
const CITUS_SWEEP_INTERVAL_SECONDS = 5;

const formatSeconds = (durationMs: number): string => `${(durationMs / 1000).toFixed(1)} s`;

/** Starts the servers, injects the faults and checks the invariants. Stops all servers and processes afterwards. */
export async function runChaosTest(
  installDirectory: string,
  topology: Topology,
  options: Options,
): Promise<InvariantResult[]> {
  const startedAt = performance.now();
  const log = (line: string): void =>
    console.log(`${topology} ${formatSeconds(performance.now() - startedAt).padStart(8)}  ${line}`);
  const environment = new Environment(
    new Launcher(installDirectory, options.logs && join(options.logs, topology)),
  );
  const { launcher } = environment;
  launcher.release.sweepIntervalSeconds =
    options.sweepInterval ?? (topology === "citus" ? CITUS_SWEEP_INTERVAL_SECONDS : 1);
  try {
    await environment.open(topology);
    const seedEnv = { CHAOS_SEED: String(options.seed) };
    const writer = launcher.start("writer", await environment.openProxies(), seedEnv);
    const approver = launcher.start("approver", await environment.openProxies(), seedEnv);
    const shardedWriter =
      environment.isCitus && launcher.start("sharded-writer", await environment.openProxies(), seedEnv);
    // The run of a mutation that concerns no erasure does not wait for the erasures' races.
    const hasErasures = !options.mutation || (options.only?.includes("sigkill-erasure") ?? true);
    const eraser = hasErasures ? await startEraser(environment) : undefined;
    await writer.waitForLine(/^started$/, START_TIMEOUT_MS);
    await runFaultSchedule(environment, options, log);
    await Promise.all([launcher.terminate(writer), shardedWriter && launcher.kill(shardedWriter)]);

    const checker = new InvariantChecker(environment);
    await checker.waitForRaces();
    await Promise.all([launcher.kill(approver), eraser && launcher.kill(eraser)]);
    await Promise.all([environment.controlArchives("resume"), eraser && finalizeErasures(environment)]);
    await checker.createViews();
    const { timeoutMs, durationMs } = await checker.waitForRecovery(options.itemTimeout, (outstandingCount) =>
      log(`${outstandingCount} records and jobs outstanding`),
    );
    log(`waited ${formatSeconds(durationMs)} after the last fault, of at most ${formatSeconds(timeoutMs)}`);
    for (const transaction of await checker.listOpenTransactions())
      log(`still open: ${JSON.stringify(transaction)}`);
    await launcher.killAll();

    for (const [name, value] of Object.entries(await checker.getMetrics())) log(`${name}: ${value}`);
    const { failures } = launcher;
    const results = await checker.checkInvariants();
    results.push({ name: "process_failed", violations: failures.length, examples: failures });
    for (const { name, violations, examples } of results) {
      log(violations === 0 ? `ok        ${name}: none` : `VIOLATED  ${name}: ${violations}`);
      for (const example of examples) log(`            ${JSON.stringify(example)}`);
    }
    return results;
  } finally {
    await environment.close();
  }
}
