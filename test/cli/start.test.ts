import { hostname } from "node:os";
import { expect, test } from "vitest";
import { describeIfAvailable } from "../support/requirements.ts";
import { createNotesProject, EMPTY_TRASH_YAML } from "./project.ts";

const ENQUEUE_BLOCKING_JOB_SQL = "select duesweep.enqueue('waitForFile')";

describeIfAvailable("postgres", "start", () => {
  test("reloads a modified file, and keeps the previous rules if it is invalid, also on SIGHUP", async () => {
    const project = await createNotesProject();
    const child = project.spawn("start", "--watch");
    await expect.poll(project.listNoteIds).toEqual([2, 3]);

    await project.write("config/recurring.yml", EMPTY_TRASH_YAML.replace("30 days", "7 days"));
    await expect.poll(project.listNoteIds).toEqual([3]);

    await project.write("config/recurring.yml", EMPTY_TRASH_YAML.replace("30 days", "7"));
    await child.waitForLine(/previous rules stay active: config\/recurring.yml:4/);
    child.signal("SIGHUP");
    await expect.poll(() => child.lines("previous rules stay active")).toHaveLength(2);
    const [running] = await project.database.query("select declaration from duesweep.processes");
    expect(Object.keys(running?.declaration.rules)).toEqual(["empty_trash"]);
  });

  test("lets a running job finish after a signal, also when the signal arrives twice", async () => {
    const project = await createNotesProject();
    const child = project.spawn("start");
    await child.waitForLine("Started");
    await project.database.query(ENQUEUE_BLOCKING_JOB_SQL);
    await child.waitForLine("job started");

    child.signal("SIGINT");
    child.signal("SIGTERM");
    await child.waitForLine("Stopping");
    await project.write("go", "");
    expect(await child.exited).toMatchObject({ code: 0, stdout: "job started\njob finished\n" });
    expect(await project.database.query("select from duesweep.processes")).toEqual([]);
  });

  test("requeues a job without counting an attempt when the grace period ends", async () => {
    const project = await createNotesProject();
    const child = project.spawn("start", "--grace", "100 ms");
    await child.waitForLine("Started");
    await project.database.query(ENQUEUE_BLOCKING_JOB_SQL);
    await child.waitForLine("job started");

    child.signal("SIGTERM");
    expect((await child.exited).code).toBe(0);
    expect(
      await project.database.query("select state, attempts from duesweep.jobs where name = 'waitForFile'"),
    ).toEqual([{ state: "ready", attempts: 0 }]);
  });

  test("derives its role from flags, and serves metrics and health", async () => {
    const project = await createNotesProject();
    const child = project.spawn(
      "start",
      "--only-workers",
      "--queues",
      "urgent,mail*",
      "--host-queue",
      "--metrics",
      "0",
    );
    const { url } = JSON.parse(await child.waitForLine("/metrics"));
    await child.waitForLine("Started");

    expect(await project.database.query("select declaration from duesweep.processes")).toMatchObject([
      { declaration: { scheduler: false, worker: true, queues: [hostname(), "urgent", "mail*"] } },
    ]);
    expect((await fetch(`${url}/health`)).status).toBe(200);
    expect(await (await fetch(`${url}/metrics`)).text()).toMatch(/^duesweep_.*"empty_trash"/m);
  });
});
