// Shows whether throughput, table size and memory stay stable under sustained load.
import assert from "node:assert/strict";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { job } from "../../dist/index.js";
import { createApp, waitForNoReadyJobs } from "../fixture/app.ts";
import { startWorkerProcess, stopWorkerProcess } from "../fixture/build.ts";
import {
  convertKibibytesToMegabytes,
  countRows,
  getElapsedMs,
  measurePeakMemory,
  pollUntil,
  queryNumber,
} from "../fixture/measurement.ts";
import type { CaseContext, Measurement, Suite } from "../suite.ts";

const INTERVAL_COUNT = 10;
const INTERVAL_MS = 60_000;
const SIZE_DURATION_MS = 30_000;
const MAX_SIZE_MB = 200;
const BATCH_SIZE = 1000;
const MAX_WAITING_COUNT = 10_000;

async function* measureSteadyLoad(context: CaseContext): AsyncGenerator<Measurement> {
  let enqueuedCount = 0;
  let handledCount = 0;
  const task = job("task", (_: { n: number }) => void handledCount++);
  const app = await createApp(context, { jobs: [task], history: "1 minute" });
  await app.start();
  const intervalMs = context.scaleCount(INTERVAL_MS);
  for (let minute = 1; minute <= INTERVAL_COUNT; minute++) {
    const initialCount = handledCount;
    const endsAt = performance.now() + intervalMs;
    while (performance.now() < endsAt) {
      await app.enqueueMany(
        task,
        Array.from({ length: BATCH_SIZE }, () => ({ n: enqueuedCount++ })),
      );
      await pollUntil(() => enqueuedCount - handledCount < MAX_WAITING_COUNT, "the backlog to shrink");
    }
    const jobsPerSecond = ((handledCount - initialCount) * 1000) / intervalMs;
    const tableBytes = await queryNumber(context.pool, "select pg_total_relation_size('duesweep.live_jobs')");
    yield { label: `minute ${minute}`, value: jobsPerSecond, unit: "per second" };
    yield { label: `minute ${minute}, live_jobs size`, value: tableBytes / 1e6, unit: "MB" };
  }
  const startedAt = performance.now();
  const { gaps } = await app.status();
  yield { label: "status()", value: getElapsedMs(startedAt), unit: "ms", note: `${gaps.length} gaps` };
  await waitForNoReadyJobs(context);
  assert.equal(handledCount, enqueuedCount);
  yield measurePeakMemory();
}

/** The worker's role is no superuser, except through PgBouncer, which has its own login. */
async function* measurePeakSizes(context: CaseContext): AsyncGenerator<Measurement> {
  const { pool } = context;
  await pool.query("create role owner login; grant create on database bench to owner");
  const databaseUrl = Object.assign(new URL(context.databaseUrl), { username: "owner" }).href;
  await (await createApp(context, { database: databaseUrl })).stop();
  const worker = await startWorkerProcess(context.buildDirectory, [
    join(import.meta.dirname, "steady-worker.js"),
    databaseUrl,
  ]);
  const durationMs = context.scaleCount(SIZE_DURATION_MS);
  await sleep(durationMs);
  await stopWorkerProcess(worker);
  const finishedCount = await countRows(pool, "duesweep.finished_jobs");
  // The table is never truncated, so its last size is its largest.
  const tableBytes = await queryNumber(pool, "select pg_total_relation_size('duesweep.live_jobs')");
  const memoryMb = convertKibibytesToMegabytes(Number(/maxRSS (\d+)/.exec(worker.stdout)?.[1]));
  yield { value: (finishedCount * 1000) / durationMs, unit: "per second" };
  yield { label: "live_jobs size", value: tableBytes / 1e6, unit: "MB", maxValue: MAX_SIZE_MB };
  yield { label: "peak memory", value: memoryMb, unit: "MB", maxValue: MAX_SIZE_MB };
}

export default {
  timeoutMs: 15 * 60_000,
  usesClusterPerRun: true,
  createCases: () => [
    {
      name: "steady",
      title: "full speed, one minute of history",
      measure: measureSteadyLoad,
    },
    { name: "steady-size", title: "30 s at full speed, as the tables' owner", measure: measurePeakSizes },
    {
      name: "steady-size",
      title: "30 s at full speed, through PgBouncer",
      topology: "pgbouncer",
      measure: measurePeakSizes,
    },
  ],
} satisfies Suite;
