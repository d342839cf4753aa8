import { sql } from "drizzle-orm";
import { job, recordJob } from "../../src/index.ts";
import { createApp, createLatch } from "../support/app.ts";
import { concurrentTest as test } from "../support/concurrent.ts";
import { createDatabase } from "../support/database.ts";
import { createProxy } from "../support/fixtures.ts";
import { buildTrashRule, createIncinerateJob, createMailbox, createSequence } from "../support/mailbox.ts";
import { collectEvents, listJobsByName } from "../support/observe.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";

const hangForever = () => new Promise(() => {});
const SHORT_TIMEOUT_OPTIONS = { timeout: "1 second", attempts: 1 };

describeIfAvailable("postgres", "a hung handler", () => {
  for (const [location, hang] of Object.entries({
    "its own code": hangForever,
    "a statement": (_, { tx }) => tx.execute(sql`select pg_sleep(60)`),
  })) {
    test(`stuck in ${location} is aborted by its timeout, and releases its lock`, async ({ expect }) => {
      const mailbox = await createMailbox();
      await mailbox.trashMessages(1, 40);
      const jobs = [createIncinerateJob(hang, SHORT_TIMEOUT_OPTIONS)];
      await (await createApp({ database: mailbox.url, jobs, yaml: buildTrashRule() })).run();

      expect(await listJobsByName(mailbox, "incinerate")).toMatchObject([
        { state: "failed", error: expect.stringMatching(/^The handler timed out after 1 seconds?\.$/) },
      ]);
      await expect
        .poll(() => mailbox.query("select id from messages for update skip locked"))
        .toEqual([{ id: 1 }]);
      expect(await mailbox.listEffectIds()).toEqual([]);
    });
  }

  test("that waits for its own row through another connection fails with an explanation", async ({
    expect,
  }) => {
    const mailbox = await createMailbox();
    await mailbox.trashMessages(1, 40);
    const handler = recordJob(
      "incinerate",
      "messages",
      () => mailbox.query("delete from messages"),
      SHORT_TIMEOUT_OPTIONS,
    );
    await (await createApp({ database: mailbox.url, jobs: [handler], yaml: buildTrashRule() })).run();
    expect((await listJobsByName(mailbox, "incinerate"))[0].error).toMatch(
      /own row through another connection.*use tx/,
    );
  });
});

describeIfAvailable("postgres", "stop", () => {
  test("lets a running job finish, and starts no other", async ({ expect }) => {
    const database = await createDatabase();
    const latch = createLatch();
    const work = job("work", (_, { signal }) => latch.opened.then(() => signal.throwIfAborted()));
    const app = await createApp({ database: database.url, jobs: [work] });
    const starts = collectEvents("job:started", app);
    await app.enqueueMany(work, createSequence(2));
    await app.start({ concurrency: 1 });
    await waitUntil(() => starts.length === 1);

    const stopped = app.stop();
    expect(await listJobsByName(database, "work")).toMatchObject([{ state: "running" }, { state: "ready" }]);
    latch.open();
    await stopped;
    expect(await listJobsByName(database, "work")).toMatchObject([
      { outcome: "succeeded" },
      { state: "ready" },
    ]);
    expect(await database.query("select from duesweep.processes")).toEqual([]);
  });

  test("releases its prefetched jobs", async ({ expect }) => {
    const database = await createDatabase();
    const stopping = {};
    const work = job("work", (number) => {
      if (number === 300) stopping.done = app.stop();
    });
    const app = await createApp({ database: database.url, jobs: [work] });
    const released = collectEvents("job:released", app);
    await app.enqueueMany(work, createSequence(2000));
    await app.start();
    await waitUntil(() => "done" in stopping);
    await stopping.done;
    expect(released.length).toBeGreaterThan(0);
    expect(
      await database.query(
        "select state, max(attempts) as attempts from duesweep.jobs group by 1 order by 1",
      ),
    ).toEqual([
      { state: "finished", attempts: 1 },
      { state: "ready", attempts: 0 },
    ]);
  });

  test("after the grace period aborts and releases jobs, without counting an attempt", async ({ expect }) => {
    const mailbox = await createMailbox();
    await mailbox.trashMessages(1, 40);
    const reasons = [];
    const cooperative = job("cooperative", (_, { signal }) => {
      return new Promise((_, reject) =>
        signal.addEventListener("abort", () => reject(reasons.push(signal.reason))),
      );
    });
    const uncooperative = job("uncooperative", hangForever, { attempts: 1 });
    const jobs = [cooperative, uncooperative, createIncinerateJob(hangForever)];
    const app = await createApp({ database: mailbox.url, jobs, yaml: buildTrashRule() });
    await Promise.all([app.enqueue(cooperative), app.enqueue(uncooperative)]);
    const starts = collectEvents("job:started", app);
    await app.start({ gracePeriod: "100 ms" });
    await waitUntil(() => starts.length === 4);
    await app.stop();

    for (const { name } of jobs) {
      expect(await listJobsByName(mailbox, name)).toMatchObject([
        { state: "ready", attempts: 0, error: null },
      ]);
    }
    expect(reasons).toMatchObject([{ message: expect.stringContaining("stopping") }]);
    await expect.poll(() => mailbox.query("select from messages for update skip locked")).toHaveLength(1);
    expect(await mailbox.listEffectIds()).toEqual([]);
  });

  test("resolves although the database does not respond, and leaves its job to the rescuer", async ({
    expect,
  }) => {
    const database = await createDatabase();
    const proxy = await createProxy(database.url);
    const work = job("work", hangForever);
    const app = await createApp({ database: proxy.url, jobs: [work] });
    const starts = collectEvents("job:started", app);
    await app.enqueue(work);
    await app.start({ gracePeriod: "100 ms" });
    await waitUntil(() => starts.length === 1);
    proxy.silence();
    await app.stop();
    expect(await database.query("select from duesweep.processes")).toHaveLength(1);
    expect(await listJobsByName(database, "work")).toMatchObject([{ state: "running" }]);
  });
});

describeIfAvailable("postgres", "unknown jobs and unusual errors", () => {
  test("a job whose name is unknown stays ready, while others proceed", async ({ expect }) => {
    const database = await createDatabase();
    const [known, unknown] = [job("known", () => {}), job("unknown", () => {})];
    const outdatedApp = await createApp({ database: database.url, jobs: [known] });
    await outdatedApp.enqueueMany(unknown, createSequence(50), { priority: -1 });
    await outdatedApp.enqueue(known);
    const releasedIds = [];
    outdatedApp.on("job:released", ({ job }) => job.name === "unknown" && releasedIds.push(job.id));
    const report = outdatedApp.run();
    await waitUntil(
      async () => releasedIds.length > 0 || (await listJobsByName(database, "known"))[0].outcome,
    );
    expect(releasedIds).toHaveLength(0);
    expect((await report).jobs).toMatchObject({ done: 1, failed: 0 });
    expect(await listJobsByName(database, "unknown")).toMatchObject(
      Array(50).fill({ state: "ready", attempts: 0 }),
    );

    const upgraded = await createApp({ database: database.url, jobs: [unknown] });
    expect((await upgraded.run()).jobs.done).toBe(50);
  });

  test("a failure is stored whatever was thrown", async ({ expect }) => {
    const database = await createDatabase();
    const unreadable = Object.defineProperty(new Error(), "message", { get: () => null.message });
    const cases = [
      [new Error("a\0b"), "a\uFFFDb"],
      [new Error("😀".slice(0, 1)), "\uFFFD"],
      [new Error(`${"x".repeat(3999)}😀${"y".repeat(100_000)}`), `${"x".repeat(3999)}\uFFFD`],
      [Object.assign(new Error("named"), { name: "\0\uD800" }), "named"],
      ["\\u0000 ' $1", "\\u0000 ' $1"],
      [undefined, "undefined"],
      [{ id: 1n }, "{ id: 1n }"],
      [unreadable, "The handler threw a value that cannot be read."],
    ];
    const fail = job("fail", (index) => Promise.reject(cases[index][0]), { attempts: 1 });
    const app = await createApp({ database: database.url, jobs: [fail] });
    await app.enqueueMany(fail, [...cases.keys()]);
    await app.start();
    await expect
      .poll(() => listJobsByName(database, "fail"))
      .toMatchObject(cases.map(([, error]) => ({ state: "failed", error })));
  });
});
