import { readdir, readFile } from "node:fs/promises";
import { join } from "node:path";
import { expect, test } from "vitest";
import { createProject } from "./project.ts";

test("init creates a project that run can sweep, and keeps an existing file", async () => {
  const existingYaml =
    "mine: { schedule: daily, sweep: { table: sample_notes, due: trashed_at, after: 40 days }, job: deleteNote }";
  const project = await createProject({ "config/recurring.yml": existingYaml });
  await project.link("@electric-sql/pglite");

  expect(await project.run("init")).toMatchObject({
    code: 0,
    stdout: expect.stringContaining("Kept config/recurring.yml"),
  });
  expect(await project.runJson("run")).toMatchObject({ ok: true, entries: [{ name: "mine", done: 1 }] });
}, 60_000);

test("init adds nothing to a project that has a config", async () => {
  const project = await createProject({ "config/duesweep.js": "// mine" });
  expect((await project.run("init")).code).toBe(0);
  expect(await readdir(join(project.directory, "config"))).toEqual(["duesweep.js"]);
  expect(await readFile(join(project.directory, "config/duesweep.js"), "utf8")).toBe("// mine");
});

test("init --no-install names the command of the project's package manager, and writes nothing", async () => {
  const project = await createProject({ "pnpm-lock.yaml": "" });
  expect(await project.run("init", "--no-install")).toMatchObject({
    code: 1,
    stderr: expect.stringContaining('pnpm add "@electric-sql/pglite@'),
  });
  expect(await readdir(project.directory)).toEqual(["node_modules", "package.json", "pnpm-lock.yaml"]);
});
