import { beforeEach, expect, it } from "vitest";
import type { TestApp } from "../support/app.ts";
import { buildEntryYaml } from "./fixture.ts";
import { NOTES, useSchemaFixture } from "./tenant-schema-fixture.ts";

const { query, createTenants, createSweepApp, readColumn } = useSchemaFixture();
const YAML = buildEntryYaml(NOTES, "audit_for: 1 year\naction: { delete: { archive_for: 1 day } }");

let app: TestApp;

const listAuditKeys = async (options: { key?: string; schema?: string }): Promise<string[]> =>
  (await Array.fromAsync(app.audit("tidy", options))).map(({ key }) => key);

async function deleteNote(schema: string, id: number): Promise<void> {
  await query(`insert into ${schema}.notes values (${id}, '2020-01-01')`);
  expect((await app.run()).ok).toBe(true);
}

beforeEach(async () => {
  await createTenants(["tenant_a", "tenant_b"], 0, 0);
  app = await createSweepApp(YAML);
  await query("insert into tenant_b.notes values (2, '2020-01-01')");
  await deleteNote("tenant_a", 1);
});

it("audit, why and restorable find a deletion under its schema's new name", async () => {
  await query("alter schema tenant_a rename to tenant_new");
  expect(await listAuditKeys({ key: "01", schema: "tenant_new" })).toEqual(["tenant_a:1"]);
  expect(await listAuditKeys({ key: "tenant_a:1" })).toEqual(["tenant_a:1"]);
  await deleteNote("tenant_new", 3);
  expect(await listAuditKeys({ schema: "tenant_new" })).toEqual(["tenant_a:1", "tenant_new:3"]);
  expect(await app.restorable("tidy", { schema: "tenant_new" })).toMatchObject([
    { key: "tenant_new:3" },
    { key: "tenant_a:1" },
  ]);
  await query("delete from duesweep.audit_log where key = 'tenant_a:1'");
  expect(await app.why("tidy", "tenant_new:1", { timeLimit: "1 minute" })).toMatchObject({
    history: [{ outcome: "handled" }],
    restorable: { key: "tenant_a:1" },
    gaps: [],
  });
});

it("keeps the entries of two schemas apart when they exchange their names, twice", async () => {
  const swapNames = `
    alter schema tenant_a rename to tenant_c; alter schema tenant_b rename to tenant_a; alter schema tenant_c rename to tenant_b`;
  await query(swapNames);
  expect(await listAuditKeys({ schema: "tenant_a" })).toEqual(["tenant_b:2"]);
  await deleteNote("tenant_b", 3);
  await query(swapNames);
  await deleteNote("tenant_a", 4);
  expect(await listAuditKeys({ schema: "tenant_a" })).toEqual(["tenant_a:1", "tenant_b:3", "tenant_a:4"]);
  expect(await listAuditKeys({ schema: "tenant_b" })).toEqual(["tenant_b:2"]);
  expect(await app.why("tidy", "tenant_b:3", { timeLimit: "1 minute" })).toMatchObject({
    history: [],
    audit: [],
    restorable: null,
  });
  expect(await app.shortenAudit("tidy", { key: "tenant_a:3", to: "1 day" })).toMatchObject({ shortened: 1 });
});

it("keeps a dropped schema's entries under its name, and not under a successor's next name", async () => {
  await query("drop schema tenant_a cascade");
  await createTenants(["tenant_a"], 0, 0);
  await deleteNote("tenant_a", 3);
  expect(await listAuditKeys({ schema: "tenant_a" })).toEqual(["tenant_a:1", "tenant_a:3"]);
  await query("alter schema tenant_a rename to tenant_new; drop schema tenant_b cascade");
  await deleteNote("tenant_new", 4);
  expect(await listAuditKeys({ schema: "tenant_new" })).toEqual(["tenant_a:3", "tenant_new:4"]);
  expect(await readColumn("select distinct name from duesweep.schema_names order by 1")).toEqual([
    "tenant_a",
    "tenant_new",
  ]);
});

it("keeps the former names if the stored OIDs are from another catalog, as after a restore", async () => {
  await query("alter schema tenant_a rename to tenant_new");
  await deleteNote("tenant_new", 3);
  await query("update duesweep.schema_names set catalog_id = 'other', schema_oid = schema_oid::bigint + 1");
  app = await createSweepApp(YAML);
  await deleteNote("tenant_new", 4);
  expect(await listAuditKeys({ schema: "tenant_new" })).toEqual([
    "tenant_a:1",
    "tenant_new:3",
    "tenant_new:4",
  ]);
});
