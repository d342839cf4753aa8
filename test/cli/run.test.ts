import { expect, test } from "vitest";
import { describeIfAvailable } from "../support/requirements.ts";
import { createNotesProject, EMPTY_TRASH_YAML } from "./project.ts";

const GREETING_YAML = "greeting: { schedule: every second, job: greet, args: Ada }";

describeIfAvailable("postgres", "run and migrate", () => {
  test("run sweeps what is due in the --env section, and runs a plain task only if it is named", async () => {
    const section = `production:${`${EMPTY_TRASH_YAML}${GREETING_YAML}`.replaceAll("\n", "\n  ")}`;
    const project = await createNotesProject({ "config/recurring.yml": section });

    const sweepResult = await project.run("run", "--env", "production");
    expect(sweepResult).toMatchObject({ code: 0, stdout: expect.stringMatching(/^empty_trash +1 +0 +0$/m) });
    expect(sweepResult.stdout).not.toContain("Hello");
    expect(await project.listNoteIds()).toEqual([2, 3]);

    expect((await project.run("run", "greeting", "--env", "production")).stdout).toContain("Hello, Ada");
  });

  test("run --due runs each tick once", async () => {
    const project = await createNotesProject({
      "config/recurring.yml": EMPTY_TRASH_YAML.replace("hour", "year"),
    });
    expect(await project.runJson("run", "--due")).toMatchObject({
      ok: true,
      entries: [{ name: "empty_trash", done: 1 }],
    });
    expect(await project.runJson("run", "--due")).toMatchObject({ ok: true, entries: [] });
  });

  test("run exits 1 on a held sweep, until approve", async () => {
    const project = await createNotesProject({
      "config/recurring.yml": EMPTY_TRASH_YAML.replace("30 days", "1 day, hold_above: 1"),
    });
    expect(await project.run("run")).toMatchObject({
      code: 1,
      stdout: expect.stringContaining("duesweep approve empty_trash"),
    });
    expect(await project.listNoteIds()).toEqual([1, 2, 3]);

    expect((await project.run("approve", "empty_trash", "--up-to", "1")).code).toBe(2);
    expect((await project.run("approve", "empty_trash")).stdout).toContain("Approved 2 records");
    expect((await project.run("run")).code).toBe(0);
    expect(await project.listNoteIds()).toEqual([3]);
  });

  test("plan fails above --max-newly-due, and the printed command approves the held edit", async () => {
    const project = await createNotesProject();
    await project.run("run");
    await project.write(
      "config/recurring.yml",
      EMPTY_TRASH_YAML.replace("30 days", "1 day, on_rule_change: hold"),
    );
    expect(await project.run("plan", "--max-newly-due", "0")).toMatchObject({
      code: 1,
      stdout: expect.stringContaining("would be held by on_rule_change"),
      stderr: "empty_trash has 1 newly due record, more than --max-newly-due 0.\n",
    });
    expect((await project.run("plan", "--max-newly-due", "1")).code).toBe(0);
    expect((await project.run("plan", "--max-newly-due", "1", "--count-up-to", "1")).code).toBe(1);

    const { stdout } = await project.run("run");
    const command = /run: duesweep (.*)/.exec(stdout)[1];
    expect((await project.run(...command.split(" "))).stdout).toContain("Approved 1 record");
    await project.run("run");
    expect(await project.listNoteIds()).toEqual([3]);
  });

  test("run stops on SIGTERM, and exits 1", async () => {
    const project = await createNotesProject({
      "config/recurring.yml": "slow: { schedule: daily, job: waitForFile }",
    });
    const running = project.spawn("run", "slow");
    await running.waitForLine("job started");

    running.signal("SIGTERM");
    await running.waitForLine("Stopping");
    await project.write("go", "");
    expect(await running.exited).toMatchObject({ code: 1, stdout: expect.stringMatching(/^slow +1 /m) });
  });

  test("migrate --sql prints, without connecting, all that migrate would apply", async () => {
    const project = await createNotesProject();
    const { stdout } = await project.run("migrate", "--sql");
    expect(await project.isUnmigrated()).toBe(true);

    await project.database.query(stdout);
    expect(await project.run("migrate")).toMatchObject({ code: 0, stdout: "The schema is up to date.\n" });
  });
});
