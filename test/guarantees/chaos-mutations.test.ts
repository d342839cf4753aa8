// Fails when a refactoring breaks a mutation of the chaos suite, without a chaos run.
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { findMutationSite, MUTATIONS, type MutationName } from "../../chaos/mutations.ts";

const ROOT_DIRECTORY = join(import.meta.dirname, "../..");

describe.each(Object.keys(MUTATIONS) as MutationName[])("the chaos mutation %s", (name) => {
  const { pattern, detectedBy } = MUTATIONS[name];

  test("matches the built code exactly once", async () => {
    const { code } = await findMutationSite(join(ROOT_DIRECTORY, "dist"), name);
    expect(code.match(pattern)).toHaveLength(1);
  });

  test("is detected by invariants that exist", async () => {
    const invariantsSql = await readFile(join(ROOT_DIRECTORY, "chaos/sql/invariants.sql"), "utf8");
    for (const view of detectedBy) expect(invariantsSql).toContain(`create view violation.${view} as`);
  });
});
