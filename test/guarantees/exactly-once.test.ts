import { job } from "../../src/index.ts";
import { createApp, createLatch } from "../support/app.ts";
import { concurrentTest as test } from "../support/concurrent.ts";
import { createDatabase } from "../support/database.ts";
import { createProxy } from "../support/fixtures.ts";
import { buildTrashRule, createIncinerateJob, createMailbox, createSequence } from "../support/mailbox.ts";
import { collectEvents, listJobsByName } from "../support/observe.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { spawnWorker } from "../support/worker.ts";

describeIfAvailable("postgres", "one live job per record and sweep", () => {
  test("four workers and many passes make one job for each record", async ({ expect }) => {
    const mailbox = await createMailbox();
    await mailbox.trashMessages(createSequence(60), 40);
    const latch = createLatch();
    const options = {
      database: mailbox.url,
      jobs: [createIncinerateJob(() => latch.opened)],
      yaml: buildTrashRule(),
    };
    const apps = await Promise.all(createSequence(4).map(() => createApp(options)));
    const passes = collectEvents("pass:finished", ...apps);
    await Promise.all(apps.map((app) => app.start({ concurrency: 20 })));
    for (const count of createSequence(3)) {
      await Promise.all(apps.map((app) => app.trigger("empty_trash")));
      await waitUntil(() => passes.length >= count);
    }
    const keys = (await listJobsByName(mailbox, "incinerate")).map(({ args }) => Number(args.key));
    latch.open();

    expect(keys.sort((a, b) => a - b)).toEqual(createSequence(60));
    await expect.poll(mailbox.listEffectIds).toEqual(createSequence(60));
  });
});

describeIfAvailable("postgres", "a handler's writes through tx take effect exactly once", () => {
  test("when it throws after writing", async ({ expect }) => {
    const mailbox = await createMailbox();
    await mailbox.trashMessages(1, 40);
    const failTwice = (_, { attempt }) => attempt < 3 && Promise.reject(new Error("Not yet."));
    const jobs = [createIncinerateJob(failTwice, { backoff: "1 ms" })];
    await (await createApp({ database: mailbox.url, jobs, yaml: buildTrashRule() })).start();
    await expect
      .poll(() => listJobsByName(mailbox, "incinerate"))
      .toMatchObject([{ outcome: "succeeded", attempts: 3 }]);
    expect(await mailbox.listEffectIds()).toEqual([1]);
  });

  for (const signal of ["SIGKILL", "SIGSTOP"]) {
    test(`when its process gets ${signal} after writing`, async ({ expect }) => {
      const mailbox = await createMailbox();
      await mailbox.trashMessages(createSequence(3), 40);
      const options = { database: mailbox.url, yaml: buildTrashRule() };
      const worker = await spawnWorker({ ...options, blocksRecordHandler: true });
      await waitUntil(() => worker.lines("locked").length === 3);
      worker.signal(signal);

      await (await createApp({ ...options, jobs: [createIncinerateJob()] })).start();
      await expect.poll(mailbox.listMessageIds).toEqual([]);
      if (signal === "SIGSTOP") {
        worker.child.stdin.write("\n");
        worker.signal("SIGCONT");
        await worker.waitForLine("process:lost");
      }
      expect(await mailbox.listEffectIds()).toEqual(createSequence(3));
    });
  }

  for (const timing of ["before", "after"]) {
    test(`when the connection is cut ${timing} the server receives its commit`, async ({ expect }) => {
      const mailbox = await createMailbox();
      await mailbox.trashMessages(1, 40);
      const proxy = await createProxy(mailbox.url);
      const jobs = [createIncinerateJob(undefined, { backoff: "1 ms" })];
      const app = await createApp({ database: proxy.url, jobs, yaml: buildTrashRule() });
      await app.migrate();
      // The call of duesweep.remember_left_due() is pipelined with the commit.
      const cut = proxy.cutNext(/"duesweep"\.remember_left_due\(/, timing);
      await app.start();
      await cut;
      await expect.poll(() => listJobsByName(mailbox, "incinerate")).toMatchObject([{ state: "finished" }]);
      expect(await mailbox.listEffectIds()).toEqual([1]);
    });
  }
});

describeIfAvailable("postgres", "a job enqueued in a transaction exists only if that commits", () => {
  for (const topology of ["one database", "a separate queue database"]) {
    async function createFixture(hook) {
      const mailbox = await createMailbox();
      const executedArgs = [];
      const note = job("note", (text) => void executedArgs.push(text));
      const app = await createApp({
        database: mailbox.url,
        ...(topology !== "one database" && { queueDatabase: (await createDatabase()).url }),
        jobs: [note, createIncinerateJob((id, context) => hook(note, id, context), { attempts: 1 })],
        yaml: buildTrashRule(),
      });
      return { mailbox, app, note, executedArgs };
    }

    test(`in the application's transaction, with ${topology}`, async ({ expect }) => {
      const { mailbox, app, note, executedArgs } = await createFixture();
      const [slow, rolledBack] = [await mailbox.connect(), await mailbox.connect()];
      for (const tx of [slow, rolledBack]) await tx.query("begin");
      await app.enqueue(note, "slow", { tx: slow });
      await app.enqueue(note, "rolled back", { tx: rolledBack });
      await app.db.transaction((tx) => app.enqueue(note, "quick", { tx }));
      await app.start();
      await expect.poll(() => executedArgs).toEqual(["quick"]);

      await rolledBack.query("rollback");
      await slow.query("commit");
      await waitUntil(() => executedArgs.length > 1);
      await app.run();
      expect(executedArgs).toEqual(["quick", "slow"]);
    });

    test(`in a record's transaction, with ${topology}`, async ({ expect }) => {
      const { mailbox, app, executedArgs } = await createFixture(async (note, id, { enqueue }) => {
        await enqueue(note, id);
        if (id === 1) throw new Error("Roll back.");
      });
      await mailbox.trashMessages([1, 2], 40);
      await app.run();
      expect(executedArgs).toEqual([2]);
    });
  }
});
