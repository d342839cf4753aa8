import { sql } from "drizzle-orm";
import { job } from "../../src/index.ts";
import { createApp, createLatch } from "../support/app.ts";
import { concurrentTest as test } from "../support/concurrent.ts";
import { createDatabase } from "../support/database.ts";
import { createCluster, createPgBouncer, createProxy, stopAfterTest } from "../support/fixtures.ts";
import { replaceUrlPort } from "../support/loopback.ts";
import { buildTrashRule, createIncinerateJob, createMailbox, createSequence } from "../support/mailbox.ts";
import { collectEvents, listJobsByName, waitForHeartbeats } from "../support/observe.ts";
import { queryOnce } from "../support/query.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { spawnWorker } from "../support/worker.ts";

const lease = "2 seconds";
const EVERY_SECOND_RULE = buildTrashRule("30 days", { schedule: "every second" });

describeIfAvailable("postgres", "an outage longer than the lease", () => {
  test("stops no process, logs few lines and rescues no healthy job", async ({ expect }) => {
    const database = await createDatabase();
    const proxies = [await createProxy(database.url), await createProxy(database.url)];
    const latch = createLatch();
    const work = job("work", () => latch.opened);
    const apps = await Promise.all(
      proxies.map(({ url }) => createApp({ database: url, jobs: [work], lease })),
    );
    const [starts, recoveries] = [
      collectEvents("job:started", ...apps),
      collectEvents("process:recovered", ...apps),
    ];
    await apps[0].enqueueMany(work, [1, 2]);
    for (const app of apps) await app.start({ concurrency: 1 });
    await waitUntil(() => starts.length === 2);

    // The first app is refused and reconnects immediately. The second must wait for a connect timeout.
    proxies[0].refuseConnections();
    proxies[0].cut();
    proxies[1].silence();
    const selectIfAllExpired = "select from duesweep.processes having bool_and(heartbeat_at + lease < now())";
    await waitUntil(async () => (await database.query(selectIfAllExpired)).length > 0);
    for (const proxy of proxies) await proxy.clearFaults();
    await waitForHeartbeats(database, 0);
    latch.open();

    await expect
      .poll(() => listJobsByName(database, "work"))
      .toMatchObject(Array(2).fill({ outcome: "succeeded" }));
    expect(recoveries).toEqual([]);
    expect(starts).toHaveLength(2);
    for (const { logs } of apps) expect(logs.length).toBeLessThan(8);
  });
});

describeIfAvailable("initdb", "a failover", () => {
  test("a worker drops its connections to a read-only server, and resumes automatically", async ({
    expect,
  }) => {
    const primary = await createCluster();
    const mailbox = await createMailbox(primary);
    const standby = stopAfterTest(await primary.startStandby());
    const proxy = await createProxy(mailbox.url);
    const app = await createApp({
      database: proxy.url,
      jobs: [createIncinerateJob()],
      yaml: EVERY_SECOND_RULE,
      lease,
    });
    const errors = collectEvents("error", app);
    const write = () => app.db.transaction((tx) => tx.execute(sql`delete from effects where id = 0`));
    const standbyUrl = replaceUrlPort(mailbox.url, standby.port);
    await app.start();

    proxy.retarget(standbyUrl);
    proxy.cut();
    await waitUntil(() => errors.some(({ error }) => error.code === "25006"));
    await expect(write()).rejects.toMatchObject({ cause: { code: "25006" } });
    proxy.retarget(mailbox.url);
    await write();
    await mailbox.trashMessages(1, 40);
    await expect.poll(mailbox.listMessageIds).toEqual([]);

    await mailbox.trashMessages(createSequence(200).slice(1), 40);
    await waitUntil(async () => (await mailbox.listEffectIds()).length > 1);
    await primary.crash();
    await standby.promote();
    proxy.retarget(standbyUrl);
    await expect.poll(() => queryOnce(standbyUrl, "select from messages"), { timeout: 30_000 }).toEqual([]);
    const effects = await queryOnce(standbyUrl, "select id from effects order by id");
    expect(effects.map(({ id }) => id)).toEqual(createSequence(200));
  });
});

describeIfAvailable(["postgres", "pgbouncer"], "behind PgBouncer in transaction mode", () => {
  test("migrations, ticks, sweeps and enqueues work with no setting", async ({ expect }) => {
    const mailbox = await createMailbox();
    const { url } = await createPgBouncer(mailbox.url);
    await mailbox.trashMessages(createSequence(200), 40);
    const executedIds = [];
    const note = job("note", (id) => void executedIds.push(id));
    const jobs = [note, createIncinerateJob((id, { enqueue }) => enqueue(note, id))];
    const apps = await Promise.all(
      createSequence(3).map(() => createApp({ database: url, jobs, yaml: EVERY_SECOND_RULE })),
    );
    const [errors, ticks] = [collectEvents("error", ...apps), collectEvents("tick", ...apps)];
    await Promise.all(apps.map((app) => app.start()));

    await expect.poll(() => executedIds.toSorted((a, b) => a - b)).toEqual(createSequence(200));
    await waitUntil(() => ticks.length >= 3);
    expect(new Set(ticks.map(({ at }) => at.getTime())).size).toBe(ticks.length);
    expect(await mailbox.listEffectIds()).toEqual(createSequence(200));
    expect(errors).toEqual([]);
  });

  test("a suspended process's transaction is terminated", async ({ expect }) => {
    const mailbox = await createMailbox();
    const { url } = await createPgBouncer(mailbox.url);
    await mailbox.trashMessages(1, 40);
    const worker = await spawnWorker({ database: url, yaml: buildTrashRule(), blocksRecordHandler: true });
    await worker.waitForLine("locked 1");
    worker.signal("SIGSTOP");
    await (await createApp({ database: url, jobs: [createIncinerateJob()], yaml: buildTrashRule() })).start();
    await expect.poll(mailbox.listEffectIds).toEqual([1]);
  });
});
