import { describe, expect, test } from "vitest";
import { buildSweepYaml, getConfigErrorMessage, parseConfig, parseFirstEntry, TASK_YAML } from "./helpers.ts";

const DAY_MS = 86_400_000;
const buildFixedDays = (count: number) => ({
  kind: "fixed",
  period: { months: 0, milliseconds: count * DAY_MS },
});
const buildActionYaml = (action: string) =>
  buildSweepYaml("due: seen_at").replace("job: runCleanup", `action: ${action}`);
const buildEntryYaml = (actionYaml: string) => TASK_YAML.replace("job: runCleanup", actionYaml);

describe("an entry", () => {
  test("has defaults", () => {
    expect(parseFirstEntry(TASK_YAML)).toEqual({
      name: "cleanup",
      source: "recurring.yml:1",
      schedule: expect.objectContaining({ text: "every hour", timeZone: "UTC" }),
      work: { kind: "job", name: "runCleanup" },
      timeZone: "UTC",
      catchUp: true,
    });
  });

  test("accepts every key", () => {
    const keys = [
      "queue: :low",
      "priority: -2",
      "description: Deletes notes",
      "concurrency: 3",
      "catch_up: no",
    ];
    const text = `${TASK_YAML}  ${[...keys, "time_zone: asia/tokyo"].join("\n  ")}`;
    expect(parseFirstEntry(text, { timeZone: "Europe/Madrid" })).toMatchObject({
      queue: "low",
      priority: -2,
      description: "Deletes notes",
      concurrency: 3,
      catchUp: false,
      timeZone: "Asia/Tokyo",
      schedule: { timeZone: "Asia/Tokyo" },
    });
  });

  test("keeps its time zone when the schedule names another", () => {
    expect(
      parseFirstEntry(TASK_YAML.replace("every hour", "daily Asia/Tokyo"), { timeZone: "Europe/Madrid" }),
    ).toMatchObject({
      timeZone: "Europe/Madrid",
      schedule: { timeZone: "Asia/Tokyo" },
    });
  });

  test.each([
    ["[1, { a: b }]", [1, { a: "b" }]],
    ["0", 0],
    ["null", null],
    ["2027-01-01", "2027-01-01"],
  ])("preserves the arguments %s", (yaml, args) => {
    expect(parseFirstEntry(`${TASK_YAML}  args: ${yaml}`)?.args).toEqual(args);
  });

  test("can be disabled", () => {
    expect(parseConfig(`${TASK_YAML}  enabled: false`)).toMatchObject({ entries: [], disabled: ["cleanup"] });
  });
});

describe("an entry's job or action", () => {
  const DEFAULT_CLEANUP = "SolidQueue::Job.clear_finished_in_batches";

  test.each([
    ["class: Notes::CleanupJob", "Notes::CleanupJob"],
    ["command: Note.stale.delete_all", "Note.stale.delete_all"],
    ["command: perform\n  class: CleanupJob", "CleanupJob"],
    [
      `command: "${DEFAULT_CLEANUP}(finished_before: 1.year.ago)"`,
      `${DEFAULT_CLEANUP}(finished_before: 1.year.ago)`,
    ],
  ])("%j names a job", (actionYaml, name) => {
    expect(parseFirstEntry(buildEntryYaml(actionYaml))?.work).toEqual({ kind: "job", name });
  });

  test.each([
    DEFAULT_CLEANUP,
    DEFAULT_CLEANUP.replace("Job", "Batch"),
    `${DEFAULT_CLEANUP}(sleep_between_batches: 0.5, batch_size: 100)`,
  ])("%s needs no handler", (command) => {
    expect(parseFirstEntry(buildEntryYaml(`command: "${command}"`))?.work).toEqual({ kind: "pruneHistory" });
  });

  test("can be an action", () => {
    expect(parseFirstEntry(buildActionYaml("delete"))?.work).toEqual({ kind: "delete" });
    expect(
      parseFirstEntry(buildActionYaml("{ set: { state: old, token: null, tries: 0, at: { sql: now() } } }"))
        ?.work,
    ).toEqual({
      kind: "set",
      values: { state: "old", token: null, tries: 0, at: { sql: "now()" } },
    });
  });
});

describe("a sweep", () => {
  test("accepts every key", () => {
    const text = buildSweepYaml(
      "key: [site, slug]",
      "due: seen_at",
      "after: 30 Days",
      "where: not pinned",
      "until: 2 days",
      "repeat: once",
      "limit: 500",
      "per: { key: site, limit: 5 }",
      "rate: 10 per second",
      "backlog: 1_000",
      "hold_above: 2.5%",
      "column_zone: utc",
    );
    expect(parseFirstEntry(text)?.sweep).toEqual({
      table: "notes",
      key: ["site", "slug"],
      due: "seen_at",
      offset: { direction: "after", period: buildFixedDays(30) },
      where: "not pinned",
      until: buildFixedDays(2),
      repeat: "once",
      limit: 500,
      per: { key: "site", limit: 5 },
      rate: { count: 10, milliseconds: 1000 },
      backlog: 1000,
      holdAbove: { percent: 2.5 },
      columnZone: "UTC",
    });
  });

  test.each([
    ["before: { sql: notice }", { offset: { direction: "before", period: { kind: "sql", sql: "notice" } } }],
    [
      "after: { from: sites, via: site_id, period: keep }",
      {
        offset: {
          direction: "after",
          period: { kind: "tenant", from: "sites", via: "site_id", period: "keep" },
        },
      },
    ],
    ["until: { sql: ends_at }", { until: { kind: "sql", sql: "ends_at" } }],
    ["until: Forever", {}],
    ["key: slug", { key: ["slug"] }],
    ["hold_above: 100", { holdAbove: { count: 100 } }],
    ["where: false", { where: "false" }],
  ])("parses %j", (key, rule) => {
    expect(parseFirstEntry(buildSweepYaml("due: at", key))?.sweep).toEqual({
      table: "notes",
      due: "at",
      backlog: 10_000,
      ...rule,
    });
  });

  test.each(["where: stale", "repeat: every_pass"])("does not require due with %j", (key) => {
    expect(parseConfig(buildSweepYaml(key)).entries).toHaveLength(1);
  });

  test("requires an until that spans the longest day of its zone", () => {
    const daily = buildSweepYaml("due: at", "until: 1 day").replace("every hour", "daily");
    expect(parseFirstEntry(daily)?.sweep?.until).toEqual(buildFixedDays(1));
    expect(getConfigErrorMessage(daily, { timeZone: "Europe/Madrid" })).toContain(
      'Write at least "1 day 1 hour"',
    );
  });
});

test.each([
  [buildEntryYaml("description: x"), ":1: cleanup: There is nothing to run"],
  [`${TASK_YAML}  class: Other`, ':4: cleanup: class: "class" is another word'],
  [buildEntryYaml("action: delete"), ':3: cleanup: action: An action needs a "sweep"'],
  [`${buildActionYaml("delete")}  job: other`, "a job or an action, not both"],
  [`${buildActionYaml("delete")}  args: 1`, "takes no arguments"],
  [buildActionYaml("delte"), 'Did you mean "delete"?'],
  [buildActionYaml("{ set: {} }"), "action.set: Expected columns"],
  [buildActionYaml("{ set: { tags: [a] } }"), "action.set.tags: Expected text"],
  [
    buildActionYaml("delete").replace("due: seen_at", "repeat: every_pass"),
    "Every row of the table would be deleted",
  ],
  [TASK_YAML.replace("schedule", "cron"), ':2: cleanup: cron: Unknown key. Write "schedule"'],
  [TASK_YAML.replace("every hour", "continuously"), 'needs a "sweep"'],
  [
    TASK_YAML.replace("every hour", "'* * 31 11 *'"),
    ':2: cleanup: schedule: "* * 31 11 *" is not a schedule',
  ],
  [TASK_YAML.replace("cleanup", '""'), "Expected a name"],
  [`${TASK_YAML}  timezone: UTC`, 'Did you mean "time_zone"?'],
  [`${TASK_YAML}  where: x`, 'It belongs inside "sweep"'],
  [`${TASK_YAML}  priority: high`, 'got "high"'],
  [`${TASK_YAML}  enabled:`, "Expected true or false, got nothing"],
  [`${TASK_YAML}  enabled: false\n  prority: 1`, 'Did you mean "priority"?'],
  [`${TASK_YAML}  sweep:`, "sweep: Expected a mapping"],
  [`${TASK_YAML}  sweep: { table: notes, where: a in (1, 2) }`, "a value with a comma needs quotes"],
  [buildSweepYaml(), ":4: cleanup: sweep: Every row of the table would be due"],
  [buildSweepYaml("where: x", "after: 1 day"), ':7: cleanup: sweep.after: A period needs "due"'],
  [buildSweepYaml("where: x", "until: 1 day"), 'Add "due"'],
  [buildSweepYaml("due: at", "after: 1 day", "before: 1 day"), '"after" or "before", not both'],
  [buildSweepYaml("due: at", "repeat: once"), 'with "until"'],
  [buildSweepYaml("due: at", "until: 59 min"), 'Write at least "1 hour"'],
  [
    buildSweepYaml("due: at", "until: 1 month").replace("every hour", "every 30 days"),
    'Write at least "30 days"',
  ],
  [
    buildSweepYaml("due: at", "where:"),
    ":7: cleanup: sweep.where: Expected a column or an SQL expression, got nothing",
  ],
  [buildSweepYaml("due: at", "where: ' '"), "got empty text"],
  [buildSweepYaml("due: at", "after:"), "sweep.after: Expected a period"],
  [buildSweepYaml("due: at", "after: 30"), "30 has no unit"],
  [buildSweepYaml("due: at", "after: 0 days"), "zero"],
  [buildSweepYaml("due: at", "after: { from: sites, via: site_id }"), "sweep.after.period: Expected"],
  [buildSweepYaml("due: at", "limit: 0"), "sweep.limit: Expected an integer from 1"],
  [buildSweepYaml("due: at", "hold_above: 200%"), "up to 100"],
  [buildSweepYaml("due: at", "rate: 5 per 90 days"), "31 days at most"],
  [buildSweepYaml("due: at", "once_per: day"), 'Add "repeat: once"'],
  [buildSweepYaml("due: at", "repeat: every_pass", "once_per: day"), 'Add "repeat: once"'],
  [buildSweepYaml("due: at", "key: [a, a]"), "different columns"],
])("rejects invalid input %#: %j", (text, message) => {
  expect(getConfigErrorMessage(text)).toContain(message);
});

test("all diagnostics are reported together, ordered by line", () => {
  const text = `${buildSweepYaml("wher: x", "after: 30", "until: 1 min")}other:\n  schedule: often\n  job: a\n  job: b\n`;
  expect(getConfigErrorMessage(text).match(/^[^ ]+ \w+(: [\w.]+(?=:))?/gm)).toEqual([
    "recurring.yml:6: cleanup: sweep.wher",
    "recurring.yml:7: cleanup: sweep.after",
    "recurring.yml:7: cleanup: sweep.after",
    "recurring.yml:8: cleanup: sweep.until",
    "recurring.yml:8: cleanup: sweep.until",
    "recurring.yml:10: other: schedule",
    "recurring.yml:12: Duplicate",
  ]);
});
