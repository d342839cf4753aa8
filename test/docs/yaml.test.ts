import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { expect, test } from "vitest";
import { parse } from "yaml";
import { loadQueueFile } from "../../src/config/queue-config.ts";
import { parseRecurringConfig } from "../../src/config/recurring-config.ts";
import { createTempDirectory } from "../support/fixtures.ts";
import { getBlocks } from "./pages.ts";

function getYamlKind(code: string) {
  if (/^groups:/m.test(code)) return "alerts";
  if (/^ *workers:/m.test(code)) return "queue";
  return code.startsWith("action:") ? "actions" : "recurring";
}

function getExamples(kind: ReturnType<typeof getYamlKind>) {
  return getBlocks("yaml")
    .filter(({ code }) => getYamlKind(code) === kind)
    .map(({ page, line, code }) => [`${page}:${line}`, code] as const);
}

/** Returns each non-empty environment section of `code`, because the parser validates only the selected one. */
function getEnvironments(code: string) {
  return new Set(["production", ...(code.match(/^(development|staging|test)(?=:\s+[^\s#])/gm) ?? [])]);
}

test.each(getExamples("recurring"))("%s is a recurring.yml", (path, code) => {
  for (const env of getEnvironments(code))
    expect(parseRecurringConfig(code, { path, env, variables: {} }).entries).not.toEqual([]);
});

test.each(getExamples("actions"))("each line of %s is an action", (path, code) => {
  for (const action of code.trim().split("\n")) {
    const entry = `entry:\n  schedule: hourly\n  sweep: { table: notes, due: at }\n  ${action}`;
    expect(parseRecurringConfig(entry, { path, variables: {} }).entries).toHaveLength(1);
  }
});

test.each(getExamples("queue"))("%s is a queue.yml", async (_, code) => {
  const path = join(await createTempDirectory(), "queue.yml");
  await writeFile(path, code);
  for (const env of getEnvironments(code))
    expect(loadQueueFile(path, { env, variables: { HOSTNAME: "host" } })?.length).toBeGreaterThan(0);
});

test.each(getExamples("alerts"))("%s is a list of Prometheus rules", (_, code) => {
  for (const rule of parse(code).groups[0].rules)
    expect(rule).toMatchObject({ alert: expect.any(String), expr: expect.stringContaining("duesweep_") });
});
