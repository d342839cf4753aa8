import { getInternals } from "../../src/app/internals.ts";
import { job } from "../../src/index.ts";
import { createApp } from "../support/app.ts";
import { withClockAt } from "../support/clock.ts";
import { concurrentTest as test } from "../support/concurrent.ts";
import { createDatabase } from "../support/database.ts";
import { buildTrashRule, createIncinerateJob, createMailbox, createSequence } from "../support/mailbox.ts";
import { collectEvents, listJobsByName, waitForHeartbeats } from "../support/observe.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";

const jobs = [job("report", () => {}), createIncinerateJob()];
const buildTaskYaml = (schedule, entryKeys = "") =>
  `report: { schedule: "${schedule}", job: report, ${entryKeys} }\n`;
const NOON_YAML = buildTaskYaml("every day at noon");

function createAppAt({ url }, timestamp, yaml) {
  return createApp({ database: withClockAt(url, `${timestamp}Z`), jobs, yaml });
}

/** Runs the due entries in a new app whose clock is at `timestamp`. Returns the number of completed runs. */
async function countRunsAt(database, timestamp, yaml) {
  const app = await createAppAt(database, timestamp, yaml);
  const { entries } = await app.run([], { due: true });
  await app.stop();
  return entries.reduce((sum, { done }) => sum + done, 0);
}

async function readNextTick(database) {
  const [tick] = await database.query("select next_at from duesweep.ticks");
  return tick?.next_at.toISOString().slice(0, 16);
}

describeIfAvailable("postgres", "ticks", () => {
  test("five schedulers make one run of one tick", async ({ expect }) => {
    const database = await createDatabase();
    await countRunsAt(database, "2031-03-03T11:00", NOON_YAML);
    const apps = await Promise.all(
      createSequence(5).map(() => createAppAt(database, "2031-03-03T11:59:58", NOON_YAML)),
    );
    const ticks = collectEvents("tick", ...apps);
    await Promise.all(apps.map((app) => app.start()));
    await waitUntil(() => ticks.length > 0);
    await waitForHeartbeats(database, 0);

    expect(ticks).toEqual([{ name: "report", at: new Date("2031-03-03T12:00Z"), missed: 0 }]);
    expect(
      await database.query("select run_at >= '2031-03-03 12:00Z' as on_time from duesweep.jobs"),
    ).toEqual([{ on_time: true }]);
  });

  test("a tick between one process's stop and the next one's start runs once", async ({ expect }) => {
    const database = await createDatabase();
    expect(await countRunsAt(database, "2031-03-03T11:59:00", NOON_YAML)).toBe(0);
    expect(await countRunsAt(database, "2031-03-03T12:00:01", NOON_YAML)).toBe(1);
    expect(await countRunsAt(database, "2031-03-03T12:00:02", NOON_YAML)).toBe(0);
  });

  test("a weekly interval runs weekly under daily restarts", async ({ expect }) => {
    const database = await createDatabase();
    const days = [];
    for (const day of createSequence(15)) {
      const timestamp = `2031-03-${String(day).padStart(2, "0")}T12:00`;
      if (await countRunsAt(database, timestamp, buildTaskYaml("every 7 days"))) days.push(day);
    }
    expect(days).toEqual([days[0], days[0] + 7]);
  });

  test("missed ticks are coalesced into one run, and are counted", async ({ expect }) => {
    const database = await createDatabase();
    await countRunsAt(database, "2031-03-03T11:00", NOON_YAML);
    expect(await countRunsAt(database, "2031-03-10T13:00", NOON_YAML)).toBe(1);
    expect(await database.query("select missed::integer from duesweep.ticks")).toEqual([{ missed: 7 }]);
    expect(await readNextTick(database)).toBe("2031-03-11T12:00");
  });

  test("under catch_up: false, a tick over five minutes late is skipped and logged", async ({ expect }) => {
    const database = await createDatabase();
    const yaml = buildTaskYaml("every day at noon", "catch_up: false");
    await countRunsAt(database, "2031-03-03T11:00", yaml);
    const lateApp = await createAppAt(database, "2031-03-03T12:05:01", yaml);
    expect((await lateApp.run([], { due: true })).entries).toEqual([]);
    expect(lateApp.logs).toContainEqual(expect.objectContaining({ level: "warn", entry: "report" }));
    expect(await countRunsAt(database, "2031-03-06T12:04", yaml)).toBe(1);
  });

  test("under catch_up: false, a run that found no worker in time does not start", async ({ expect }) => {
    const database = await createDatabase();
    const yaml = buildTaskYaml("every day at noon", "catch_up: false");
    await countRunsAt(database, "2031-03-03T11:00", yaml);
    await (await createAppAt(database, "2031-03-03T12:00", yaml)).start({ worker: false });
    await waitUntil(async () => (await listJobsByName(database, "report")).length === 1);
    expect(await countRunsAt(database, "2031-03-03T23:00", yaml)).toBe(0);
    expect(await listJobsByName(database, "report")).toMatchObject([{ outcome: "expired" }]);
  });

  test("a changed schedule or zone moves the tick, but keeps one that is already due", async ({ expect }) => {
    const database = await createDatabase();
    await countRunsAt(database, "2031-03-03T08:00", NOON_YAML);
    expect(await countRunsAt(database, "2031-03-03T08:00", buildTaskYaml("every day at 3pm"))).toBe(0);
    expect(await readNextTick(database)).toBe("2031-03-03T15:00");
    await countRunsAt(
      database,
      "2031-03-03T08:00",
      buildTaskYaml("every day at 3pm", "time_zone: Europe/Madrid"),
    );
    expect(await readNextTick(database)).toBe("2031-03-03T14:00");
    expect(await countRunsAt(database, "2031-03-03T16:00", NOON_YAML)).toBe(1);
    expect(await readNextTick(database)).toBe("2031-03-04T12:00");
  });

  test("in a rolling deploy, an old process that advances a tick does not restore its schedule", async ({
    expect,
  }) => {
    const database = await createDatabase();
    const oldApp = await createApp({ database: database.url, jobs, yaml: buildTaskYaml("0 3 29 2 *") });
    const ticks = collectEvents("tick", oldApp);
    await oldApp.start();
    const newApp = await createApp({ database: database.url, jobs, yaml: buildTaskYaml("every second") });
    await newApp.start();
    // So that the old process wins every race for a tick.
    await getInternals(newApp).lifecycle.runtime.scheduler.stop();
    await expect.poll(() => ticks.length).toBeGreaterThan(1);
  });

  test("a rollback restores the previous schedule", async ({ expect }) => {
    const database = await createDatabase();
    await (await createAppAt(database, "2031-03-03T08:00", NOON_YAML)).start();
    const newApp = await createAppAt(database, "2031-03-03T08:00", buildTaskYaml("every day at 3pm"));
    await newApp.start();
    await waitForHeartbeats(database, 0);
    expect(await readNextTick(database)).toBe("2031-03-03T15:00");
    await newApp.stop();
    await expect.poll(() => readNextTick(database)).toBe("2031-03-03T12:00");
  });

  test("a new or changed sweep gets a pass immediately, unless catch_up is false", async ({ expect }) => {
    const mailbox = await createMailbox();
    const countPasses = async (yaml) => {
      const app = await createApp({ database: mailbox.url, jobs, yaml });
      const passes = collectEvents("pass:finished", app);
      await app.run([], { due: true });
      return passes.length;
    };
    expect(await countPasses(buildTrashRule("30 days"))).toBe(1);
    expect(await countPasses(buildTrashRule("30 days"))).toBe(0);
    expect(await countPasses(buildTrashRule("7 days"))).toBe(1);
    expect(await countPasses(`${buildTrashRule("8 days")}  catch_up: false`)).toBe(0);
  });

  test("a removed entry stops ticking, and its queued run is not claimed", async ({ expect }) => {
    const database = await createDatabase();
    const scheduler = await createApp({ database: database.url, jobs, yaml: buildTaskYaml("every second") });
    await scheduler.start({ worker: false });
    await waitUntil(async () => (await listJobsByName(database, "report")).length > 0);
    await scheduler.stop();

    const app = await createApp({ database: database.url, jobs, yaml: "{}" });
    const ticks = collectEvents("tick", app);
    await app.start();
    await waitForHeartbeats(database, 1.2);
    expect(ticks).toEqual([]);
    expect(await listJobsByName(database, "report")).toMatchObject([{ attempts: 0 }]);
  });

  test("an invalid entry or a wrong path fails the start with its location, and creates no schema", async ({
    expect,
  }) => {
    const { url, query } = await createDatabase();
    const startApp = async (options) => (await createApp({ database: url, jobs, ...options })).start();
    await expect(startApp({ yaml: buildTaskYaml("* * 31 11 *") })).rejects.toThrow(
      /recurring\.yml:1: report: /,
    );
    await expect(startApp({ recurring: "nowhere/recurring.yml" })).rejects.toThrow("nowhere/recurring.yml");
    expect(await query("select from pg_namespace where nspname = 'duesweep'")).toEqual([]);
  });
});
