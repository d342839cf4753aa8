// Times `duesweep import` on a million jobs, from a file and from a table, into each target.
import assert from "node:assert/strict";
import { writeTemporaryFile } from "../fixture/app.ts";
import { createCliRunner, getPackageUrl } from "../fixture/build.ts";
import { convertKibibytesToMegabytes, getElapsedMs, queryNumber } from "../fixture/measurement.ts";
import { type BenchmarkCase, type CaseContext, type Measurement, type Suite, scaleCount } from "../suite.ts";

interface ImportTarget {
  flags: string[];
  countSql: string;
}

const JOB_COUNT = 1_000_000;
const FIRST_RUN_AT_EPOCH_SECONDS = 4_000_000_000;
const LINES_PER_CHUNK = 1000;
const SIDEKIQ_FILE_NAME = "sidekiq.jsonl";

const SOURCES = { sidekiq: SIDEKIQ_FILE_NAME, "pg-boss": "pg-boss" };
const TARGETS: Record<string, ImportTarget> = {
  column: {
    flags: ["--column", "messages.due_at", "--key", "0", "--where", "trashed"],
    countSql: "select count(due_at) from messages",
  },
  queue: {
    flags: ["--enqueue", "burn"],
    countSql: "select count(*) from duesweep.jobs where state = 'scheduled'",
  },
};

function buildTablesSql(jobCount: number): string[] {
  return [
    "create table messages (id bigint primary key, trashed boolean not null, due_at timestamptz)",
    `insert into messages select n, true from generate_series(1, ${jobCount}) n`,
    "create index on messages (due_at) where due_at is not null",
    "create schema pgboss",
    `create table pgboss.job as
     select gen_random_uuid() as id, 'Burn' as name, jsonb_build_array(n) as data, 'created' as state,
       to_timestamp(${FIRST_RUN_AT_EPOCH_SECONDS} + n) as start_after
     from generate_series(1, ${jobCount}) n`,
    "vacuum analyze",
  ];
}

function* generateSidekiqChunks(jobCount: number): Generator<string> {
  let chunk = "";
  for (let id = 1; id <= jobCount; id++) {
    const jid = id.toString(16).padStart(24, "0");
    const at = FIRST_RUN_AT_EPOCH_SECONDS + id + 0.25;
    chunk += `${JSON.stringify({ class: "Burn", args: [id], retry: true, queue: "default", jid, at })}\n`;
    if (id % LINES_PER_CHUNK > 0 && id < jobCount) continue;
    yield chunk;
    chunk = "";
  }
}

async function measureImport(
  context: CaseContext,
  source: string,
  target: ImportTarget,
): Promise<Measurement[]> {
  const jobCount = context.scaleCount(JOB_COUNT);
  if (source === SIDEKIQ_FILE_NAME)
    await writeTemporaryFile(context, source, generateSidekiqChunks(jobCount));
  const configPath = await writeTemporaryFile(
    context,
    "app.mjs",
    `import { createDuesweep, job } from "${getPackageUrl(context.buildDirectory)}";
    process.on("exit", () => console.error("peak", process.resourceUsage().maxRSS));
    export default createDuesweep({ database: "${context.databaseUrl}", recurring: false, jobs: [job("burn", () => {})] });`,
  );
  const runCli = createCliRunner(context.buildDirectory, context.temporaryDirectory);
  const startedAt = performance.now();
  const child = await runCli([
    "import",
    source,
    "--config",
    configPath,
    "--job",
    "Burn",
    ...target.flags,
    "--apply",
  ]);
  const durationMs = getElapsedMs(startedAt);
  assert.equal(await queryNumber(context.pool, target.countSql), jobCount);
  const peakKibibytes = Number(child.lines(/^peak /)[0]?.split(" ")[1]);
  return [
    { value: durationMs / 1000, unit: "s" },
    { label: "peak memory", value: convertKibibytesToMegabytes(peakKibibytes), unit: "MB" },
  ];
}

export default {
  timeoutMs: 30 * 60_000,
  getTemplateSql: (_caseName, { scale }) => buildTablesSql(scaleCount(JOB_COUNT, scale)),
  createCases: () =>
    Object.entries(SOURCES).flatMap(([sourceName, source]) =>
      Object.entries(TARGETS).map(
        ([targetName, target]): BenchmarkCase => ({
          name: `${sourceName}-${targetName}`,
          title: `${source} to the ${targetName}`,
          measure: (context) => measureImport(context, source, target),
        }),
      ),
    ),
} satisfies Suite;
