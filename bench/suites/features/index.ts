import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import pg from "pg";
import { job } from "../../../dist/index.js";
import { queryOnce } from "../../../test/support/query.ts";
import { createApp } from "../../fixture/app.ts";
import { formatCount, getElapsedMs, measureRate, pollUntil } from "../../fixture/measurement.ts";
import {
  type BenchmarkCase,
  type CaseContext,
  type Measurement,
  type Suite,
  scaleCount,
} from "../../suite.ts";
import {
  BATCH_SIZE,
  FEATURES,
  type Feature,
  type FeatureFixture,
  followUp,
  PAUSED_QUEUE,
} from "./definitions.ts";

const ANALYZE_SQL = "vacuum analyze duesweep.live_jobs";
const DEFAULT_DURATION_SECONDS = 2;
/** Also the number of runnable jobs next to a blocked backlog. */
const MIN_WAITING_COUNT = 1000;
const ENQUEUE_CHUNK_SIZE = 10_000;

/** Runs a worker for a fixed time, and replaces each job that succeeds, so that the backlog keeps its size. */
async function measureFeature(
  context: CaseContext,
  feature: Feature,
  waitingCount: number,
): Promise<Measurement[]> {
  const { databaseUrl, options } = context;
  const durationMs = context.scaleCount((options.seconds ?? DEFAULT_DURATION_SECONDS) * 1000);
  let succeededCount = 0;
  let retriedCount = 0;
  let enqueuedCount = 0;
  const workJob = job("work", (_: number, jobContext) => feature.handler?.(jobContext), feature.options);
  const app = await createApp(context, { jobs: [workJob, followUp] });
  const errors: unknown[] = [];
  app.on("error", ({ error }) => errors.push(error));
  app.on("job:retrying", () => retriedCount++);
  app.on("job:finished", ({ job, outcome }) => {
    if (job.name === workJob.name && outcome === "succeeded") succeededCount++;
  });
  // Closes every connection afterwards, as `countBufferAccesses` requires.
  const withFixture = <Result>(callback: (fixture: FeatureFixture) => Promise<Result>): Promise<Result> => {
    const pool = new pg.Pool({ connectionString: databaseUrl });
    return callback({ app, pool, workJob }).finally(() => Promise.all([app.stop(), pool.end()]));
  };
  const enqueueJobs = (fixture: FeatureFixture, count: number): Promise<void> =>
    enqueueInChunks(count, (length) => {
      const numbers = Array.from({ length }, () => ++enqueuedCount);
      return feature.enqueue?.(fixture, numbers) ?? app.enqueueMany(workJob, numbers);
    });

  await withFixture(async (fixture) => {
    await app.pause({ queue: PAUSED_QUEUE });
    if (options.staleStatistics) {
      await app.enqueue(followUp);
      await queryOnce(
        databaseUrl,
        "alter table duesweep.live_jobs set (autovacuum_enabled = false)",
        ANALYZE_SQL,
      );
    }
    const { enqueueBlocked } = feature;
    if (enqueueBlocked) {
      let blockedNumber = 0;
      await enqueueInChunks(waitingCount, (length) => {
        const numbers = Array.from({ length }, () => --blockedNumber);
        return enqueueBlocked(fixture, numbers);
      });
    }
    await feature.finishSetup?.(fixture);
    await enqueueJobs(fixture, enqueueBlocked ? MIN_WAITING_COUNT : waitingCount);
    if (!options.staleStatistics) await fixture.pool.query(ANALYZE_SQL);
  });

  const initialCount = enqueuedCount;
  const countUnreplacedJobs = (): number => initialCount + succeededCount - enqueuedCount;
  // With a large backlog, many jobs have had only their first attempt when the time is up.
  const countCompletedJobs = (): number => (succeededCount + retriedCount) / (feature.attempts ?? 1);
  const initialBufferCount = await countBufferAccesses(databaseUrl);
  const rate = await withFixture(async (fixture) => {
    await app.start();
    const startedAt = performance.now();
    while (getElapsedMs(startedAt) < durationMs) {
      const count = Math.min(Math.floor(countUnreplacedJobs() / BATCH_SIZE) * BATCH_SIZE, ENQUEUE_CHUNK_SIZE);
      await (count > 0 ? enqueueJobs(fixture, count) : sleep(1));
    }
    // At a small scale, `durationMs` can elapse before the first job completes.
    await pollUntil(() => countCompletedJobs() > 0, "the first job to complete");
    await app.stop();
    await enqueueJobs(fixture, countUnreplacedJobs());
    return measureRate(countCompletedJobs(), startedAt);
  });
  // Unlike the rate, this hardly depends on other load on the machine.
  const buffersPerJob =
    ((await countBufferAccesses(databaseUrl)) - initialBufferCount) / countCompletedJobs();

  const [history] = await queryOnce(
    databaseUrl,
    "select count(*)::integer from duesweep.finished_jobs where name = 'work'",
  );
  assert.deepEqual({ finishedCount: history?.count, errors }, { finishedCount: succeededCount, errors: [] });
  return [rate, { label: "buffers per job", value: buffersPerJob, unit: "" }];
}

/** Enqueues two chunks concurrently, so that the server inserts one while the client builds the next. */
async function enqueueInChunks(count: number, enqueue: (size: number) => Promise<unknown>): Promise<void> {
  let remainingCount = count;
  const enqueueRemaining = async (): Promise<void> => {
    while (remainingCount > 0) {
      const size = Math.min(remainingCount, ENQUEUE_CHUNK_SIZE);
      remainingCount -= size;
      await enqueue(size);
    }
  };
  await Promise.all([enqueueRemaining(), enqueueRemaining()]);
}

/** Waits for all other connections to close, because a backend flushes its statistics when it exits. */
async function countBufferAccesses(databaseUrl: string): Promise<number> {
  const otherBackendsSql = `
    select from pg_stat_activity
    where datname = current_database() and backend_type = 'client backend' and pid <> pg_backend_pid()`;
  await pollUntil(
    async () => (await queryOnce(databaseUrl, otherBackendsSql)).length === 0,
    "the connections to close",
  );
  const [row] = await queryOnce(
    databaseUrl,
    "select blks_hit + blks_read as buffers from pg_stat_database where datname = current_database()",
  );
  return Number(row?.buffers);
}

export default {
  timeoutMs: 30 * 60_000,
  runsInMainProcess: true,
  createCases({ waitingJobs, scale }) {
    const waitingCounts = new Set(
      waitingJobs.map((count) => Math.max(scaleCount(count, scale), MIN_WAITING_COUNT)),
    );
    return Object.entries(FEATURES).flatMap(([name, feature]) =>
      [...waitingCounts].map(
        (waitingCount): BenchmarkCase => ({
          name,
          title: `${feature.title}, ${formatCount(waitingCount)} waiting`,
          measure: (context) => measureFeature(context, feature, waitingCount),
        }),
      ),
    );
  },
} satisfies Suite;
