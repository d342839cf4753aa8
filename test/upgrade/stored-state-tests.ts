// What must hold after the current code has upgraded a database that 0.1.0 wrote, in every layout.
import { expect, it } from "vitest";
import type { TestApp } from "../support/app.ts";
import { collectEvents } from "../support/observe.ts";
import { insertDueRecords, queryRows } from "./application.ts";
import { countRows, createCurrentApp, jobs, readExecutions } from "./current-app.ts";
import { type Layout, registerSeededState } from "./seeded-state.ts";
import { READ_OPTIONS, readSnapshot } from "./snapshot.ts";

const ONCE_SWEEPS = ["remind_bookings", "greet_members", "celebrate_birthdays"];

/** Takes the due ticks, and works until no job is ready. */
function runDueWork(app: TestApp) {
  return app.run([], { due: true });
}

/** Returns the sorted labels of the handler calls that the current code commits during `action`. */
async function captureLabels(app: TestApp, action: () => Promise<unknown>): Promise<string[]> {
  const lastId = (await readExecutions(app)).reduce((max, { id }) => Math.max(max, id), 0);
  await action();
  return (await readExecutions(app)).filter(({ id }) => id > lastId).map(({ label }) => label);
}

async function readHolds(app: TestApp): Promise<Record<string, number | null>> {
  const { sweeps } = await app.status(READ_OPTIONS);
  return Object.fromEntries(
    sweeps.filter(({ state }) => state === "held").map(({ name, held }) => [name, held]),
  );
}

export function defineStoredStateTests(layout: Layout): void {
  const copySeededState = registerSeededState(layout);

  async function upgradeCopy() {
    const state = await copySeededState();
    const app = await createCurrentApp(state.options);
    await app.migrate();
    return { ...state, app };
  }

  it("reports the same jobs, batch, pauses, ticks, holds and history as 0.1.0", async () => {
    const { app, batchId, snapshot } = await upgradeCopy();
    // Guards the comparison below against a seed that has lost a kind of state.
    expect(new Set(snapshot.jobs.map((job) => job?.state))).toEqual(
      new Set(["ready", "scheduled", "blocked", "failed", "finished"]),
    );
    expect(snapshot.batch).toEqual({ total: 2, pending: 1, finished: 1, failed: 0 });
    expect(snapshot.sweeps.filter(({ failed }) => failed).map(({ name }) => name)).toEqual([
      "close_tickets",
      "charge_invoices",
    ]);
    const hasOutbox = layout === "a separate queue database";
    expect(snapshot.jobs.some((job) => job?.args === "transactional 1")).toBe(!hasOutbox);

    // toMatchObject allows fields that were added since 0.1.0.
    expect(await readSnapshot(app, batchId)).toMatchObject(snapshot);
  });

  it("runs each ready job once, and the others only when resumed, retried or triggered", async () => {
    const { app, batchId, idempotencyKeys } = await upgradeCopy();
    expect(await app.enqueue(jobs.plain, "duplicate", { unique: "key" })).toMatchObject({ isNew: false });
    await app.enqueue(jobs.plain, "debounced again", { debounce: "key" });
    const runAfter = (action?: () => Promise<unknown>) =>
      captureLabels(app, async () => {
        await action?.();
        await runDueWork(app);
      });

    expect(await runAfter()).toEqual([
      "invoices:1",
      "plain:debounced again",
      "plain:overdue tick",
      "plain:ready",
      "plain:transactional 1",
      "plain:transactional 2",
      "plain:unique",
      "serial:first",
      "serial:second",
      ...Array.from({ length: 8 }, (_, index) => `uploads:${index + 1}`),
    ]);

    expect(await runAfter(() => app.resume({ queue: "paused" }))).toEqual([
      "plain:batch follow-up",
      "plain:batch pending",
    ]);
    expect(await app.batch(batchId)).toEqual({ total: 2, pending: 0, finished: 2, failed: 0 });

    const resumeEntries = async () => {
      for (const entry of ["delete_drafts", "paused_task", "added and paused"]) await app.resume({ entry });
      await app.trigger("added");
    };
    expect(await runAfter(resumeEntries)).toEqual([
      "drafts:1",
      "drafts:2",
      "plain:added schedule",
      "plain:paused schedule",
      "plain:paused task",
    ]);

    const retryAll = async () => {
      const { jobs: allJobs } = await app.jobs({}, { ...READ_OPTIONS, limit: 200 });
      await app.retry({ ids: allJobs.filter(({ error }) => error).map(({ id }) => id) });
    };
    expect(await runAfter(retryAll)).toEqual([
      "feeds:1",
      "invoices:2",
      "invoices:3",
      "plain:retrying",
      "resumable:2",
      "resumable:3",
      "resumable:opened by 0.1.0",
      "singleAttempt:failed",
      "tickets:1",
    ]);

    // invoices:1 was queued, invoices:2 and feeds:1 (every_pass) were retrying, and invoices:3 had failed.
    for (const label of ["invoices:1", "invoices:2", "invoices:3", "feeds:1"]) {
      expect(idempotencyKeys[label]).toMatch(/^[0-9a-f]{32}$/);
      expect(await readExecutions(app, label)).toMatchObject([{ idempotencyKey: idempotencyKeys[label] }]);
    }
    expect((await app.jobs({ name: "plain", state: "scheduled" }, READ_OPTIONS)).jobs).toMatchObject([
      { argsPreview: '"scheduled"' },
    ]);
    expect((await app.jobs({ state: "blocked" }, READ_OPTIONS)).jobs).toMatchObject([
      { name: "rateLimited" },
    ]);
  });

  it("counts no rule as changed, and starts only the pass of the approved sweep", async () => {
    const { app, snapshot } = await upgradeCopy();
    const expectNoChanges = async () => {
      const { sweeps } = await app.plan(undefined, READ_OPTIONS);
      expect(sweeps).toMatchObject(
        snapshot.sweeps.map(({ name }) => ({
          name,
          change: "unchanged",
          differences: [],
          newlyDue: 0,
          wouldHold: name === "expire_tokens",
        })),
      );
      expect(await app.ruleHistory()).toMatchObject(snapshot.ruleHistory);
      expect(await readHolds(app)).toEqual({ expire_tokens: 120 });
    };
    await expectNoChanges();

    const passes = collectEvents("pass:finished", app);
    const ruleChanges = collectEvents("rule:changed", app);
    await app.start();
    await runDueWork(app);
    expect(passes).toMatchObject([{ name: "delete_uploads", handled: 8 }]);
    expect(await countRows(app, "uploads")).toBe(0);
    expect((await app.status(READ_OPTIONS)).sweeps).toMatchObject(
      snapshot.sweeps.map(({ lastTickAt, nextTickAt }) => ({ lastTickAt, nextTickAt })),
    );

    // 150 of 151 rows are due, which would be held if the rule counted as edited.
    expect(await app.run("purge_documents")).toMatchObject({ ok: true });
    expect(await queryRows(app.db, "select id from documents")).toEqual([{ id: 151 }]);
    await expectNoChanges();
    expect(ruleChanges).toEqual([]);
    expect(app.logs.filter(({ level }) => level === "error")).toEqual([]);
  });

  it("does not repeat processed `once` records or a left-due record", async () => {
    const { app } = await upgradeCopy();
    await runDueWork(app);
    const runSweeps = () => app.run([...ONCE_SWEEPS, "close_tickets"]);
    // The second pass would repeat any record that the first had pruned from the processed records.
    expect(await captureLabels(app, () => runSweeps().then(runSweeps))).toEqual([]);
    expect(await app.why("remind_bookings", "1", READ_OPTIONS)).toMatchObject({ verdict: "done" });
    expect(await app.why("close_tickets", "1", READ_OPTIONS)).toMatchObject({ verdict: "left_due" });

    // The same sweeps do take a new record, and one whose due value has moved.
    for (const table of ["members", "birthdays", "tickets"]) await insertDueRecords(app.db, table, 9, 9);
    await queryRows(app.db, "update bookings set due_at = due_at + interval '1 microsecond' where id = 2");
    expect(await captureLabels(app, runSweeps)).toEqual([
      "birthdays:9",
      "bookings:2",
      "members:9",
      "tickets:9",
    ]);
  });

  it.for(["before", "after"])("approves the held sweep %s its first new pass", async (order) => {
    const { app } = await upgradeCopy();
    if (order === "after") {
      const { entries } = await app.run("expire_tokens");
      expect(entries).toContainEqual(expect.objectContaining({ name: "expire_tokens", held: 120 }));
    }
    expect(await readHolds(app)).toEqual({ expire_tokens: 120 });
    expect(await countRows(app, "tokens", "due_at is not null")).toBe(120);

    expect(await app.approve("expire_tokens")).toBe(120);
    await runDueWork(app);
    expect(await countRows(app, "tokens", "due_at is null")).toBe(120);
    expect(await readHolds(app)).toEqual({});
  });
}
