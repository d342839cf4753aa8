import { expect, test } from "vitest";
import { getConfigErrorMessage, parseConfig, TASK_YAML } from "./helpers.ts";

const SECTIONS_YAML = `
shared: &shared
  cleanup: &cleanup
    schedule: every hour
    job: runCleanup
production:
  <<: *shared
  queue:
    <<: *cleanup
    priority: 1
staging: *shared
review:
`;

const listEntryNames = (...args: Parameters<typeof parseConfig>) =>
  parseConfig(...args).entries.map((entry) => entry.name);

test("a section contains its own entries and those merged into it", () => {
  expect(parseConfig(SECTIONS_YAML, { env: "production" }).entries).toMatchObject([
    { name: "cleanup", source: "recurring.yml:3" },
    { name: "queue", source: "recurring.yml:8", priority: 1, work: { name: "runCleanup" } },
  ]);
  expect(listEntryNames(SECTIONS_YAML, { env: "staging" })).toEqual(["cleanup"]);
});

test("the environment is the option, DUESWEEP_ENV, NODE_ENV, then development", () => {
  const variables = { DUESWEEP_ENV: "b", NODE_ENV: "c" };
  expect(parseConfig(TASK_YAML, { env: "a", variables }).env).toBe("a");
  expect(parseConfig(TASK_YAML, { variables }).env).toBe("b");
  expect(parseConfig(TASK_YAML, { variables: { ...variables, DUESWEEP_ENV: "" } }).env).toBe("c");
  expect(parseConfig(TASK_YAML).env).toBe("development");
});

test("an empty section or file has no entries", () => {
  expect(listEntryNames(SECTIONS_YAML, { env: "review" })).toEqual([]);
  expect(listEntryNames(`${SECTIONS_YAML}demo: []`, { env: "demo" })).toEqual([]);
  expect(listEntryNames("# nothing yet\n")).toEqual([]);
});

test("a missing section is an error that lists the others", () => {
  expect(getConfigErrorMessage(SECTIONS_YAML, { env: "prodution" })).toContain(
    'only for shared, production, staging, review. Did you mean "production"?',
  );
  expect(getConfigErrorMessage(SECTIONS_YAML)).toContain('"development" (the default)');
});

test.each(["development", "test"])("a missing section is empty when %s is set explicitly", (NODE_ENV) => {
  expect(listEntryNames(SECTIONS_YAML, { variables: { NODE_ENV } })).toEqual([]);
});

test("only the selected section is validated", () => {
  const text = `${SECTIONS_YAML}  broken: { schedule: often, job: a }`;
  expect(listEntryNames(text, { env: "staging" })).toEqual(["cleanup"]);
  expect(getConfigErrorMessage(text, { env: "review" })).toContain("recurring.yml:13: broken: schedule:");
});

test("an entry outside the sections is rejected, not ignored", () => {
  expect(getConfigErrorMessage(SECTIONS_YAML + TASK_YAML, { env: "production" })).toContain(
    ":13: cleanup: This stands beside",
  );
});

test("an entry with only unknown keys is not treated as a section", () => {
  expect(getConfigErrorMessage("cleanup:\n  shedule: daily", { env: "test" })).toContain(
    'Did you mean "schedule"?',
  );
});

test("templates are not entries, and own keys and earlier merges take precedence", () => {
  const text = `
x-slow: &slow { queue: slow, priority: 9, schedule: daily }
x-fast: &fast { queue: fast }
x-spare: &spare { queue: spare }
x-keep: &keep 30 days
cleanup:
  priority: 1
  <<: [*fast, *slow]
  job: runCleanup
  sweep: { table: notes, due: at, after: *keep }
`;
  expect(parseConfig(text).entries).toMatchObject([{ name: "cleanup", queue: "fast", priority: 1 }]);
});
