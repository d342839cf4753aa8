// Writes every kind of state. It runs in the 0.1.0 child process, and may use only the API of 0.1.0.
import type { Duesweep } from "../../src/index.ts";
import { waitUntil } from "../support/wait-until.ts";
import {
  CREATE_TABLE_STATEMENTS,
  type HandlerHooks,
  insertDueRecords,
  type Jobs,
  queryRows,
} from "./application.ts";
import { readSnapshot, type Snapshot } from "./snapshot.ts";

export interface SeedResult {
  batchId: string;
  /** The `idempotencyKey` that 0.1.0 passed to each failed attempt, by the label of the execution. */
  idempotencyKeys: Record<string, string | null>;
  /** The final state, as 0.1.0 reports it. */
  snapshot: Snapshot;
}

/** The executions that fail under 0.1.0. A record job does not retry a RangeError. */
const ERROR_CLASS_BY_LABEL: Record<string, ErrorConstructor> = {
  "plain:retrying": Error,
  "singleAttempt:failed": Error,
  "resumable:2": Error,
  "invoices:1": Error,
  "invoices:2": Error,
  "invoices:3": RangeError,
  "feeds:1": Error,
};

export async function seedState(
  app: Duesweep,
  jobs: Jobs,
  hooks: HandlerHooks,
  schedule: string,
): Promise<SeedResult> {
  const idempotencyKeys: SeedResult["idempotencyKeys"] = {};
  hooks.beforeExecution = ({ label, idempotencyKey }) => {
    const ErrorClass = ERROR_CLASS_BY_LABEL[label];
    if (!ErrorClass) return;
    idempotencyKeys[label] = idempotencyKey;
    throw new ErrorClass(`Injected failure of ${label}`);
  };

  for (const statement of CREATE_TABLE_STATEMENTS) await queryRows(app.db, statement);
  const batchId = await seedAttemptedWork(app, jobs);
  await seedWaitingJobs(app, jobs);
  await seedWaitingRecords(app);
  await seedSchedules(app, jobs, schedule);
  return { batchId, idempotencyKeys, snapshot: await readSnapshot(app, batchId) };
}

/** Runs the first pass of every sweep and the first attempt of these jobs. Returns the id of the batch. */
async function seedAttemptedWork(app: Duesweep, jobs: Jobs): Promise<string> {
  const rowCounts = {
    tokens: 120,
    uploads: 8,
    bookings: 3,
    members: 2,
    birthdays: 2,
    tickets: 1,
    invoices: 3,
    feeds: 1,
  };
  for (const [table, rowCount] of Object.entries(rowCounts))
    await insertDueRecords(app.db, table, 1, rowCount);

  await app.pause({ queue: "paused" });
  await app.enqueueMany(jobs.plain, ["finished", "retrying"]);
  await app.enqueue(jobs.singleAttempt, "failed");
  await app.enqueue(jobs.resumable, null);
  await app.enqueueMany(jobs.rateLimited, ["finished", "blocked"]);
  const batch = await app.enqueueBatch(
    [jobs.plain.with("batch finished"), jobs.plain.with("batch pending", { queue: "paused" })],
    { followUp: jobs.plain.with("batch follow-up") },
  );
  await app.run([], { due: true });
  return batch.id;
}

async function seedWaitingJobs(app: Duesweep, jobs: Jobs): Promise<void> {
  await app.enqueue(jobs.plain, "ready", { priority: -3, expiresIn: "1 day" });
  await app.enqueue(jobs.plain, "scheduled", { delay: "1 day" });
  await app.enqueueMany(jobs.serial, ["first", "second"]);
  await app.enqueue(jobs.plain, "unique", { unique: "key" });
  await app.enqueue(jobs.plain, "debounced", { debounce: "key" });
  // With a separate queue database, these stay in the outbox, because no process is left to relay them.
  await app.db.transaction(async (tx) => {
    await app.enqueueMany(jobs.plain, ["transactional 1", "transactional 2"], { tx });
  });
}

async function seedWaitingRecords(app: Duesweep): Promise<void> {
  await insertDueRecords(app.db, "documents", 1, 151);
  await queryRows(app.db, "update documents set legal_hold = true where id = 151");
  await app.approve("delete_uploads");
  // Moves the job from retrying to queued. Its failed attempt has captured the idempotency key.
  await app.retryRecord("charge_invoices", "1");
  await insertDueRecords(app.db, "drafts", 1, 2);
  await app.pause({ entry: "delete_drafts" });
  await app.trigger("delete_drafts");
}

async function seedSchedules(app: Duesweep, jobs: Jobs, schedule: string): Promise<void> {
  await app.pause({ entry: "paused_task" });
  await app.trigger("paused_task");
  await app.schedule("added", schedule, jobs.plain.with("added schedule"), { timeZone: "Europe/Madrid" });
  await app.schedule("added and paused", schedule, jobs.plain.with("paused schedule"));
  await app.pause({ entry: "added and paused" });
  await app.trigger("added and paused");

  // A due tick is kept when its schedule is replaced, which leaves exactly one overdue tick.
  const tickAt = await app.schedule("overdue", "every second", jobs.plain.with("overdue tick"));
  await waitUntil(
    async () => (await queryRows(app.db, `select where now() > '${tickAt.toISOString()}'`)).length,
  );
  await app.schedule("overdue", schedule, jobs.plain.with("overdue tick"));
}
