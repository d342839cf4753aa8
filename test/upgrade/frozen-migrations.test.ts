import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { extractRelease, PROJECT_ROOT } from "./release-archive.ts";

/** Decodes as latin1, which maps each byte to one character, so that a mismatch prints as a text diff. */
function readMigrations(packageDirectory: string): { name: string; content: string }[] {
  const directory = join(packageDirectory, "migrations");
  return readdirSync(directory)
    .filter((name) => name.endsWith(".sql"))
    .sort()
    .map((name) => ({ name, content: readFileSync(join(directory, name), "latin1") }));
}

test("migrations 001 to 003 are byte-identical to those of 0.1.0", async () => {
  await using release = await extractRelease();
  expect(readMigrations(PROJECT_ROOT).slice(0, 3)).toEqual(readMigrations(release.path));
});
