import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { job } from "../../../dist/index.js";
import { createApp, waitForNoReadyJobs } from "../../fixture/app.ts";
import {
  countRows,
  formatCount,
  measurePeakMemory,
  measureRate,
  pollUntil,
  queryNumber,
} from "../../fixture/measurement.ts";
import type { BenchmarkCase, CaseContext, Measurement, Topology } from "../../suite.ts";

interface DrainOptions {
  jobCount?: number;
  queueCount?: number;
  concurrency?: number;
  /** Added to the arguments of every job. */
  text?: string;
  handler?(jobIndex: number): unknown;
  topology?: Topology;
}

const BATCH_SIZE = 1000;
const HANDLER_SLEEP_MS = 20;
const BACKLOG_MEASURED_COUNT = 100_000;
const IDLE_DURATION_MS = 12_000;

/** Times from the first handler's start until the last outcome is stored. */
async function measureDrain(context: CaseContext, options: DrainOptions): Promise<Measurement> {
  const { queueCount = 1, concurrency, text, handler } = options;
  const batchCount = Math.ceil(context.scaleCount(options.jobCount ?? 200_000) / BATCH_SIZE);
  const jobCount = batchCount * BATCH_SIZE;
  let startedCount = 0;
  let startedAt = 0;
  const task = job(
    "task",
    ({ n }: { n: number; text?: string }) => {
      startedAt ||= performance.now();
      startedCount++;
      return handler?.(n);
    },
    { backoff: "1 hour" },
  );
  const app = await createApp(context, { jobs: [task] });
  for (let batchIndex = 0; batchIndex < batchCount; batchIndex++) {
    const batch = Array.from({ length: BATCH_SIZE }, (_, index) => ({
      n: batchIndex * BATCH_SIZE + index,
      text,
    }));
    await app.enqueueMany(task, batch, { queue: `queue ${batchIndex % queueCount}` });
  }
  await context.queuePool.query("vacuum analyze");
  await app.start({ concurrency });
  await pollUntil(() => startedCount >= jobCount, "every job to start");
  await waitForNoReadyJobs(context);
  const rate = measureRate(jobCount, startedAt);
  assert.equal(await queryNumber(context.queuePool, "select sum(attempts) from duesweep.jobs"), jobCount);
  await app.stop();
  return rate;
}

function createDrainCase(name: string, title: string, options: DrainOptions = {}): BenchmarkCase {
  return {
    name,
    title,
    topology: options.topology,
    measure: async (context) => [await measureDrain(context, options)],
  };
}

function createSleepingHandlerCase(concurrency: number): BenchmarkCase {
  return {
    name: `wait-${concurrency}`,
    title: `handlers that wait ${HANDLER_SLEEP_MS} ms, concurrency ${concurrency}`,
    async measure(context) {
      const handler = (): Promise<void> => sleep(HANDLER_SLEEP_MS);
      const rate = await measureDrain(context, { jobCount: concurrency * 200, concurrency, handler });
      const idealRate = (concurrency * 1000) / HANDLER_SLEEP_MS;
      return [{ ...rate, note: `${Math.round((100 * rate.value) / idealRate)}% of the ideal` }];
    },
  };
}

function failEveryTenthJob(jobIndex: number): void {
  if (jobIndex % 10 === 0) throw new Error("Intentional failure.");
}

/** Drains jobs while `backlogCount` more are ready behind them, or are scheduled for the next day. */
function createBacklogCase(
  name: string,
  backlogCount: number,
  backlogStage: "ready" | "scheduled",
): BenchmarkCase {
  const kind = backlogStage === "ready" ? "waiting" : "future";
  return {
    name,
    title: `${formatCount(BACKLOG_MEASURED_COUNT)} no-op jobs, ${formatCount(backlogCount)} more ${kind}`,
    async measure(context) {
      const measuredCount = context.scaleCount(BACKLOG_MEASURED_COUNT);
      let startedCount = 0;
      let startedAt = 0;
      let rate: Measurement | undefined;
      const task = job("task", () => {
        if (++startedCount === 1) startedAt = performance.now();
        if (startedCount === measuredCount) rate = measureRate(measuredCount, startedAt);
      });
      const app = await createApp(context, { jobs: [task] });
      const insertJobs = (count: number, stage: string): Promise<unknown> =>
        context.pool.query(`
          insert into duesweep.live_jobs (run_at, priority, stage, queue, lane, name, args)
          select now() + interval '${stage === "ready" ? 0 : 1} day', 0, '${stage}', 'default', '', 'task', json_build_object('n', n)
          from generate_series(1, ${count}) n`);
      await insertJobs(measuredCount, "ready");
      await insertJobs(context.scaleCount(backlogCount), backlogStage);
      await context.pool.query("vacuum analyze");
      await context.pool.query("checkpoint");
      await app.start();
      await pollUntil(() => rate, `${measuredCount} jobs to start`);
      await app.stop();
      assert.equal(await countRows(context.pool, "duesweep.finished_jobs"), startedCount);
      return [rate as Measurement, measurePeakMemory()];
    },
  };
}

export const QUEUE_CASES: BenchmarkCase[] = [
  createDrainCase("drain", "no-op jobs"),
  createDrainCase("drain-delay", "no-op jobs, 1 ms of delay each way", { topology: "network-delay" }),
  createDrainCase("drain-pgbouncer", "no-op jobs, through PgBouncer", { topology: "pgbouncer" }),
  createDrainCase("drain-queue-database", "no-op jobs, separate queue database", {
    topology: "queue-database",
  }),
  createDrainCase("drain-stock", "no-op jobs, stock server settings", { topology: "stock-settings" }),
  createDrainCase("large-arguments", "10 kB arguments", {
    jobCount: 20_000,
    text: randomBytes(5000).toString("hex"),
  }),
  createDrainCase("queues", "100 queues", { queueCount: 100 }),
  createDrainCase("failing", "a tenth of the jobs failing", { handler: failEveryTenthJob }),
  createSleepingHandlerCase(10),
  createSleepingHandlerCase(500),
  createBacklogCase("few-waiting", 100_000, "ready"),
  createBacklogCase("many-waiting", 10_000_000, "ready"),
  createBacklogCase("many-future", 10_000_000, "scheduled"),
];

export const IDLE_CASE: BenchmarkCase = {
  name: "idle",
  title: "an idle process",
  async measure(context) {
    const app = await createApp(context, { jobs: [job("task", () => {})] });
    // A backend flushes its statistics when it exits, so the app stops before each reading.
    const countCommitsAfter = async (durationMs: number): Promise<number> => {
      await app.start();
      await sleep(durationMs);
      await app.stop();
      await sleep(200);
      return queryNumber(
        context.pool,
        "select xact_commit from pg_stat_database where datname = current_database()",
      );
    };
    const shortRunMs = context.scaleCount(2000);
    const idleMs = context.scaleCount(IDLE_DURATION_MS);
    const afterWarmUp = await countCommitsAfter(context.scaleCount(1000));
    const afterShortRun = await countCommitsAfter(shortRunMs);
    const afterLongRun = await countCommitsAfter(shortRunMs + idleMs);
    // Subtracting the short run removes the transactions of start and stop.
    const idleCommitCount = afterLongRun - afterShortRun - (afterShortRun - afterWarmUp);
    return [{ label: "transactions per second", value: (idleCommitCount * 1000) / idleMs, unit: "" }];
  },
};
