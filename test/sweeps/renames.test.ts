import { beforeEach, expect, test } from "vitest";
import { job, recordJob } from "../../src/index.ts";
import { SWEEP_TABLES } from "../../src/sweeps/renames/move-state.ts";
import { createLatch } from "../support/app.ts";
import { createDatabase } from "../support/database.ts";
import { collectEvents } from "../support/observe.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { buildDueItemsSql, buildEntryYaml, ITEMS, pastSql, useFixture } from "./fixture.ts";

const ONCE = `${ITEMS}, repeat: once, until: forever`;
const renameEntry = (yaml, name) => yaml.replace("tidy", name);
const buildReminderYaml = (name, otherLines = "", sweepKeys = "") =>
  renameEntry(buildEntryYaml(`${ONCE}, ${sweepKeys}`, `job: mail\n${otherLines}`), name);

describeIfAvailable("postgres", "a renamed entry", () => {
  const { createSweepApp, query, countRows, readColumn } = useFixture();
  let mails = [];
  const sendMail = ({ id }, { idempotencyKey }) => void mails.push({ id, idempotencyKey });
  const jobs = [recordJob("mail", "items", sendMail), recordJob("sendMail", "items", sendMail)];
  const getMailedIds = () => mails.map(({ id }) => id).toSorted();
  beforeEach(async () => {
    mails = [];
    await query(buildDueItemsSql(3));
  });

  async function deployConfig(yaml, options = {}) {
    const sweepApp = await createSweepApp(yaml, jobs, options);
    return Object.assign(sweepApp, { report: await sweepApp.run() });
  }

  test.each(["one database", "a separate queue database"])("keeps its pause, with %s", async (layout) => {
    const options = layout === "one database" ? {} : { queueDatabase: (await createDatabase()).url };
    const oldApp = await deployConfig(buildEntryYaml(`${ITEMS}, after: 2 days`), options);
    await oldApp.pause({ entry: "tidy" });
    await query(`update items set due_at = ${pastSql("3 days")}`);
    const renamedApp = await deployConfig(
      renameEntry(buildEntryYaml(`${ITEMS}, after: 2 days`), "purge"),
      options,
    );
    expect([renamedApp.report.entries, await countRows("items")]).toMatchObject([[{ paused: true }], 3]);

    await renamedApp.resume({ entry: "purge" });
    await renamedApp.run();
    expect(await countRows("items")).toBe(0);
  });

  test("keeps its processed records, idempotency keys and history, in every table that names a sweep", async () => {
    await deployConfig(buildReminderYaml("remind"));
    const firstKey = mails.find(({ id }) => id === 2).idempotencyKey;
    const previewApp = await createSweepApp(buildReminderYaml("notify"), jobs);
    expect((await previewApp.plan()).sweeps).toMatchObject([
      { name: "notify", renamedFrom: "remind", change: "unchanged", due: 0 },
    ]);
    await deployConfig(buildReminderYaml("notify"));
    const renamedApp = await deployConfig(buildReminderYaml("alert"));
    expect(getMailedIds()).toEqual([1, 2, 3]);
    expect((await renamedApp.why("alert", "2")).history).toMatchObject([{ outcome: "handled" }]);
    expect((await renamedApp.status()).sweeps).toMatchObject([{ handled: 3 }]);
    expect([(await renamedApp.passes("alert")).length, (await renamedApp.ruleHistory()).length]).toEqual([
      3, 1,
    ]);
    const tables = await readColumn(
      "select table_name from information_schema.columns where table_schema = 'duesweep' and column_name = 'sweep'",
    );
    expect(tables.toSorted()).toEqual([...SWEEP_TABLES, "sweep_tallies"].toSorted());

    await renamedApp.retryRecord("alert", "2");
    await renamedApp.run();
    expect(mails.at(-1)).toEqual({ id: 2, idempotencyKey: firstKey });
    expect(mails).toHaveLength(4);
  });

  test("a new entry that reuses a former name has idempotency keys of its own", async () => {
    await deployConfig(buildReminderYaml("remind"));
    await deployConfig(buildReminderYaml("notify"));
    await deployConfig(buildReminderYaml("notify") + buildReminderYaml("remind"));
    expect(new Set(mails.map(({ idempotencyKey }) => idempotencyKey)).size).toBe(6);
  });

  test("keeps its hold, and its accepted rule", async () => {
    await deployConfig(buildEntryYaml(`${ITEMS}, after: 2 days`));
    const edited = buildEntryYaml(`${ITEMS}, after: 1 hour, on_rule_change: hold`);
    expect((await deployConfig(renameEntry(edited, "purge"))).report.entries).toMatchObject([{ held: 3 }]);
    const renamedApp = await deployConfig(renameEntry(edited, "delete"));
    expect(await renamedApp.approve("delete", { hold: 1 })).toBe(3);
    await renamedApp.run();
    expect(await countRows("items")).toBe(0);
  });

  test("keeps its failed records' jobs", async () => {
    const failingJob = recordJob("mail", "items", () => Promise.reject(new Error("refused")), {
      attempts: 1,
    });
    await (await createSweepApp(buildReminderYaml("remind", "concurrency: 2"), [failingJob])).run();
    const renamedApp = await deployConfig(buildReminderYaml("notify", "concurrency: 2"));
    expect([mails, (await renamedApp.status()).sweeps]).toMatchObject([[], [{ failed: 3 }]]);
    await renamedApp.retry({ lane: "record:notify" });
    await renamedApp.run();
    expect(getMailedIds()).toEqual([1, 2, 3]);
  });

  test("is recognized over a rolling deploy, and makes no extra pass", async () => {
    const yaml = buildEntryYaml("table: items, repeat: every_pass", "job: mail", "0 3 29 2 *");
    const [oldApp, renamedApp] = [
      await createSweepApp(yaml, jobs),
      await createSweepApp(renameEntry(yaml, "notify"), jobs),
    ];
    await oldApp.start();
    await waitUntil(async () => (await countRows("duesweep.finished_jobs")) === 4);
    await renamedApp.start();
    expect((await renamedApp.status()).sweeps).toMatchObject([
      { name: "notify", state: "waiting" },
      { name: "tidy", state: "waiting", fileDifference: { kind: "removed" } },
    ]);
    await oldApp.stop();
    await expect.poll(async () => (await renamedApp.status()).sweeps[0].state).toBe("active");
    await renamedApp.run([], { due: true });
    expect(getMailedIds()).toEqual([1, 2, 3]);
    expect(await readColumn("select name from duesweep.ticks")).toEqual(["notify"]);
  });

  test("waits for a handler that is running under the former name", async () => {
    const [handlerStarted, resumeHandler] = [createLatch(), createLatch()];
    const slowMail = recordJob("mail", "items", async (row, context) => {
      sendMail(row, context);
      handlerStarted.open();
      await resumeHandler.opened;
    });
    const sweepApp = await createSweepApp(buildReminderYaml("remind"), [slowMail]);
    await sweepApp.start({ concurrency: 1 });
    await handlerStarted.opened;
    await sweepApp.writeRecurringFile(buildReminderYaml("notify"));
    await sweepApp.reload();
    resumeHandler.open();
    await waitUntil(async () => (await countRows("duesweep.sweep_memory where sweep = 'notify'")) === 3);
    await sweepApp.run();
    expect(getMailedIds()).toEqual([1, 2, 3]);
  });

  test("is recognized after a deploy without it, and along with its renamed table", async () => {
    const yaml = buildEntryYaml(ONCE, "action: { set: { touched: { sql: touched + 1 } } }");
    await deployConfig(yaml);
    await deployConfig("{}");
    await query("alter table items rename to things");
    await deployConfig(renameEntry(yaml, "touch").replace("items", "things"));
    expect(await readColumn("select touched from things")).toEqual([1, 1, 1]);
  });

  test.each([
    ["two entries appear", buildReminderYaml("notify") + buildReminderYaml("alert", "", "where: id > 9")],
    ["its job is renamed too", buildReminderYaml("notify").replace("job: mail", "job: sendMail")],
  ])("waits if %s, until renamed_from names its source", async (_, yaml) => {
    await deployConfig(buildReminderYaml("remind"));
    const reason = expect.stringContaining('"renamed_from: remind"');
    expect((await (await createSweepApp(yaml, jobs)).plan("notify")).sweeps).toMatchObject([
      { waitReason: reason },
    ]);
    const renamedApp = await deployConfig(yaml);
    expect(renamedApp.report.ok).toBe(false);
    expect(renamedApp.report.entries[0]).toMatchObject({ name: "notify", waiting: reason });
    expect(renamedApp.logs).toContainEqual(expect.objectContaining({ level: "warn", message: reason }));
    expect((await renamedApp.status()).renames).toContainEqual({ name: "notify", reason });

    const explicitApp = await deployConfig(yaml.replace("notify:\n", "notify:\n  renamed_from: remind\n"));
    expect([explicitApp.report.ok, getMailedIds()]).toEqual([true, [1, 2, 3]]);
    await deployConfig(buildReminderYaml("remind"));
    expect(getMailedIds()).toEqual([1, 2, 3]);
  });

  test.each([
    ["it says that it is new", buildReminderYaml("notify", "renamed_from: false")],
    [
      "the other is only disabled",
      buildReminderYaml("remind", "enabled: false") + buildReminderYaml("notify"),
    ],
  ])("inherits no state if %s", async (_, yaml) => {
    await deployConfig(buildReminderYaml("remind"));
    await deployConfig(yaml);
    expect(getMailedIds()).toEqual([1, 1, 2, 2, 3, 3]);
  });

  test("does not wait for an ambiguous source that has no state", async () => {
    await deployConfig(buildEntryYaml(`${ITEMS}, after: 2 days`));
    const { report } = await deployConfig(
      renameEntry(buildEntryYaml(ITEMS), "one") + renameEntry(buildEntryYaml(ITEMS), "two"),
    );
    expect([report.ok, await countRows("items")]).toEqual([true, 0]);
  });

  test("is compared with the rule of an ambiguous source that has no state", async () => {
    const buildSweepsYaml = (first, second, period) =>
      renameEntry(buildEntryYaml(`${ITEMS}, after: 2 days, where: id < 0`), first) +
      renameEntry(buildEntryYaml(`${ITEMS}, after: ${period}, on_rule_change: hold`), second);
    await deployConfig(buildSweepsYaml("a", "b", "365 days"));
    const yaml = buildSweepsYaml("c", "d", "365 s");
    expect((await (await createSweepApp(yaml)).plan("d")).sweeps).toMatchObject([{ wouldHold: true }]);
    const { report } = await deployConfig(yaml);
    expect([report.entries, await countRows("items")]).toMatchObject([
      [{ name: "c" }, { name: "d", held: 3 }],
      3,
    ]);
  });

  test.each([
    ["was disabled for one deploy", ["job: sendMail\nenabled: false", "job: sendMail"], ONCE],
    [
      "misspells renamed_from",
      ["job: sendMail\nrenamed_from: remnd"],
      "table: items, repeat: once, until: forever",
    ],
  ])("still waits if it %s", async (_, deploys, sweepKeys) => {
    await deployConfig(buildReminderYaml("remind"));
    for (const otherLines of deploys) await deployConfig(buildEntryYaml(sweepKeys, otherLines));
    expect(getMailedIds()).toEqual([1, 2, 3]);
  });

  test("does not give its state to an unrelated entry with a former name", async () => {
    await query("create table drafts (like items including all)");
    await deployConfig(buildReminderYaml("nightly"));
    await deployConfig(buildReminderYaml("remind"));
    await deployConfig(
      buildReminderYaml("notify") + renameEntry(buildEntryYaml("table: drafts, due: due_at"), "nightly"),
    );
    expect(getMailedIds()).toEqual([1, 2, 3]);
  });

  test("merges the former name's state if renamed_from is added in a later deploy", async () => {
    await deployConfig(buildReminderYaml("remind"));
    await deployConfig(buildReminderYaml("notify", "renamed_from: false", "where: id = 1"));
    await deployConfig(buildReminderYaml("notify", "renamed_from: remind"));
    expect(getMailedIds()).toEqual([1, 1, 2, 3]);
  });

  test("a plain task keeps its pause, also over a rolling deploy", async () => {
    const report = job("report", () => {});
    const buildTaskYaml = (name) => `${name}: { schedule: every second, job: report }`;
    const [oldApp, renamedApp] = [
      await createSweepApp(buildTaskYaml("weekly"), [report]),
      await createSweepApp(buildTaskYaml("summary"), [report]),
    ];
    const [finished, ticks] = [collectEvents("job:finished", renamedApp), collectEvents("tick", renamedApp)];
    await oldApp.pause({ entry: "weekly" });
    await oldApp.start();
    await renamedApp.start();
    await oldApp.stop();
    await waitUntil(() => ticks.length >= 2);
    expect([finished, (await renamedApp.status()).tasks]).toMatchObject([
      [],
      [{ name: "summary", paused: true }],
    ]);
  });

  test.each([
    [
      buildReminderYaml("remind") + buildReminderYaml("notify", "renamed_from: remind"),
      'still has an entry "remind"',
    ],
    [
      buildReminderYaml("a", "renamed_from: c") + buildReminderYaml("b", "renamed_from: c"),
      "is also renamed from",
    ],
  ])("renamed_from is rejected if its source still exists or is named twice", async (yaml, message) => {
    await expect(deployConfig(yaml)).rejects.toThrow(message);
  });
});
