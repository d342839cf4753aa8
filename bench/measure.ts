// Runs one case for one participant. This file is also the entry point of the child process that does so.
import pg from "pg";
import { startBuildProcess, waitForSuccess } from "./fixture/build.ts";
import { type CaseEnvironment, type Measurement, scaleCount, type WorkloadOptions } from "./suite.ts";
import { loadSuite, type SuiteName } from "./suite-registry.ts";

export interface CaseTask {
  suiteName: SuiteName;
  caseIndex: number;
  options: WorkloadOptions;
  environment: CaseEnvironment;
}

const RESULT_PREFIX = "measurements: ";

export async function runCase({
  suiteName,
  caseIndex,
  options,
  environment,
}: CaseTask): Promise<Measurement[]> {
  const benchmarkCase = (await loadSuite(suiteName)).createCases(options)[caseIndex];
  if (!benchmarkCase) throw new Error(`Suite "${suiteName}" has no case at index ${caseIndex}.`);
  const pool = createPool(environment.directDatabaseUrl);
  const queuePool = environment.queueDatabaseUrl ? createPool(environment.queueDatabaseUrl) : pool;
  const context = {
    ...environment,
    options,
    pool,
    queuePool,
    scaleCount: (count: number): number => scaleCount(count, options.scale),
  };
  return Array.fromAsync(await benchmarkCase.measure(context));
}

export async function runCaseInChildProcess(
  task: CaseTask,
  nodeFlags: string[],
  timeoutMs: number,
): Promise<Measurement[]> {
  const args = [...nodeFlags, import.meta.filename, JSON.stringify(task)];
  const child = startBuildProcess(task.environment.buildDirectory, args);
  await waitForSuccess(child, timeoutMs);
  const line = await child.waitForLine(RESULT_PREFIX);
  const measurements: Measurement[] = JSON.parse(line.slice(RESULT_PREFIX.length));
  // JSON serializes NaN as null.
  return measurements.map((measurement) => ({ ...measurement, value: measurement.value ?? Number.NaN }));
}

function createPool(connectionString: string): pg.Pool {
  return new pg.Pool({ connectionString, idleTimeoutMillis: 0 });
}

if (import.meta.main) {
  const measurements = await runCase(JSON.parse(process.argv[2] ?? ""));
  // Exits explicitly, because a peer's remaining timers can keep the process alive for seconds.
  process.stdout.write(`\n${RESULT_PREFIX}${JSON.stringify(measurements)}\n`, () => process.exit(0));
}
