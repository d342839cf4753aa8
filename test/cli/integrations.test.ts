import { rm } from "node:fs/promises";
import { join } from "node:path";
import { build } from "esbuild";
import { expect, test } from "vitest";
import { describeIfAvailable } from "../support/requirements.ts";
import { createNotesProject, EMPTY_TRASH_YAML } from "./project.ts";

const DELETE_ACTION_FILES = {
  "config/recurring.yml": EMPTY_TRASH_YAML.replace("job: deleteNote", "action: delete"),
};
const CREATE_APP_SOURCE = "createDuesweep({ database: process.env.APP_URL })";

describeIfAvailable("postgres", "module formats and bundling", () => {
  test.each([
    ["app.cjs", `const { createDuesweep } = require("duesweep"); module.exports = ${CREATE_APP_SOURCE};`],
    [
      "compiled.js",
      `const { createDuesweep } = require("duesweep"); exports.__esModule = true; exports.default = ${CREATE_APP_SOURCE};`,
    ],
    [
      "app.cts",
      `const { createDuesweep } = require("duesweep"); module.exports = ${CREATE_APP_SOURCE} as object;`,
    ],
    ["typed.cts", `import duesweep = require("duesweep"); export = duesweep.${CREATE_APP_SOURCE};`],
    [
      "app.ts",
      `require("duesweep/dashboard"); const { createDuesweep } = require("duesweep"); export default ${CREATE_APP_SOURCE};`,
    ],
  ])("the command line loads the CommonJS config %s", async (name, text) => {
    const project = await createNotesProject({ ...DELETE_ACTION_FILES, [name]: text });
    expect(await project.run("run", "--config", name)).toMatchObject({ code: 0 });
    expect(await project.listNoteIds()).toEqual([2, 3]);
  });

  test("a TypeScript config may import by the paths of tsconfig.json", async () => {
    const project = await createNotesProject({
      ...DELETE_ACTION_FILES,
      "tsconfig.json": '{ "compilerOptions": { "paths": { "@/*": ["./src/*"] } } }',
      "src/app.ts": `import { createDuesweep } from "duesweep"; export const app: object = ${CREATE_APP_SOURCE};`,
      "config/duesweep.ts": 'export { app as default } from "@/app";',
    });
    expect(await project.run("run")).toMatchObject({ code: 0 });
    expect(await project.listNoteIds()).toEqual([2, 3]);
  });

  test("a tsconfig.json that extends a package which is not installed is ignored", async () => {
    const project = await createNotesProject({
      ...DELETE_ACTION_FILES,
      "tsconfig.json": '{ "extends": "@tsconfig/node26" }',
      "config/duesweep.ts": `import { createDuesweep } from "duesweep"; export default ${CREATE_APP_SOURCE} as object;`,
    });
    expect(await project.run("run")).toMatchObject({ code: 0 });
  });

  test("a bundle includes the migrations, and its process exits", async () => {
    const project = await createNotesProject({
      ...DELETE_ACTION_FILES,
      "main.js": `import { createDuesweep } from "duesweep"; const app = ${CREATE_APP_SOURCE}; app.run().then(() => app.stop());`,
    });
    const options = { absWorkingDir: project.directory, entryPoints: ["main.js"], outfile: "bundle.cjs" };
    const { warnings } = await build({ ...options, bundle: true, minify: true, platform: "node" });
    await rm(join(project.directory, "node_modules"), { recursive: true });

    expect(warnings).toEqual([]);
    expect(await project.node("bundle.cjs").exited).toMatchObject({ code: 0 });
    expect(await project.listNoteIds()).toEqual([2, 3]);
  });
});
