// Times every read method, command and dashboard page on a large database.
import { pathToFileURL } from "node:url";
import { dashboard } from "../../../dist/dashboard/index.js";
import type { Duesweep } from "../../../dist/index.js";
import { createKeyFilter } from "../../../dist/sweeps/key-filter.js";
import { connectClient, queryOnce } from "../../../test/support/query.ts";
import { writeTemporaryFile } from "../../fixture/app.ts";
import { createCliRunner, getPackageUrl } from "../../fixture/build.ts";
import { formatCount, getElapsedMs, getMedian, getSum } from "../../fixture/measurement.ts";
import type { CaseContext, Measurement, Suite } from "../../suite.ts";
import {
  buildJobsSql,
  buildManyEntriesYaml,
  buildRecordsSql,
  type DataSizes,
  generateHandledPages,
  INSERT_PROCESSED_RECORDS_SQL,
  SWEEPS_YAML,
} from "./data.ts";

/** Operations by label. Each resolves with its result, which may report `gaps`. */
type Operations = Record<string, () => Promise<unknown>>;

const TARGET_MS = 200;
/** These take more counts, search, or start a process. */
const SLOW_OPERATION_PATTERN = /^(duesweep |metrics|plan|check|forecast\(\) of all)|by arguments|no match/;
const SLOW_TARGET_MS = 1000;
const MANY_SWEEPS_TARGET_MS = 3000;
const JOB_STATES = ["scheduled", "ready", "blocked", "running", "failed", "finished"] as const;

function listMethods(app: Duesweep): Operations {
  return {
    "status()": () => app.status(),
    "metrics()": () => app.metrics(),
    "health()": () => app.health(),
    "check()": () => app.check(),
    "plan()": () => app.plan(),
    "plan(), a shorter period": () => app.plan("empty_trash", { after: "7 days" }),
    "plan(), a longer period": () => app.plan("empty_trash", { after: "60 days" }),
    "forecast() by day": () => app.forecast("empty_trash"),
    "forecast() by hour": () => app.forecast("empty_trash", { by: "hour" }),
    "forecast() of all": () => app.forecast(),
    "why(), a row": () => app.why("empty_trash", "7"),
    "why(), the oldest deleted": () => app.why("empty_trash", "-1"),
    "why(), deleted in a page": () => app.why("expire", "-1"),
    "failures()": () => app.failures("empty_trash"),
    "passes(), tallies(), ruleHistory()": () =>
      Promise.all([app.passes("empty_trash"), app.tallies("empty_trash"), app.ruleHistory()]),
    "jobCounts()": () => app.jobCounts(),
    "jobCounts() by arguments": () => app.jobCounts({ args: "77777" }),
    "jobs()": () => app.jobs(),
    ...Object.fromEntries(JOB_STATES.map((state) => [`jobs(), ${state}`, () => app.jobs({ state })])),
    "jobs() by error": () => app.jobs({ state: "failed", error: "bucket 3" }),
    "jobs(), no match anywhere": () => app.jobs({ args: "no such text" }),
    "job(), the oldest finished": () => app.job("1"),
  };
}

function listManySweepsMethods(app: Duesweep, entryCount: number): Operations {
  const suffix = `with ${formatCount(entryCount)} sweeps`;
  return {
    [`status(), ${suffix}`]: () => app.status(),
    [`status() of one sweep, ${suffix}`]: () => app.status({ sweeps: ["board_1"] }),
    [`plan(), ${suffix}`]: () => app.plan(),
    [`forecast(), ${suffix}`]: () => app.forecast(),
    [`check(), ${suffix}`]: () => app.check(),
  };
}

/** Each is timed from the start of its process to its exit. */
function listCommands(context: CaseContext, configPath: string): Operations {
  const commandLines = [
    "status",
    "check",
    "plan",
    "plan empty_trash --after 7d",
    "forecast",
    "why empty_trash -- -1",
    "jobs",
    "jobs --state failed",
    "jobs 1",
  ];
  const runCli = createCliRunner(context.buildDirectory, context.temporaryDirectory);
  const runCommand = async (commandLine: string): Promise<unknown> => {
    const [command = "", ...args] = commandLine.split(" ");
    return JSON.parse((await runCli([command, "--json", "--config", configPath, ...args])).stdout);
  };
  return Object.fromEntries(commandLines.map((line) => [`duesweep ${line}`, () => runCommand(line)]));
}

function listPages(app: Duesweep): Operations {
  const { fetch } = dashboard(app, { authorize: () => true });
  const queries = [
    ...["sweeps", "sweep&name=empty_trash", "queues", "schedules", "processes", "job&id=1"],
    ...JOB_STATES.map((state) => `jobs&state=${state}`),
  ];
  const fetchPage = async (query: string): Promise<string> => {
    const response = await fetch(new Request(`http://localhost/?page=${query}`));
    if (!response.ok) throw new Error(`GET ?page=${query} returned status ${response.status}.`);
    return response.text();
  };
  return Object.fromEntries(queries.map((query) => [`dashboard ?page=${query}`, () => fetchPage(query)]));
}

/** Writes a config module and imports it, so that the CLI and the methods use identical apps. */
async function loadConfiguredApp(
  context: CaseContext,
  name: string,
  yaml: string,
): Promise<{ app: Duesweep; configPath: string }> {
  const recurring = await writeTemporaryFile(context, `${name}.yml`, yaml);
  const configPath = await writeTemporaryFile(
    context,
    `${name}.mjs`,
    `import { createDuesweep, job, recordJob } from "${getPackageUrl(context.buildDirectory)}";
    const jobs = [job("send", () => {}), recordJob("shred", "documents", () => {})];
    export default createDuesweep({ ...${JSON.stringify({ database: context.databaseUrl, recurring })}, jobs, logger: false });`,
  );
  return { app: (await import(pathToFileURL(configPath).href)).default, configPath };
}

async function loadData(url: string, app: Duesweep, sizes: DataSizes): Promise<void> {
  await app.migrate();
  await Promise.all([queryOnce(url, ...buildRecordsSql(sizes)), queryOnce(url, ...buildJobsSql(sizes))]);
  const client = await connectClient(url);
  for (const keys of generateHandledPages(sizes))
    await client.query(
      "insert into duesweep.handled_pages (sweep, handled_at, keys, key_filter) values ('expire', now(), $1, $2)",
      [JSON.stringify(keys), createKeyFilter(keys)],
    );
  await client.end();
  await queryOnce(
    url,
    INSERT_PROCESSED_RECORDS_SQL,
    "select setval('duesweep.job_ids', max(id)) from duesweep.live_jobs",
    "vacuum analyze",
  );
  // The scheduler activates the rules, which `plan` compares with. Without a worker nothing is swept.
  await app.start({ worker: false });
  await app.stop();
}

/** Counts the parts that a read omitted to meet its timeout. */
function countGaps(result: unknown): number {
  const { gaps = [], sweeps = [] } = result as { gaps?: unknown[]; sweeps?: unknown[] };
  return gaps.length + getSum(sweeps.map(countGaps));
}

function getTargetMs(label: string): number {
  if (label.endsWith(" sweeps")) return MANY_SWEEPS_TARGET_MS;
  return SLOW_OPERATION_PATTERN.test(label) ? SLOW_TARGET_MS : TARGET_MS;
}

async function measureOperation(
  operation: Operations[string],
  sampleCount: number,
  targetMs: number,
): Promise<Measurement> {
  const durationsMs: number[] = [];
  const gapCounts: number[] = [];
  while (durationsMs.length < sampleCount) {
    const startedAt = performance.now();
    const result = await operation();
    durationsMs.push(getElapsedMs(startedAt));
    // Pages and metrics are strings, in which gaps are not counted.
    if (typeof result !== "string") gapCounts.push(countGaps(result));
  }
  const maxMs = Math.max(...durationsMs);
  const notes = [`maximum ${maxMs.toFixed(0)} ms`];
  if (gapCounts.length > 0) notes.push(`at most ${Math.max(...gapCounts)} gaps`);
  if (maxMs >= targetMs) notes.push(`target ${targetMs} ms MISSED`);
  return { value: getMedian(durationsMs), unit: "ms", note: notes.join(", ") };
}

async function* measureReads(context: CaseContext): AsyncGenerator<Measurement> {
  const { options, scaleCount } = context;
  const sizes: DataSizes = {
    liveJobCount: scaleCount(options.liveJobs),
    finishedJobCount: scaleCount(options.finishedJobs),
    rowCount: scaleCount(options.tableRows),
    entryCount: scaleCount(options.entries),
  };
  const { app, configPath } = await loadConfiguredApp(context, "large", SWEEPS_YAML);
  const manySweeps = await loadConfiguredApp(context, "many", buildManyEntriesYaml(sizes));
  await loadData(context.databaseUrl, app, sizes);
  const operations = {
    ...listMethods(app),
    ...listCommands(context, configPath),
    ...listPages(app),
    ...listManySweepsMethods(manySweeps.app, sizes.entryCount),
  };
  for (const [label, operation] of Object.entries(operations)) {
    try {
      yield {
        label,
        ...(await measureOperation(operation, scaleCount(options.samples), getTargetMs(label))),
      };
    } catch (error) {
      yield { label, value: Number.NaN, unit: "ms", note: String(error).replace(/\s+/g, " ").slice(0, 200) };
    }
  }
  await Promise.all([app.stop(), manySweeps.app.stop()]);
}

export default {
  timeoutMs: 60 * 60_000,
  createCases: () => [{ name: "reads", title: "median", measure: measureReads }],
} satisfies Suite;
