import { expect, it } from "vitest";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { insertDueRecords, queryRows } from "./application.ts";
import { countRows, createCurrentApp, readExecutions } from "./current-app.ts";
import { startReleaseWorker } from "./release-app.ts";
import { registerSeededState } from "./seeded-state.ts";
import { READ_OPTIONS } from "./snapshot.ts";

describeIfAvailable("postgres", "holds and renames on a database of 0.1.0", () => {
  const copySeededState = registerSeededState("one database");

  it("holds an accidental edit that comes with the upgrade, also against a 0.1.0 worker", async () => {
    const { options } = await copySeededState();
    const releaseWorker = await startReleaseWorker(options, { scheduler: false });
    const yaml = options.yaml.replace("after: 30 days", "after: 30 s");
    const app = await createCurrentApp({ ...options, yaml });
    await app.migrate();
    await queryRows(app.db, "update documents set due_at = now() - interval '1 day'");
    await releaseWorker.writeRecurringFile(yaml);
    await releaseWorker.reload();

    // The 0.1.0 worker is alone with the edited rule, and releases the pass since the rule is not in force.
    const passVersion = "select xmin::text from duesweep.live_jobs where lane = 'run:purge_documents'";
    await releaseWorker.call("trigger", "purge_documents");
    const versions = new Set();
    await waitUntil(async () => versions.add((await queryRows(app.db, passVersion))[0].xmin).size > 4);
    await app.start();
    const readSweep = async () =>
      (await app.status({ ...READ_OPTIONS, sweeps: ["purge_documents"] })).sweeps[0];
    await expect.poll(readSweep).toMatchObject({ held: 150, hold: { reason: "rule_change" } });
    expect(await countRows(app, "documents")).toBe(151);

    await app.approve("purge_documents");
    await expect.poll(() => countRows(app, "documents")).toBe(1);
  });

  it("keeps the state of entries that are renamed in the upgrading deploy", async () => {
    const { options } = await copySeededState();
    const releaseWorker = await startReleaseWorker(options, { worker: false });
    const yaml = options.yaml
      .replace("remind_bookings:", "notify:")
      .replace("delete_drafts:", "drop_drafts:");
    const app = await createCurrentApp({ ...options, yaml });
    expect((await app.plan("notify", READ_OPTIONS)).sweeps).toMatchObject([
      { renamedFrom: "remind_bookings", due: 0 },
    ]);
    const previousMails = await readExecutions(app, "bookings:");
    await app.start();
    await releaseWorker.call("stop");
    await waitUntil(async () => (await app.status(READ_OPTIONS)).renames.length === 0);

    await insertDueRecords(app.db, "bookings", 9, 9);
    const { entries } = await app.run(["notify", "drop_drafts"]);
    expect(entries).toContainEqual(expect.objectContaining({ name: "drop_drafts", paused: true }));
    expect(await readExecutions(app, "bookings:")).toMatchObject([...previousMails, { label: "bookings:9" }]);
    expect(await countRows(app, "drafts")).toBe(2);
  });
});
