// The benchmark command. `npm run bench -- --help` lists its suites and options.
import { findProgram } from "../test/support/programs.ts";
import { CURRENT_BUILD_DIRECTORY } from "./fixture/build.ts";
import { type CaseResult, formatProgress, hasFailure, renderReport } from "./fixture/report.ts";
import { BenchmarkServer } from "./fixture/server.ts";
import { type CaseTask, runCase, runCaseInChildProcess } from "./measure.ts";
import { parseOptions } from "./options.ts";
import type { BenchmarkCase, CaseEnvironment, Measurement, Suite } from "./suite.ts";
import { loadSuite, type SuiteName } from "./suite-registry.ts";

/** A duesweep build or a peer: one column of the report. */
interface Participant extends Pick<CaseEnvironment, "adapterName" | "buildDirectory"> {
  name: string;
}

interface SelectedCase {
  suiteName: SuiteName;
  suite: Suite;
  benchmarkCase: BenchmarkCase;
  caseIndex: number;
}

const options = await parseOptions();
const baselines = options.baselineDirectories.map((directory, index) =>
  createBuildParticipant(`baseline ${index + 1}`, directory),
);
const builds = [createBuildParticipant("duesweep", CURRENT_BUILD_DIRECTORY), ...baselines];

const isRedisInstalled = Boolean(findProgram("redis-server"));
const peerNames = options.peerNames.filter((name) => name !== "bullmq-redis" || isRedisInstalled);
if (options.suiteNames.includes("peers") && peerNames.length < options.peerNames.length) {
  console.error("redis-server was not found on PATH. Skipping bullmq-redis.");
}

for (const suiteName of options.suiteNames) await runSuite(suiteName);

function createBuildParticipant(name: string, buildDirectory: string): Participant {
  return { name, adapterName: "duesweep", buildDirectory };
}

async function runSuite(suiteName: SuiteName): Promise<void> {
  const suite = await loadSuite(suiteName);
  const server = new BenchmarkServer(suite.usesClusterPerRun ?? false);
  const results: CaseResult[] = [];
  try {
    for (const [caseIndex, benchmarkCase] of suite.createCases(options.workload).entries()) {
      if (options.caseNames && !options.caseNames.includes(benchmarkCase.name)) continue;
      results.push(await runRounds(server, { suiteName, suite, benchmarkCase, caseIndex }));
    }
  } finally {
    await server.stop();
  }
  if (results.length === 0) return;
  const baselineNames = baselines.map(({ name }) => name);
  console.log(`\n## ${suiteName}\n\n${renderReport(results, baselineNames)}\n`);
  for (const { name, buildDirectory } of baselines) console.log(`${name}: ${buildDirectory}`);
  console.log(`Scale ${options.workload.scale}. ${server.describeMachine()}`);
  if (results.some(hasFailure)) process.exitCode = 1;
}

async function runRounds(server: BenchmarkServer, selected: SelectedCase): Promise<CaseResult> {
  const { suite, benchmarkCase } = selected;
  const { competitors = [], references = [] } = benchmarkCase.comparison ?? {};
  const peers = [...competitors, ...references]
    .filter((name) => peerNames.includes(name))
    .map((name): Participant => ({ name, adapterName: name, buildDirectory: CURRENT_BUILD_DIRECTORY }));
  const participants = [...builds, ...peers];
  const roundCount =
    options.roundCountByCase.get(benchmarkCase.name) ?? options.roundCount ?? suite.defaultRoundCount ?? 1;
  const roundsByParticipant: CaseResult["roundsByParticipant"] = new Map();
  for (let round = 1; round <= roundCount; round++) {
    for (const participant of participants) {
      const prefix = `${benchmarkCase.name}, round ${round}, ${participant.name}`;
      let measurements: Measurement[] = [];
      try {
        measurements = await runOnce(server, selected, participant, round);
        console.error(`${prefix}: ${formatProgress(measurements)}`);
      } catch (error) {
        console.error(`${prefix}:`, error);
      }
      roundsByParticipant.getOrInsert(participant.name, []).push(measurements);
    }
    // Rotates the order, so that no participant runs first in every round.
    participants.push(...participants.splice(0, 1));
  }
  return { benchmarkCase, roundCount, roundsByParticipant };
}

function runOnce(
  server: BenchmarkServer,
  { suiteName, suite, benchmarkCase, caseIndex }: SelectedCase,
  { name, adapterName, buildDirectory }: Participant,
  round: number,
): Promise<Measurement[]> {
  const { workload, profileDirectory } = options;
  const requirements = {
    topology: benchmarkCase.topology,
    templateSql: suite.getTemplateSql?.(benchmarkCase.name, workload) ?? [],
    needsRedis: adapterName === "bullmq-redis",
  };
  const nodeFlags: string[] = [];
  if (profileDirectory) {
    const fileName = `${suiteName}-${caseIndex}-${benchmarkCase.name}-${name.replace(" ", "-")}-${round}.cpuprofile`;
    nodeFlags.push("--cpu-prof", `--cpu-prof-dir=${profileDirectory}`, `--cpu-prof-name=${fileName}`);
  }
  return server.withResources(requirements, (resources) => {
    const environment = { ...resources, adapterName, buildDirectory };
    const task: CaseTask = { suiteName, caseIndex, options: workload, environment };
    return suite.runsInMainProcess && baselines.length === 0 && !profileDirectory
      ? runCase(task)
      : runCaseInChildProcess(task, nodeFlags, suite.timeoutMs);
  });
}
