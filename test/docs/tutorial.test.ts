import { expect, test } from "vitest";
import { createProject } from "../cli/project.ts";
import { createDatabase } from "../support/database.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { getFilePath, readPage } from "./pages.ts";

const TIMEOUT_MS = 300_000;

/** Splits a `console` block into its commands' arguments and their expected stdout. */
function parseTranscript(code: string): { args: string[]; expectedOutput: string }[] {
  const [, ...commands] = code.split(/^\$ npx duesweep /m);
  return commands.map((text) => {
    const [commandLine = "", ...outputLines] = text.split("\n");
    return { args: commandLine.split(" "), expectedOutput: outputLines.join("\n").trim() };
  });
}

/** Returns a pattern that matches exactly `expectedOutput`, in which `...` stands for any text. */
function toOutputPattern(expectedOutput: string): RegExp {
  return new RegExp(`^${expectedOutput.split("...").map(RegExp.escape).join(".*")}$`, "s");
}

describeIfAvailable("postgres", "docs/tutorial.md", () => {
  test("its blocks, run in order, print the documented output and delete only the due rows", {
    timeout: TIMEOUT_MS,
  }, async () => {
    const database = await createDatabase();
    const project = await createProject({}, { DATABASE_URL: database.url });
    const idsAfterEachRun: number[][] = [];
    const skippedBlocks: string[] = [];

    for (const block of readPage("docs/tutorial.md").blocks) {
      const path = getFilePath(block);
      if (path) await project.write(path, block.code);
      else if (block.language === "sql") await database.query(block.code);
      else if (block.language === "console") {
        for (const { args, expectedOutput } of parseTranscript(block.code)) {
          const { code, stdout, stderr } = await project.run(...args);
          expect(code, stderr).toBe(0);
          expect(stdout.trim(), `line ${block.line}`).toMatch(toOutputPattern(expectedOutput));
          if (args[0] !== "run") continue;
          const rows = await database.query("select id from documents order by id");
          idsAfterEachRun.push(rows.map(({ id }) => id));
        }
      } else if (block.code.startsWith("npx duesweep start")) {
        const worker = project.spawn(...block.code.trim().split(" ").slice(2));
        await worker.waitForLine("http://127.0.0.1:", TIMEOUT_MS);
        worker.signal("SIGINT");
        expect((await worker.exited).code, worker.stderr).toBe(0);
      } else skippedBlocks.push(block.code);
    }

    expect(idsAfterEachRun).toEqual([
      [2, 3, 4],
      [2, 4],
    ]);
    // createProject() replaces this block: it links the package and sets DATABASE_URL.
    expect(skippedBlocks).toEqual([expect.stringMatching(/^npm install .*\nexport DATABASE_URL=.*\n$/)]);
  });
});
