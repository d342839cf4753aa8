import { createApp, createLatch } from "../support/app.ts";
import { concurrentTest as test } from "../support/concurrent.ts";
import { buildTrashRule, createIncinerateJob, createMailbox } from "../support/mailbox.ts";
import { listJobsByName } from "../support/observe.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";

/** Starts a 30-day rule. A message's id is its age in days: 90 occupies the only slot, and 70 and 40 are queued. */
async function startWithQueuedRecords() {
  const mailbox = await createMailbox();
  for (const days of [90, 70, 40, 10, 3]) await mailbox.trashMessages(days, days);
  const latch = createLatch();
  const app = await createApp({
    database: mailbox.url,
    jobs: [createIncinerateJob(() => latch.opened)],
    yaml: buildTrashRule(),
  });
  await app.start({ concurrency: 1 });
  const listStates = async () =>
    (await listJobsByName(mailbox, "incinerate")).map(({ state }) => state).join();
  await waitUntil(async () => (await listStates()) === "running,ready,ready");
  return { mailbox, app, resumeHandler: latch.open };
}

const RULE_CHANGES = {
  "a reload": async (app, resumeHandler) => {
    await app.reload();
    resumeHandler();
  },
  "a restart": async (app, resumeHandler) => {
    const stopped = app.stop();
    resumeHandler();
    await stopped;
    await app.start();
  },
};

describeIfAvailable("postgres", "a changed period applies at once", () => {
  for (const [method, applyChange] of Object.entries(RULE_CHANGES)) {
    test(`30 days changed to 7 by ${method} processes newly due records without a tick`, async ({
      expect,
    }) => {
      const { mailbox, app, resumeHandler } = await startWithQueuedRecords();
      await app.writeRecurringFile(buildTrashRule("7 days"));
      await applyChange(app, resumeHandler);
      await expect.poll(mailbox.listMessageIds).toEqual([3]);
      expect(await mailbox.listEffectIds()).toEqual([10, 40, 70, 90]);
    });

    test(`30 days changed to 60 by ${method} skips a record that is already queued`, async ({ expect }) => {
      const { mailbox, app, resumeHandler } = await startWithQueuedRecords();
      await app.writeRecurringFile(buildTrashRule("60 days"));
      await applyChange(app, resumeHandler);
      await expect
        .poll(async () => (await listJobsByName(mailbox, "incinerate")).map(({ outcome }) => outcome))
        .toEqual(["succeeded", "succeeded", "skipped"]);
      expect(await mailbox.listMessageIds()).toEqual([3, 10, 40]);
    });
  }

  test("an invalid period leaves the previous rule active", async ({ expect }) => {
    const { mailbox, app, resumeHandler } = await startWithQueuedRecords();
    await app.writeRecurringFile(buildTrashRule("0 days"));
    await expect(app.reload()).rejects.toThrow(/sweep\.after/);
    resumeHandler();
    await expect.poll(mailbox.listMessageIds).toEqual([3, 10]);
  });
});
