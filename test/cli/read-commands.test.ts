import { expect, test } from "vitest";
import { describeIfAvailable } from "../support/requirements.ts";
import { createNotesProject, createProject, EMPTY_TRASH_YAML } from "./project.ts";

test("check --offline needs no app, and lists six runs from the given instant", async () => {
  const project = await createProject({
    "rules.yml": "report: { schedule: every day at 9am, class: Report, args: [1] }",
  });
  const { entries } = await project.runJson(
    "check",
    "--offline",
    "rules.yml",
    "--from",
    "2030-01-15T10:00:00Z",
  );
  const next = [16, 17, 18, 19, 20, 21].map((day) => `2030-01-${day}T09:00:00.000Z`);
  expect(entries).toEqual([
    {
      name: "report",
      job: "Report",
      schedule: "every day at 9am",
      args: [1],
      queue: null,
      priority: null,
      next,
    },
  ]);
});

test("check fails with a line for each error in the file", async () => {
  const yaml = `${EMPTY_TRASH_YAML.replace("hour", "huor").replace("30 days", "30")}  qeue: mail`;
  const { code, stderr } = await (await createProject({ "config/recurring.yml": yaml })).run(
    "check",
    "--offline",
  );
  expect(code).toBe(1);
  expect(stderr).toMatch(/^config\/recurring.yml:3: .*huor.*\n.*:4: .*30.*\n.*:6: .*qeue.*\n$/);
});

describeIfAvailable("postgres", "read-only commands", () => {
  test("status, plan, why, forecast and check work before the first run, and write nothing", async () => {
    const project = await createNotesProject();
    const timeLimitArgs = ["--time-limit", "20 seconds"];
    const [status, plan, why, forecast, check] = await Promise.all([
      project.run("status", ...timeLimitArgs),
      project.runJson("plan", "empty_trash", "--after", "7 days", ...timeLimitArgs),
      project.run("why", "empty_trash", "2", ...timeLimitArgs),
      project.run("forecast", ...timeLimitArgs),
      project.run("check"),
    ]);

    expect(status).toMatchObject({
      code: 0,
      stdout: expect.stringMatching(/^empty_trash +active +1 +0 +0 +15d/m),
    });
    expect(plan).toMatchObject({ sweeps: [{ name: "empty_trash", due: 2 }] });
    expect(why.stdout).toMatch(/Due at: .* \(in (20d|19d 23h)\)/);
    expect(forecast.stdout.match(/ 1 +█+$/gm)).toHaveLength(1);
    expect(check).toMatchObject({ code: 0, stderr: expect.stringMatching(/create index concurrently/i) });
    expect(await project.isUnmigrated()).toBe(true);
  });

  test("dashboard prints a one-time sign-in link", async () => {
    const dashboard = (await createNotesProject()).spawn("dashboard");
    const link = new URL((await dashboard.waitForLine("Dashboard: ")).replace("Dashboard: ", ""));
    const signIn = async () => (await fetch(link, { redirect: "manual" })).headers.has("set-cookie");

    expect(link.hostname).toBe("127.0.0.1");
    expect([await signIn(), await signIn()]).toEqual([true, false]);
    dashboard.signal("SIGINT");
    expect((await dashboard.exited).code).toBe(0);
  });
});
