import type pg from "pg";
import { type Duesweep, type Job, type JobContext, type JobOptions, job } from "../../../dist/index.js";

export interface FeatureFixture {
  app: Duesweep;
  pool: pg.Pool;
  workJob: Job<number>;
}

/** A queue feature to measure. The argument of each job is a unique number. */
export interface Feature {
  title: string;
  options?: JobOptions<number>;
  /** The number of attempts that each job needs. Default: 1. */
  attempts?: number;
  handler?(context: JobContext): unknown;
  /** Default: `enqueueMany`. */
  enqueue?(fixture: FeatureFixture, numbers: number[]): Promise<unknown>;
  /** Enqueues a backlog that never runs, with negative numbers. If undefined, the backlog runs. */
  enqueueBlocked?(fixture: FeatureFixture, numbers: number[]): Promise<unknown>;
  /** Runs after `enqueueBlocked` has stored the backlog. */
  finishSetup?(fixture: FeatureFixture): Promise<unknown>;
}

export const PAUSED_QUEUE = "paused";
export const BATCH_SIZE = 250;
export const followUp: Job<void> = job("followUp", () => {});

const enqueueMany = ({ app, workJob }: FeatureFixture, numbers: number[]): Promise<unknown> =>
  app.enqueueMany(workJob, numbers);

/** Assigns the only slot of each concurrency key to a job that never starts. */
const occupyAllSlots = ({ pool }: FeatureFixture): Promise<unknown> =>
  pool.query(`
    insert into duesweep.live_jobs (run_at, priority, stage, queue, lane, name, args, slot_key, claim)
    select now(), 0, 'ready', '${PAUSED_QUEUE}', '', 'work', '0', slot_key, 0 from duesweep.live_jobs group by slot_key`);

export const FEATURES: Record<string, Feature> = {
  plain: { title: "plain" },
  unique: {
    title: "unique",
    enqueue: ({ app, workJob }, numbers) => app.enqueueMany(workJob, numbers, { unique: String }),
  },
  debounce: {
    title: "debounce",
    enqueue: ({ app, workJob }, numbers) => app.enqueueMany(workJob, numbers, { debounce: String }),
  },
  "blocked-on-one-key": {
    title: "concurrency, beside jobs blocked on one key",
    options: { concurrency: { limit: 1, key: (number) => String(Math.max(number, -1)) } },
    enqueueBlocked: enqueueMany,
    finishSetup: occupyAllSlots,
  },
  "blocked-on-distinct-keys": {
    title: "concurrency, beside jobs blocked on a key each",
    options: { concurrency: { limit: 1, key: String } },
    enqueueBlocked: enqueueMany,
    finishSetup: occupyAllSlots,
  },
  "one-key": {
    title: "concurrency, all through one key of 100 slots",
    options: { concurrency: { limit: 100 } },
  },
  rate: {
    title: "rate, all through one key of 50,000 per second",
    options: { rate: { limit: "50000 per second" } },
  },
  batch: {
    title: `batches of ${BATCH_SIZE} with a follow-up`,
    async enqueue({ app, workJob }, numbers) {
      for (let offset = 0; offset < numbers.length; offset += BATCH_SIZE) {
        const calls = numbers.slice(offset, offset + BATCH_SIZE).map((number) => workJob.with(number));
        await app.enqueueBatch(calls, { followUp: followUp.with() });
      }
    },
  },
  steps: {
    title: "a step with a checkpoint",
    handler: ({ step }) => step("only", ({ checkpoint }) => checkpoint(1)),
  },
  retry: {
    title: "one failure and a retry",
    options: { backoff: "1 ms" },
    attempts: 2,
    handler({ attempt }) {
      if (attempt === 1) throw new Error("The first attempt fails.");
    },
  },
  paused: {
    title: "plain, beside a paused queue",
    enqueueBlocked: ({ app, workJob }, numbers) => app.enqueueMany(workJob, numbers, { queue: PAUSED_QUEUE }),
  },
  sql: {
    title: "`duesweep.enqueue` in SQL",
    enqueue: ({ pool }, numbers) =>
      pool.query("select count(duesweep.enqueue('work', number)) from jsonb_array_elements($1) number", [
        JSON.stringify(numbers),
      ]),
  },
};
