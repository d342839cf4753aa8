// Sweeps a large backlog, and measures its effect on the application's own queries and jobs.
import { randomInt } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { connectClient } from "../../../test/support/query.ts";
import {
  countRows,
  formatCount,
  getElapsedMs,
  getPercentile,
  queryNumbers,
  waitForSqlCondition,
} from "../../fixture/measurement.ts";
import type { Measurement } from "../../suite.ts";
import { buildSweepYaml, type SweepDriver } from "./sweep-driver.ts";
import { latencyProbe } from "./worker.js";

interface QuerySamples {
  readsMs: number[];
  writesMs: number[];
  lockTimeoutCount: number;
}

const DEFAULT_BACKLOG = 10_000;
const SQLSTATE_LOCK_NOT_AVAILABLE = "55P03";

export async function* measureBacklog(driver: SweepDriver, actionYaml: string): AsyncGenerator<Measurement> {
  const { client, context } = driver;
  const dueCount = context.scaleCount(1_000_000);
  const rowCount = Math.ceil(dueCount * 1.1);
  const dueAtSql = `now() + case when id <= ${dueCount} then interval '-1 year' else interval '1 year' end + id * interval '1 second'`;
  await driver.createRecords(rowCount, `${dueAtSql}, 0, md5(id::text)`);
  const beforeSweep = await sampleApplicationQueries(context.databaseUrl, rowCount, (count) => count >= 100);

  await driver.startWorker(buildSweepYaml(actionYaml));
  const startedAt = performance.now();
  const initialMemoryMb = await driver.readPeakMemoryMb();
  let isFinished = false;
  const [duringSweep, queueDepths] = await Promise.all([
    sampleApplicationQueries(context.databaseUrl, rowCount, () => isFinished),
    sampleQueueDepths(driver).finally(() => (isFinished = true)),
  ]);
  const durationMs = getElapsedMs(startedAt);
  await waitForSqlCondition(client, "not exists (select from duesweep.live_jobs)");

  yield { label: `${formatCount(dueCount)} due rows`, value: durationMs / 1000, unit: "s" };
  yield await verifyRemainingRows(driver, rowCount - dueCount);
  const memoryNote = `${initialMemoryMb.toFixed(0)} MB at start`;
  yield {
    label: "peak memory",
    value: await driver.readPeakMemoryMb(),
    unit: "MB",
    maxValue: 200,
    note: memoryNote,
  };
  await driver.stopWorker();
  yield {
    label: "maximum queued jobs",
    value: getPercentile(queueDepths, 100),
    unit: "",
    maxValue: DEFAULT_BACKLOG,
    note: `${queueDepths.length} samples`,
  };
  for (const kind of ["reads", "writes"] as const) {
    yield {
      label: `application ${kind} (p99)`,
      value: getPercentile(duringSweep[`${kind}Ms`], 99),
      unit: "ms",
      note: `${getPercentile(beforeSweep[`${kind}Ms`], 99).toFixed(1)} ms before the sweep`,
    };
  }
  yield {
    label: "writes that waited 100 ms for a lock",
    value: duringSweep.lockTimeoutCount,
    unit: "",
    maxValue: 0,
    note: `${formatCount(duringSweep.writesMs.length)} writes`,
  };
  const maxLatencyMs = getPercentile(await queryNumbers(client, "select milliseconds from latencies"), 100);
  yield { label: "maximum latency of an ordinary job", value: maxLatencyMs, unit: "ms", maxValue: 1000 };
}

export async function verifyRemainingRows(
  { client }: SweepDriver,
  expectedCount: number,
): Promise<Measurement> {
  const value = Math.abs(expectedCount - (await countRows(client, "records")));
  return { label: "rows missed or wrongly deleted", value, unit: "", maxValue: 0 };
}

/** Counts the queued record jobs and enqueues a latency probe every 250 ms, until the sweep has finished. */
async function sampleQueueDepths({ app, client }: SweepDriver): Promise<number[]> {
  const depths: number[] = [];
  do {
    await app.enqueue(latencyProbe, Date.now());
    depths.push(
      await countRows(client, "duesweep.live_jobs where stage = 'ready' and lane = 'record:sweep'"),
    );
    await sleep(250);
  } while (depths.at(-1) || (await countRows(client, "duesweep.passes")) === 0);
  return depths;
}

/** Reads random rows, and updates the rows that the sweep is about to delete. */
async function sampleApplicationQueries(
  databaseUrl: string,
  rowCount: number,
  shouldStop: (sampleCount: number) => boolean,
): Promise<QuerySamples> {
  const client = await connectClient(databaseUrl);
  const samples: QuerySamples = { readsMs: [], writesMs: [], lockTimeoutCount: 0 };
  const timeQuery = async (text: string, id: number): Promise<number> => {
    const startedAt = performance.now();
    await client.query(text, [id]).catch((error: { code?: string }) => {
      if (error.code !== SQLSTATE_LOCK_NOT_AVAILABLE) throw error;
      samples.lockTimeoutCount++;
    });
    return getElapsedMs(startedAt);
  };
  await client.query("set lock_timeout = '100ms'");
  for (let minId = 1; !shouldStop(samples.readsMs.length); await sleep(10)) {
    samples.readsMs.push(await timeQuery("select * from records where id = $1", randomInt(rowCount)));
    minId = (await client.query("select min(id) from records where id >= $1", [minId])).rows[0].min;
    samples.writesMs.push(
      await timeQuery("update records set tenant = tenant + 1 where id = $1", minId + randomInt(10)),
    );
  }
  await client.end();
  return samples;
}
