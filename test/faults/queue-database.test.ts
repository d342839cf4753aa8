import { job } from "../../src/index.ts";
import { createApp } from "../support/app.ts";
import { concurrentTest as test } from "../support/concurrent.ts";
import { createDatabase } from "../support/database.ts";
import { createProxy } from "../support/fixtures.ts";
import { buildTrashRule, createIncinerateJob, createMailbox, createSequence } from "../support/mailbox.ts";
import { collectEvents, listJobsByName } from "../support/observe.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { spawnWorker } from "../support/worker.ts";

const DELIVERY = /insert into "duesweep"\.outbox_receipts/;
const note = job("note", () => {});

async function createFixture() {
  const [mailbox, queue] = [await createMailbox(), await createDatabase()];
  const proxy = await createProxy(queue.url);
  const app = await createApp({ database: mailbox.url, queueDatabase: proxy.url, jobs: [note] });
  await app.migrate();
  const enqueue = (args, options) => app.db.transaction((tx) => app.enqueue(note, args, { ...options, tx }));
  const waitForEmptyOutbox = () =>
    waitUntil(async () => (await mailbox.query("select from duesweep.live_jobs")).length === 0);
  return { mailbox, queue, proxy, app, enqueue, waitForEmptyOutbox };
}

describeIfAvailable("postgres", "a separate queue database", () => {
  test("stores a sweep's jobs, and unlocks the rows of a suspended process in the app's database", async ({
    expect,
  }) => {
    const [mailbox, queue] = [await createMailbox(), await createDatabase()];
    await mailbox.trashMessages(createSequence(20), 40);
    const options = { database: mailbox.url, queueDatabase: queue.url, yaml: buildTrashRule() };
    const worker = await spawnWorker({ ...options, blocksRecordHandler: true });
    await worker.waitForLine("locked");
    worker.signal("SIGSTOP");
    await (await createApp({ ...options, jobs: [createIncinerateJob()] })).start();

    await expect.poll(mailbox.listEffectIds).toEqual(createSequence(20));
    expect(await listJobsByName(queue, "incinerate")).toHaveLength(20);
    expect(await mailbox.query("select from duesweep.jobs")).toEqual([]);
  });

  for (const timing of ["before", "after"]) {
    test(`receives a job once when the relay loses its connection ${timing} delivery`, async ({ expect }) => {
      const { queue, proxy, app, enqueue, waitForEmptyOutbox } = await createFixture();
      expect(await enqueue("one")).toEqual({ id: null, isNew: true });
      const cut = proxy.cutNext(DELIVERY, timing);
      await app.start();
      await cut;
      await waitForEmptyOutbox();
      await expect.poll(() => listJobsByName(queue, "note")).toMatchObject([{ outcome: "succeeded" }]);
    });
  }

  test("receives the latest arguments of a job that was debounced between two deliveries", async ({
    expect,
  }) => {
    const { queue, proxy, app, enqueue } = await createFixture();
    const options = { debounce: "key", at: new Date("2100-01-01") };
    await enqueue("first", options);
    void proxy.cutNext(DELIVERY, "after").then(() => proxy.refuseConnections());
    await app.run().catch(() => {});
    await enqueue("second", options);
    await proxy.clearFaults();
    await app.run();
    expect(await listJobsByName(queue, "note")).toMatchObject([{ args: "second", state: "scheduled" }]);
  });

  test("may be down while transactions enqueue, and receives their jobs with their options", async ({
    expect,
  }) => {
    const { queue, proxy, app, enqueue, waitForEmptyOutbox } = await createFixture();
    const errors = collectEvents("error", app);
    await app.start();
    await app.enqueue(note, "original", { unique: "key", delay: "1 day" });
    proxy.refuseConnections();
    proxy.cut();
    await enqueue("duplicate", { unique: "key" });
    await enqueue(undefined, { queue: "mail", priority: 3, delay: "1 day" });
    await waitUntil(() => errors.length > 0);
    await proxy.clearFaults();
    await waitForEmptyOutbox();
    expect(await queue.query("select args, queue, priority, state from duesweep.jobs order by id")).toEqual([
      { args: "original", queue: "default", priority: 0, state: "scheduled" },
      { args: null, queue: "mail", priority: 3, state: "scheduled" },
    ]);
  });

  test("is rejected if it is the app's database under another name", async ({ expect }) => {
    const { url } = await createDatabase();
    const app = await createApp({ database: url, queueDatabase: (await createProxy(url)).url });
    await expect(app.start()).rejects.toThrow(/"queueDatabase" and "database" are the same database/);
  });
});
