import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { expect, test } from "vitest";
import { recordJob } from "../../src/index.ts";
import { checkFile } from "../../src/monitoring/check-file.ts";
import { createTempDirectory } from "../support/fixtures.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { buildSweepYaml, createAppWithDocuments } from "./documents.ts";

test("a file is checked with no app and no database", async () => {
  const path = join(await createTempDirectory(), "recurring.yml");
  await writeFile(
    path,
    "weekly: { schedule: every monday at 9am Europe/Madrid, job: report, args: { period: week } }",
  );
  const { ok, entries } = checkFile(path, { from: new Date("2026-03-20T00:00:00Z") });
  expect({ ok, entries }).toMatchObject({
    ok: true,
    entries: [{ name: "weekly", job: "report", args: { period: "week" } }],
  });
  expect(entries[0].next).toHaveLength(6);
  expect(entries[0].next.slice(0, 2)).toEqual(["2026-03-23T08:00:00.000Z", "2026-03-30T07:00:00.000Z"]);

  await writeFile(path, "weekly: { schedule: sometimes, job: report }");
  expect(checkFile(path)).toMatchObject({
    ok: false,
    problems: [{ kind: "file", message: expect.stringContaining(":1: weekly") }],
  });
});

test.each([
  ["{ pin: $SECRET, period: week }", { pin: "[REDACTED]", period: "week" }],
  ["[1, { cards: [first, pin-$SECRET] }]", [1, { cards: ["first", "[REDACTED]"] }]],
  ["$SECRET", "[REDACTED]"],
])("a check with no app masks the environment variable in the arguments %s", async (args, expected) => {
  const path = join(await createTempDirectory(), "recurring.yml");
  const argsYaml = args.replace(/[\w-]*\$SECRET/, (value) => `"${value.replace("SECRET", "{SECRET}")}"`);
  await writeFile(path, `weekly: { schedule: every monday, job: report, args: ${argsYaml} }`);
  const variables = { SECRET: "4711" };
  expect(checkFile(path, { variables }).entries[0].args).toEqual(expected);
  expect(JSON.stringify(checkFile(path, { variables, showSecrets: true }).entries[0].args)).toContain("4711");
});

describeIfAvailable("postgres", "check", () => {
  test("each index that it prints resolves its warning", async () => {
    const { app, database } = await createAppWithDocuments(
      buildSweepYaml("column") +
        buildSweepYaml("expression").replace("trashed_at", '"coalesce(seen_at, made_at)"') +
        buildSweepYaml("tenant", "after: { from: boards, via: board_id, period: keep }") +
        buildSweepYaml("partitioned").replace("documents", "events"),
    );
    await database.query(`
      create table boards (id bigint primary key, keep interval);
      alter table documents add board_id bigint references boards, add seen_at timestamptz, add made_at timestamptz;
      create index on documents (id, trashed_at);
      create index on documents (trashed_at) where legal_hold;
      create table events (id bigint primary key, trashed_at timestamptz) partition by hash (id);
      create table events_0 partition of events for values with (modulus 1, remainder 0)`);
    const { ok, problems } = await app.check();
    expect(ok).toBe(true);
    expect(problems.map((problem) => problem.entry)).toEqual([
      "column",
      "expression",
      "tenant",
      "partitioned",
    ]);
    expect(problems[0].fix).toBe(
      "CREATE INDEX CONCURRENTLY ON public.documents (trashed_at, id) WHERE trashed_at IS NOT NULL;",
    );
    for (const { fix } of problems) await database.query(fix);
    expect((await app.check()).problems).toEqual([]);
  });

  test("reports the entries whose tables are locked, and checks the rest", async () => {
    const { app, database } = await createAppWithDocuments(
      buildSweepYaml("indexing").replace("documents", "busy") +
        buildSweepYaml("altering", 'where: "exists (select from holds)"') +
        buildSweepYaml("free"),
    );
    await database.query("create table busy (like documents including all); create table holds ()");
    await (await database.connect()).query("begin; lock table busy in share mode; lock table holds");
    expect(await app.check()).toMatchObject({
      ok: false,
      problems: [
        { entry: "indexing", kind: "lock" },
        { entry: "altering", kind: "lock" },
        { entry: "free", kind: "index" },
      ],
    });
  });

  test("reports every entry's problem at once, and orphaned sweep_memory rows", async () => {
    const yaml = buildSweepYaml("remind", "after: 49 days, repeat: once, until: forever", "job: nothing");
    const { app, database } = await createAppWithDocuments(yaml, {
      jobs: [recordJob("nothing", "documents", () => {})],
    });
    await app.run();
    await app.writeRecurringFile(
      buildSweepYaml("a", "after: 1 day", "job: nothin") + buildSweepYaml("b", "where: nonsense > 1"),
    );
    const { ok, problems } = await app.check();
    expect(ok).toBe(false);
    expect(problems).toMatchObject([
      { entry: "a", level: "error", message: expect.stringContaining('Did you mean "nothing"?') },
      { entry: "b", level: "error", message: expect.stringContaining("nonsense") },
      {
        entry: "a",
        level: "warning",
        kind: "rename",
        message: expect.stringContaining("renamed_from: remind"),
      },
      { entry: "b", level: "warning", kind: "rename" },
      { entry: "remind", level: "warning", kind: "memory" },
    ]);
    await database.query(problems[4].fix);
    expect((await app.check()).problems).toHaveLength(2);
  });
});
