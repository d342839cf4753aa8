import { expect, it } from "vitest";
import { recordJob } from "../../src/index.ts";
import { buildEntryYaml } from "./fixture.ts";
import { NOTES, useSchemaFixture } from "./tenant-schema-fixture.ts";

const fixture = useSchemaFixture();
const { query, createTenants, countNotes, createSweepApp, listIds } = fixture;
const TENANTS = ["tenant_a", "tenant_b"];

it("shows one sweep with totals and the worst schemas", async () => {
  await createTenants(["tenant_a"], 1);
  await createTenants(["tenant_b", "public"], 3);
  await createTenants(["tenant_c"], 0);
  await query("create schema tenant_empty");
  const app = await createSweepApp(buildEntryYaml(NOTES));
  const worst = [
    { name: "tenant_empty", due: null },
    { name: "tenant_b", due: 3 },
    { name: "tenant_a", due: 1 },
  ];
  const expected = { due: 4, capped: [], gaps: [], schemas: { count: 4, problemCount: 1, worst } };

  expect((await app.status()).sweeps).toMatchObject([
    { ...expected, keyColumns: ["id"], rule: { schemas: "tenant_*" } },
  ]);
  const sample = ["tenant_b:1", "tenant_b:2", "tenant_b:3", "tenant_a:1"];
  expect((await app.plan()).sweeps).toMatchObject([{ ...expected, change: "new", newlyDue: 4, sample }]);
  const [forecast] = (await app.forecast("tidy")).sweeps;
  expect([forecast?.due, forecast?.buckets.reduce((sum, { count }) => sum + count, 0)]).toEqual([4, 3]);
  expect(await app.check()).toMatchObject({
    ok: true,
    entries: [{ schemas: { count: 4, problemCount: 1 } }],
    problems: [
      { kind: "schemas", level: "warning", message: expect.stringContaining("tenant_empty") },
      { kind: "index", fix: expect.stringContaining("tenant_a") },
    ],
  });
});

it("counts with each schema's own periods and memory", async () => {
  await createTenants([...TENANTS, "tenant_c"], 2, 0);
  for (const [name, period] of [
    ["tenant_a", "1 year"],
    ["tenant_b", "1 day"],
    ["tenant_c", "1 day"],
  ])
    await query(
      `create table ${name}.teams (id integer primary key, period interval); insert into ${name}.teams values (1, '${period}')`,
    );
  const rule = `${NOTES.replace("30 days", "{ from: teams, via: team, period: period }")}, repeat: once, until: forever, limit: 1`;
  const app = await createSweepApp(buildEntryYaml(rule, "job: notify"), [
    recordJob("notify", "notes", () => {}),
  ]);
  await app.run();
  expect((await app.status()).sweeps[0]?.schemas?.worst).toMatchObject([
    { name: "tenant_c", due: 2 },
    { name: "tenant_b", due: 1 },
  ]);
});

it("explains and retries a record of one schema", async () => {
  await createTenants(["tenant_a"], 1);
  await createTenants(["tenant_b"], 2);
  const handledKeys: string[] = [];
  const job = recordJob("notify", "notes", ({ id }, { schema }) => handledKeys.push(`${schema}:${id}`));
  const app = await createSweepApp(buildEntryYaml(`${NOTES}, repeat: once, until: forever`, "job: notify"), [
    job,
  ]);
  expect(await app.why("tidy", " 02", { schema: "tenant_a" })).toMatchObject({
    key: "tenant_a:2",
    verdict: "not_yet",
    gaps: [],
  });
  expect(await app.why("tidy", "tenant_b:2")).toMatchObject({ verdict: "due" });
  await expect(app.why("tidy", "2")).rejects.toThrow("needs its schema");
  await expect(app.why("tidy", "2", { schema: "public" })).rejects.toThrow('selects no schema "public"');

  await app.run();
  handledKeys.length = 0;
  expect(await app.retryRecord("tidy", "01", { schema: "tenant_b" })).toBe(true);
  await app.run();
  expect(handledKeys).toEqual(["tenant_b:1"]);
});

it("cascades, audits and restores within each schema", async () => {
  await createTenants([...TENANTS, "public"], 3, 0);
  for (const name of [...TENANTS, "public"]) {
    await query(`
      create table ${name}.comments (id integer primary key, note_id integer references ${name}.notes);
      create table ${name}.holds (comment_id integer);
      create table ${name}.insert_log (id integer);
      insert into ${name}.comments select id, id from ${name}.notes;
      create function ${name}.log_insert() returns trigger language plpgsql as 'begin insert into insert_log values (new.id); return new; end';
      create trigger log_insert after insert on ${name}.comments for each row execute function ${name}.log_insert()`);
  }
  await query("insert into tenant_b.holds values (3)");
  const protect = "protect: { comments: exists (select from holds where comment_id = comments.id) }";
  const action = `action: { delete: { cascade: [comments], archive_for: 7 days, ${protect} } }\naudit_for: 1 year`;
  const app = await createSweepApp(buildEntryYaml(NOTES, action));
  await app.run();
  expect(await countNotes([...TENANTS, "public"])).toEqual([0, 1, 3]);
  expect(await app.why("tidy", "3", { schema: "tenant_b", timeLimit: "1 minute" })).toMatchObject({
    verdict: "blocked",
    gaps: [],
  });
  expect(await Array.fromAsync(app.audit("tidy", { schema: "tenant_b" }), ({ key }) => key)).toEqual([
    "tenant_b:1",
    "tenant_b:2",
  ]);
  expect(await Array.fromAsync(app.audit("tidy", { schema: "tenant_a", key: "02" }))).toMatchObject([
    { key: "tenant_a:2", rowCounts: { "tenant_a.comments": { deleted: 1 } } },
  ]);
  expect(await app.restorable("tidy", { schema: "tenant_b" })).toHaveLength(2);

  await expect(app.restore("tidy", "1", { schema: "tenant_a" })).rejects.toThrow("still due");
  await app.pause({ entry: "tidy" });
  await app.restore("tidy", "1", { schema: "tenant_a" });
  await app.restore("tidy", { since: new Date(0) }, { schema: "tenant_b" });
  expect([await listIds("tenant_a.comments"), await listIds("tenant_b.comments")]).toEqual([[1], [1, 2, 3]]);
  expect((await app.restore("tidy", { since: new Date(0) })).restored).toHaveLength(2);
  expect([await listIds("tenant_a.insert_log"), await listIds("public.insert_log")]).toEqual([[1, 2, 3], []]);
});

it("deletes a large record in batches", async () => {
  await createTenants(TENANTS, 1);
  for (const name of TENANTS) {
    await query(`
      create table ${name}.comments (id integer primary key, note_id integer references ${name}.notes);
      insert into ${name}.comments select id, case when id = 1 then 2 else 1 end from generate_series(1, 12000) id`);
  }
  const app = await createSweepApp(buildEntryYaml(NOTES, "action: { delete: { cascade: [comments] } }"));
  expect((await app.run()).entries).toMatchObject([{ done: 2, failed: 0 }]);
  expect([await listIds("tenant_a.comments"), await listIds("tenant_b.comments")]).toEqual([[1], [1]]);
});

it("rejects the schema option for a sweep without schemas", async () => {
  await createTenants(["public"], 1);
  const app = await createSweepApp(buildEntryYaml("table: notes, due: trashed_at"));
  await expect(app.why("tidy", "1", { schema: "public" })).rejects.toThrow('has no "schemas"');
  await expect(app.retryRecord("tidy", "1", { schema: "public" })).rejects.toThrow('has no "schemas"');
});
