import { globSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { REPOSITORY_ROOT } from "../cli/project.ts";
import { readPage } from "./pages.ts";

const COMMENT_LINE = /^\s*(\/\/|\/\*|\*).*$/gm;

test("every message fragment in docs/troubleshooting.md occurs in src/, outside comments", () => {
  const source = globSync("src/**/*.ts", { cwd: REPOSITORY_ROOT })
    .map((path) => readFileSync(join(REPOSITORY_ROOT, path), "utf8").replace(COMMENT_LINE, ""))
    .join("\n");
  const fragments = readPage("docs/troubleshooting.md").prose.match(/(?<=^\| `)[^`]+/gm) ?? [];

  expect(fragments.length).toBeGreaterThan(30);
  expect(fragments.filter((fragment) => !source.includes(fragment))).toEqual([]);
});
