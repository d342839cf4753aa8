import { createApp, createLatch } from "../support/app.ts";
import { withClockOffset } from "../support/clock.ts";
import { concurrentTest as test } from "../support/concurrent.ts";
import { buildTrashRule, createIncinerateJob, createMailbox, createSequence } from "../support/mailbox.ts";
import { collectEvents, listJobsByName } from "../support/observe.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";

describeIfAvailable("postgres", "never forgotten", () => {
  for (const statement of ["delete from duesweep.live_jobs", "truncate duesweep.live_jobs"]) {
    test(`every record is handled once after "${statement}" in mid-sweep`, async ({ expect }) => {
      const mailbox = await createMailbox();
      await mailbox.trashMessages(createSequence(120), 40);
      const latch = createLatch();
      const yaml = buildTrashRule("30 days", { schedule: "every second", sweep: "backlog: 40" });
      const options = { database: mailbox.url, jobs: [createIncinerateJob(() => latch.opened)], yaml };
      const apps = [await createApp(options), await createApp(options)];
      await Promise.all(apps.map((app) => app.start({ concurrency: 2 })));
      await waitUntil(async () =>
        (await listJobsByName(mailbox, "incinerate")).some(({ state }) => state === "running"),
      );

      // A truncation may lose a deadlock with a worker, and is then retried.
      await waitUntil(() => mailbox.query(statement));
      latch.open();

      await expect.poll(mailbox.listMessageIds).toEqual([]);
      expect(await mailbox.listEffectIds()).toEqual(createSequence(120));
    });
  }

  test("after a week of downtime, one pass processes every record that became due", async ({ expect }) => {
    const mailbox = await createMailbox();
    for (const id of createSequence(9)) await mailbox.trashMessages(id, 30.5 - id);
    const options = {
      jobs: [createIncinerateJob()],
      yaml: buildTrashRule("30 days", { schedule: "every day" }),
    };
    await (await createApp({ ...options, database: mailbox.url })).run([], { due: true });
    expect(await mailbox.listMessageIds()).toEqual(createSequence(9));

    const app = await createApp({ ...options, database: withClockOffset(mailbox.url, "168hours") });
    const ticks = collectEvents("tick", app);
    await app.start();
    await expect.poll(mailbox.listMessageIds).toEqual([8, 9]);
    expect(ticks).toMatchObject([{ name: "empty_trash", missed: 6 }]);
  });

  test("a record that cannot be handled is reported as failed, and blocks no other", async ({ expect }) => {
    const mailbox = await createMailbox();
    await mailbox.trashMessages(createSequence(3), 40);
    const failFirstRecord = (id) => id === 1 && Promise.reject(new Error("The store is down."));
    const jobs = [createIncinerateJob(failFirstRecord, { attempts: 1 })];
    const app = await createApp({ database: mailbox.url, jobs, yaml: buildTrashRule() });
    expect(await app.run()).toMatchObject({ ok: false, entries: [{ done: 2, failed: 1 }] });
    expect(await mailbox.listMessageIds()).toEqual([1]);
    expect(await listJobsByName(mailbox, "incinerate")).toContainEqual(
      expect.objectContaining({ state: "failed", error: "The store is down.", args: { key: "1" } }),
    );
  });
});
