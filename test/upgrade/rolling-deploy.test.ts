import { expect, it } from "vitest";
import type { TestApp } from "../support/app.ts";
import { onTestFinished } from "../support/concurrent.ts";
import { connectClient } from "../support/query.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { insertDueRecords, type Version } from "./application.ts";
import { countRows, createCurrentApp, jobs, readExecutions } from "./current-app.ts";
import { startReleaseWorker } from "./release-app.ts";
import { registerSeededState, SERVER_LAYOUTS } from "./seeded-state.ts";
import { READ_OPTIONS } from "./snapshot.ts";

const IS_BLOCKED_ON_TABLE_LOCK = "datname = current_database() and wait_event = 'relation'";
const ROUND_SIZE = 20;
const WORKER_OPTIONS = { concurrency: 2, pollingInterval: "50 ms" };
/** Ordinary jobs, records of a `repeat: once` sweep, and records that their handler deletes. */
const LABEL_PREFIXES = ["plain:", "bookings:", "invoices:"];

/** Adds jobs and due records in rounds, and tracks the labels of the executions that they must cause. */
class Workload {
  readonly expectedLabels: string[] = [];
  readonly #app: TestApp;
  #nextId = 1000;

  constructor(app: TestApp) {
    this.#app = app;
  }

  /** Adds one round, waits until it is handled, and returns each label prefix with the versions that ran it. */
  async runRound(): Promise<`${string}${Version}`[]> {
    const app = this.#app;
    const firstId = this.#nextId;
    this.#nextId += ROUND_SIZE;
    const ids = Array.from({ length: ROUND_SIZE }, (_, index) => firstId + index);
    const labels = LABEL_PREFIXES.flatMap((prefix) => ids.map((id) => `${prefix}${id}`));
    this.expectedLabels.push(...labels);

    for (const table of ["bookings", "invoices"])
      await insertDueRecords(app.db, table, firstId, this.#nextId - 1);
    await app.db.transaction((tx) => app.enqueueMany(jobs.plain, ids, { tx }));
    for (const name of ["remind_bookings", "charge_invoices"]) await app.trigger(name);

    const readRound = async () => (await readExecutions(app)).filter(({ label }) => labels.includes(label));
    await expect.poll(async () => (await readRound()).map(({ label }) => label)).toEqual(labels.toSorted());
    return (await readRound()).map(({ label, version }) => `${label.replace(/\d+$/, "")}${version}` as const);
  }
}

for (const layout of SERVER_LAYOUTS) {
  describeIfAvailable("postgres", `a 0.1.0 worker that outlives the migration of ${layout}`, () => {
    const copySeededState = registerSeededState(layout);

    it("handles each job and record once beside a current worker, and respects pauses and holds", async () => {
      const { options, snapshot } = await copySeededState();
      const app = await createCurrentApp(options);
      const releaseWorker = await startReleaseWorker(options, WORKER_OPTIONS);
      await releaseWorker.call("run", [], { due: true });
      const initialLabels = (await readExecutions(app)).map(({ label }) => label);

      // The table lock keeps a 0.1.0 job in its handler for the duration of the migration.
      const lockClient = await connectClient(options.database);
      onTestFinished(() => lockClient.end());
      await lockClient.query("begin; lock table executions");
      await releaseWorker.call("trigger", "added");
      await waitUntil(() => countRows(app, "pg_stat_activity", IS_BLOCKED_ON_TABLE_LOCK));
      await app.migrate();
      await lockClient.query("commit");

      const workload = new Workload(app);
      const participants = new Set(await workload.runRound());
      expect(participants).toEqual(new Set(LABEL_PREFIXES.map((prefix) => `${prefix}0.1.0`)));

      // Either worker may claim a whole round, so rounds repeat until both have handled every kind of work.
      await app.start(WORKER_OPTIONS);
      participants.clear();
      for (let roundCount = 0; participants.size < 2 * LABEL_PREFIXES.length; roundCount++) {
        expect(roundCount, `rounds, with only ${[...participants]} seen`).toBeLessThan(30);
        for (const participant of await workload.runRound()) participants.add(participant);
      }
      expect((await app.status(READ_OPTIONS)).disputes).toEqual([]);

      // Each version makes a pass alone, over the `once` records that both have processed.
      const sweepNames = [
        "remind_bookings",
        "greet_members",
        "celebrate_birthdays",
        "close_tickets",
        "delete_drafts",
      ];
      await app.stop();
      await releaseWorker.reload();
      await releaseWorker.call("run", sweepNames);
      await releaseWorker.call("stop");
      await app.run(sweepNames);

      // The exact list also excludes the jobs of the paused queue, task, schedule and sweep.
      expect((await readExecutions(app)).map(({ label }) => label)).toEqual(
        [...initialLabels, "plain:added schedule", ...workload.expectedLabels].toSorted(),
      );
      expect(initialLabels.filter((label) => /paused|batch (pending|follow-up)|drafts/.test(label))).toEqual(
        [],
      );
      expect(await countRows(app, "tokens", "due_at is not null")).toBe(120);
      expect((await app.status(READ_OPTIONS)).sweeps).toMatchObject(
        snapshot.sweeps.map(({ name, state }) => ({ name, state })),
      );
      expect(await app.ruleHistory()).toMatchObject(snapshot.ruleHistory);
      const logs = [...releaseWorker.getLogs(), ...app.logs];
      expect(logs.filter(({ level }) => level === "warn" || level === "error")).toEqual([]);
    });

    it("reloads a rewritten recurring.yml, and disputes the rule until both versions have it", async () => {
      const { options } = await copySeededState();
      const releaseWorker = await startReleaseWorker(options);
      const app = await createCurrentApp(options);
      await app.start();
      const readDisputes = async () => (await app.status(READ_OPTIONS)).disputes.map(({ name }) => name);
      const yaml = options.yaml.replace("after: 30 days", "after: 60 days");

      await releaseWorker.writeRecurringFile(yaml);
      await releaseWorker.reload();
      await expect.poll(readDisputes).toEqual(["purge_documents"]);

      await app.writeRecurringFile(yaml);
      await app.reload();
      await expect.poll(readDisputes).toEqual([]);
      await expect.poll(() => app.ruleHistory("purge_documents")).toHaveLength(2);
    });
  });
}
