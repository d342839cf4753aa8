import { rm } from "node:fs/promises";
import { expect, test } from "vitest";
import { getInternals } from "../../src/app/internals.ts";
import { dashboard } from "../../src/dashboard/index.ts";
import { job, recordJob } from "../../src/index.ts";
import { createNotesProject, EMPTY_TRASH_YAML } from "../cli/project.ts";
import { getPlainText, sendGet, sendPost } from "../dashboard/fixture.ts";
import { buildSweepYaml, createAppWithDocuments } from "../monitoring/documents.ts";
import { createApp, type TestApp } from "../support/app.ts";
import { withClockAt } from "../support/clock.ts";
import { collectEvents } from "../support/observe.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";

const TASK_YAML = "report: { schedule: every year, job: report, queue: mail, args: { to: ops } }\n";
const HELD_SWEEP_YAML = buildSweepYaml("trash", "after: 30 days, hold_above: 5");
const FILE_FAULTS: Record<string, (app: TestApp) => Promise<void>> = {
  "is invalid": (app) => app.writeRecurringFile("trash: ["),
  "is missing": (app) => rm(getInternals(app).appContext.settings.recurring as string),
  "lacks the entry": (app) => app.writeRecurringFile("{}"),
};

describeIfAvailable("postgres", "the entry registry", () => {
  const cases = Object.keys(FILE_FAULTS).flatMap((fault) =>
    ["a live worker", "0.1.0 process metadata", "no live process"].map((processState) => [
      fault,
      processState,
    ]),
  );
  test.each(cases)("admin actions work when the file %s, with %s", async (fault, processState) => {
    const reports: unknown[] = [];
    const jobs = [job("report", (args) => void reports.push(args))];
    const { app: worker, database } = await createAppWithDocuments(HELD_SWEEP_YAML + TASK_YAML, { jobs });
    const isLive = processState !== "no live process";
    await worker.run([], { due: true });
    if (isLive) await worker.start();
    if (processState === "0.1.0 process metadata")
      await database.query("update duesweep.processes set declaration = declaration - 'entrySettings'");
    const adminApp = await createApp({ database: database.url, yaml: HELD_SWEEP_YAML + TASK_YAML });
    await FILE_FAULTS[fault](adminApp);

    await expect(adminApp.pause({ entry: "trsh" })).rejects.toThrow(/no entry "trsh".*Did you mean "trash"/);
    await adminApp.pause({ entry: "trash" });
    expect((await adminApp.status()).sweeps).toMatchObject([{ name: "trash", state: "paused" }]);
    await adminApp.resume({ entry: "trash" });
    expect(await adminApp.retryRecord("trash", "1")).toBe(false);
    expect(await adminApp.approve("trash")).toBe(20);
    await adminApp.trigger("report");
    if (!isLive) await worker.run([], { due: true });
    await expect.poll(() => database.query("select from documents")).toHaveLength(30);
    await expect.poll(() => reports).toEqual([{ to: "ops" }]);
  });

  test("trigger uses the queue of the running entry, not that of the file", async () => {
    const { app: worker, database } = await createAppWithDocuments(
      buildSweepYaml("trash", "after: 30 days", "action: delete\n  queue: purge\n  catch_up: false"),
    );
    const passes = collectEvents("pass:finished", worker);
    await worker.start({ queues: ["purge"] });
    await (await createApp({ database: database.url, yaml: buildSweepYaml("trash") })).trigger("trash");
    await expect.poll(() => passes).toMatchObject([{ handled: 20 }]);
  });

  test.each(Object.keys(FILE_FAULTS))(
    "the dashboard loads, pauses and approves when the file %s",
    async (fault) => {
      const { app, database } = await createAppWithDocuments(HELD_SWEEP_YAML);
      await app.run();
      await FILE_FAULTS[fault](app);
      const dashboardHandler = dashboard(app, { authorize: () => true });
      expect(await getPlainText(sendGet(dashboardHandler))).toMatch(/cannot be loaded|no such enabled sweep/);
      expect(await getPlainText(sendGet(dashboardHandler, "page=sweep&name=trash"))).toMatch(
        /trash Held .*Pause.*after 30 days/,
      );
      expect(await getPlainText(sendPost(dashboardHandler, { change: "approve", entry: "trash" }))).toMatch(
        /Approve 20 records.*Oldest due 50/,
      );
      for (const change of ["pause", "trigger"])
        expect((await sendPost(dashboardHandler, { change, entry: "trash", confirmed: "yes" })).status).toBe(
          303,
        );
      expect(await database.query("select from duesweep.pauses")).toHaveLength(2);
    },
  );

  test("the CLI pauses, retries and reads while the file is invalid or differs", async () => {
    const project = await createNotesProject();
    await project.run("run");
    await project.write("config/recurring.yml", "empty_trash: [");
    expect(await project.run("pause", "empty_trash")).toMatchObject({ code: 0 });
    expect(await project.run("retry", "empty_trash")).toMatchObject({ code: 0 });
    expect((await project.run("status")).stdout).toMatch(/empty_trash +paused.*cannot be loaded/s);
    await project.write("config/recurring.yml", EMPTY_TRASH_YAML.replace("30 days", "59 days"));
    expect((await project.run("why", "empty_trash", "2")).stdout).toMatch(
      /\(in 19d.*differs.*after: 59 days/s,
    );
  });

  test.each(["a live worker", "no live process"])(
    "reads show the rule in force, with %s",
    async (processState) => {
      const jobs = [recordJob("keep", "documents", () => {})];
      const createEntry = (name: string, days: number): string =>
        buildSweepYaml(name, `after: ${days} days, repeat: every_pass`, "job: keep");
      const { app: worker, database } = await createAppWithDocuments(
        createEntry("trash", 30) + createEntry("old", 40) + createEntry("same", 45),
        { jobs },
      );
      await (processState === "a live worker" ? worker.start({ worker: false }) : worker.run());
      const app = await createApp({
        database: database.url,
        yaml: createEntry("trash", 79) + createEntry("same", 45) + createEntry("new", 49),
      });

      const changed = { kind: "changed", differences: [{ key: "after", from: "30 days", to: "79 days" }] };
      expect((await app.status({ timeLimit: "1 minute" })).sweeps).toMatchObject([
        { name: "trash", due: 20, rule: { after: "30 days" }, fileDifference: changed },
        { name: "same", due: 5, fileDifference: null },
        { name: "new", due: 1, fileDifference: { kind: "added" } },
        { name: "old", due: 10, fileDifference: { kind: "removed" } },
      ]);
      expect(await app.why("trash", "35")).toMatchObject({ verdict: "due", fileDifference: changed });
      expect((await app.forecast("trash")).sweeps).toMatchObject([{ due: 20, fileDifference: changed }]);
      const metrics = await app.metrics({ timeLimit: "1 minute" });
      expect(metrics).toContain('duesweep_sweep_due_records{sweep="trash"} 20\n');
      expect(metrics).toContain('duesweep_sweep_file_differs{sweep="trash"} 1\n');
      expect(
        await getPlainText(sendGet(dashboard(app, { authorize: () => true }), "page=sweep&name=trash")),
      ).toMatch(/differs for trash.*Due now 20/);
    },
  );

  test("reads and Run now report the window in force, and its wait is no latency", async () => {
    const { database } = await createAppWithDocuments();
    const yaml = buildSweepYaml("trash").replace("every hour", "every 15 minutes between 1am and 5am");
    const createAppAt = (instant: string, text: string): Promise<TestApp> =>
      createApp({ database: withClockAt(database.url, instant), yaml: text });
    const worker = await createAppAt("2100-01-15T07:23:00Z", yaml);
    await worker.start();
    await worker.trigger("trash");
    await waitUntil(async () => (await worker.jobCounts()).ready === 1);
    const window = {
      isOpen: false,
      opensAt: "2100-01-16T01:00:00.000Z",
      closesAt: "2100-01-16T05:00:00.000Z",
    };
    expect((await worker.check()).entries).toMatchObject([{ window }]);

    const app = await createAppAt("2100-01-15T12:00:00Z", buildSweepYaml("trash"));
    expect(await app.status()).toMatchObject({
      sweeps: [{ window, fileDifference: { differences: [{ key: "schedule" }] } }],
      queues: [{ ready: 1, latencySeconds: 0 }],
    });
    expect((await app.why("trash", "1")).explanation).toContain(`closed, and opens at ${window.opensAt}`);
    expect(await app.metrics()).toContain('duesweep_sweep_window_open{sweep="trash"} 0\n');
    const dashboardHandler = dashboard(app, { authorize: () => true });
    for (const response of [
      sendGet(dashboardHandler, "page=sweep&name=trash"),
      sendPost(dashboardHandler, { change: "trigger", entry: "trash" }),
    ])
      expect(await getPlainText(response)).toMatch(/window is closed.* until 2100-01-16 01:00:00 UTC/);
    const [queue] = (await (await createAppAt("2100-01-16T01:10:00Z", yaml)).status()).queues;
    expect(queue.latencySeconds / 60).toBeCloseTo(10, 0);
  });
});
