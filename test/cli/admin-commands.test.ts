import { expect, test } from "vitest";
import { job } from "../../src/index.ts";
import { createApp } from "../support/app.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { createNotesProject } from "./project.ts";

describeIfAvailable("postgres", "admin commands", () => {
  test("a failed record is listed with control characters in its error escaped, and retried by entry name", async () => {
    const project = await createNotesProject();
    await project.database.query("update notes set error_message = $1", ["disk\u001b[2J\u009b full\nforged"]);
    expect((await project.run("run")).code).toBe(1);

    const { stdout } = await project.run("jobs", "--entry", "empty_trash", "--state", "failed");
    expect(stdout).toContain(String.raw`disk\u001b[2J\u009b full\u000aforged`);

    await project.database.query("update notes set error_message = null");
    expect((await project.run("retry", "empty_trash")).stdout).toBe("Retrying 1 job.\n");
    expect(await project.database.query("select from duesweep.jobs where state = 'failed'")).toEqual([]);
  });

  test("discard affects a waiting job only if selected explicitly, and an empty filter value is rejected", async () => {
    const project = await createNotesProject();
    const app = await createApp({ database: project.database.url });
    const greet = job("greet", (_: string) => {});
    await app.enqueueMany(greet, ["Ada", "Grace", "Edsger"]);
    const listReadyJobs = async () =>
      project.database.query("select id, args from duesweep.jobs where state = 'ready' order by id");
    const [ada] = await listReadyJobs();

    expect((await project.run("discard", "--all")).stdout).toBe("Discarded 0 failed jobs.\n");
    expect((await project.run("cancel", "--queue", "")).code).toBe(2);
    expect((await project.run("discard", ada?.id)).stdout).toBe("Discarded 1 job.\n");
    expect((await project.run("cancel", "--args", "Grace")).stdout).toBe("Cancelled 1 job.\n");
    expect(await listReadyJobs()).toMatchObject([{ args: "Edsger" }]);
  });

  test("a paused sweep processes no records until it is resumed", async () => {
    const project = await createNotesProject();
    await project.run("pause", "empty_trash");
    expect((await project.run("run")).stdout).toMatch(/empty_trash.*paused/);
    expect(await project.listNoteIds()).toEqual([1, 2, 3]);

    await project.run("resume", "empty_trash");
    await project.run("run");
    expect(await project.listNoteIds()).toEqual([2, 3]);
  });
});
