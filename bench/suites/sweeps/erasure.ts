// Erases and restores one large account, and reads a large audit log.
import assert from "node:assert/strict";
import { randomInt } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { connectClient, queryOnce } from "../../../test/support/query.ts";
import { writeTemporaryFile } from "../../fixture/app.ts";
import { createCliRunner, getPackageUrl } from "../../fixture/build.ts";
import {
  countRows,
  formatCount,
  getElapsedMs,
  getMedian,
  getPercentile,
  waitForSqlCondition,
} from "../../fixture/measurement.ts";
import type { Measurement } from "../../suite.ts";
import { buildSweepYaml, type SweepDriver } from "./sweep-driver.ts";

const PROJECT_COUNT = 1000;
const OTHER_FILE_COUNT = 10_000;
const FILE_COUNTS = [100_000, 1_000_000];
const LOOKUP_COUNT = 200;

/** Account 1 is due and has `fileCount` files. Account 2 is not due. */
async function createAccounts(driver: SweepDriver, fileCount: number): Promise<void> {
  await driver.createRecords(2, "case when id = 1 then now() end, 0, ''");
  await queryOnce(
    driver.context.databaseUrl,
    `create table projects (id, record_id) as select id, 1 + (id = 0)::integer from generate_series(0, ${PROJECT_COUNT}) id`,
    `create table files (id, project_id, path, legal_hold) as
     select id, case when id > 0 then 1 + id % ${PROJECT_COUNT} else 0 end, md5(id::text), false
     from generate_series(-${OTHER_FILE_COUNT - 1}, ${fileCount}) id`,
    "alter table projects add primary key (id), add foreign key (record_id) references records",
    "alter table files add primary key (id), add foreign key (project_id) references projects",
    "create index on projects (record_id); create index on files (project_id)",
    "vacuum (freeze, analyze) projects, files",
    "checkpoint",
  );
}

/** Updates another account's files, and inserts into the same table. */
async function sampleWrites(databaseUrl: string, isFinished: () => boolean): Promise<number[]> {
  const client = await connectClient(databaseUrl);
  const durationsMs: number[] = [];
  for (; !isFinished(); await sleep(5)) {
    const startedAt = performance.now();
    await (durationsMs.length % 2 === 0
      ? client.query("update files set path = path where id = $1", [-randomInt(OTHER_FILE_COUNT)])
      : client.query("insert into files values ($1, 0, '', false)", [
          -OTHER_FILE_COUNT - durationsMs.length,
        ]));
    durationsMs.push(getElapsedMs(startedAt));
  }
  await client.end();
  return durationsMs;
}

export async function* measureLargeAccount(driver: SweepDriver): AsyncGenerator<Measurement> {
  const { app, client, context } = driver;
  for (const unscaledCount of FILE_COUNTS) {
    const fileCount = context.scaleCount(unscaledCount);
    const label = `${formatCount(fileCount)} child rows`;
    await client.query("drop schema if exists duesweep cascade; drop table if exists files, projects");
    await createAccounts(driver, fileCount);
    const options = "cascade: [projects, files], protect: { files: legal_hold }, archive_for: 7 days";
    await driver.startWorker(buildSweepYaml(`action: { delete: { ${options} } }, audit_for: 6 years`));
    let startedAt = performance.now();
    let isFinished = false;
    const [writesMs] = await Promise.all([
      sampleWrites(context.databaseUrl, () => isFinished),
      waitForSqlCondition(client, "not exists (select from records where id = 1)").finally(
        () => (isFinished = true),
      ),
    ]);
    yield { label: `${label}, erased`, value: getElapsedMs(startedAt) / 1000, unit: "s" };
    yield {
      label: `${label}, peak memory`,
      value: await driver.readPeakMemoryMb(),
      unit: "MB",
      maxValue: 200,
    };
    const note = `maximum ${getPercentile(writesMs, 100).toFixed(0)} ms of ${formatCount(writesMs.length)}`;
    yield {
      label: `${label}, application writes (p99)`,
      value: getPercentile(writesMs, 99),
      unit: "ms",
      maxValue: 100,
      note,
    };
    await driver.stopWorker();
    assert.equal(await countRows(client, "files where id > 0"), 0, "Files of the erased account remain.");

    await app.pause({ entry: "sweep" });
    startedAt = performance.now();
    await app.restore("sweep", "1");
    yield { label: `${label}, restored`, value: getElapsedMs(startedAt) / 1000, unit: "s" };
    assert.equal(await countRows(client, "files where id > 0"), fileCount, "The restore left out files.");
    await app.stop();
  }
}

export async function* measureAuditLog(driver: SweepDriver): AsyncGenerator<Measurement> {
  const { app, context } = driver;
  const entryCount = context.scaleCount(10_000_000);
  await driver.createRecords(1, "now(), 0, ''");
  await driver.startWorker(buildSweepYaml("action: delete, audit_for: 6 years"));
  await driver.waitForLastPass();
  await driver.stopWorker();
  await queryOnce(
    context.databaseUrl,
    `insert into duesweep.audit_log (recorded_at, expires_at, due_value, rule_id, key, outcome, row_counts)
     select at, at + interval '6 years', due_value, rule_id, step, outcome, row_counts
     from duesweep.audit_log, generate_series(2, ${entryCount}) step,
       lateral (select recorded_at + (step - ${entryCount}) * interval '1 second' as at) entry`,
    // Otherwise autovacuum and a checkpoint would process the new rows during the look-ups.
    "vacuum analyze duesweep.audit_log",
    "checkpoint",
  );
  const lookups = {
    "app.audit of one key": async (key: string) =>
      assert.equal((await Array.fromAsync(app.audit("sweep", { key }))).length, 1),
    "app.why": async (key: string) => assert.equal((await app.why("sweep", key)).verdict, "gone"),
  };
  for (const [name, lookUp] of Object.entries(lookups)) {
    const durationsMs: number[] = [];
    while (durationsMs.length < LOOKUP_COUNT) {
      const startedAt = performance.now();
      await lookUp(String(1 + randomInt(entryCount)));
      durationsMs.push(getElapsedMs(startedAt));
    }
    const label = `${name} among ${formatCount(entryCount)} (p99)`;
    const note = `median ${getMedian(durationsMs).toFixed(1)} ms`;
    yield { label, value: getPercentile(durationsMs, 99), unit: "ms", maxValue: 50, note };
  }

  const config = `import { createDuesweep } from "${getPackageUrl(context.buildDirectory)}";
    export default createDuesweep({ database: "${context.databaseUrl}", recurring: "recurring.yml" });`;
  const configPath = await writeTemporaryFile(context, "config.mjs", config);
  const runCli = createCliRunner(context.buildDirectory, context.temporaryDirectory);
  const since = new Date(Date.now() - Math.min(entryCount, 100_000) * 1000).toISOString();
  for (const args of [["7"], ["--since", since, "--csv"]]) {
    const startedAt = performance.now();
    const { stdout } = await runCli(["audit", "sweep", ...args, "--config", configPath]);
    const label = args.length === 1 ? "duesweep audit of one key" : "duesweep audit --csv";
    yield {
      label,
      value: getElapsedMs(startedAt),
      unit: "ms",
      note: `${formatCount(stdout.split("\n").length - 1)} lines`,
    };
  }
}
