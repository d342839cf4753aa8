import { beforeEach, describe, expect, it } from "vitest";
import { recordJob } from "../../src/index.ts";
import { createLatch, type TestApp } from "../support/app.ts";
import { waitUntil } from "../support/wait-until.ts";
import { buildEntryYaml } from "./fixture.ts";
import { NOTES, useSchemaFixture } from "./tenant-schema-fixture.ts";

const { query, createTenants, createSweepApp, readColumn, countRows } = useSchemaFixture();
const YAML = buildEntryYaml(`${NOTES}, repeat: once, until: forever`, "job: notify");

let app: TestApp;
let handledKeys: string[];
let beforeReturn: () => Promise<void>;

async function runAndListKeys(): Promise<string[]> {
  handledKeys = [];
  expect((await app.run()).ok).toBe(true);
  return handledKeys.toSorted();
}

beforeEach(async () => {
  beforeReturn = async () => {};
  await createTenants(["tenant_a"], 2);
  await createTenants(["tenant_b"], 1);
  const job = recordJob("notify", "notes", async ({ id }, { schema }) => {
    handledKeys.push(`${schema}:${id}`);
    await beforeReturn();
  });
  app = await createSweepApp(YAML, [job]);
  expect(await runAndListKeys()).toEqual(["tenant_a:1", "tenant_a:2", "tenant_b:1"]);
});

it("does not handle the records of a renamed schema again", async () => {
  await query(`alter schema tenant_a rename to "tenant_é:1"`);
  expect((await app.status()).sweeps[0]?.due).toBe(0);
  await query(`update "tenant_é:1".notes set trashed_at = '2020-01-01' where id = 3`);
  expect(await runAndListKeys()).toEqual(["tenant_é:1:3"]);
});

it("follows two schemas that exchange their names", async () => {
  await query(`
    alter schema tenant_a rename to tenant_c; alter schema tenant_b rename to tenant_a; alter schema tenant_c rename to tenant_b`);
  expect(await runAndListKeys()).toEqual([]);
  expect(await readColumn("select key from duesweep.sweep_memory order by 1")).toEqual([
    "tenant_a:1",
    "tenant_b:1",
    "tenant_b:2",
  ]);
});

it("follows a schema through a name that the rule does not select", async () => {
  await query("alter schema tenant_a rename to other");
  await createTenants(["tenant_a"], 1);
  expect(await runAndListKeys()).toEqual(["tenant_a:1"]);
  await query("alter schema other rename to tenant_c");
  expect(await runAndListKeys()).toEqual([]);
});

it("treats a schema that was dropped and created again as a new tenant", async () => {
  await query("drop schema tenant_a cascade");
  await createTenants(["tenant_a"], 2);
  expect(await runAndListKeys()).toEqual(["tenant_a:1", "tenant_a:2"]);
});

it("matches schemas by name if their stored OIDs are from another catalog, as after a restore", async () => {
  await query(`
    update duesweep.sweeps set known_schemas = jsonb_build_object('catalogId', 'other', 'names', jsonb_build_object(
      'tenant_a'::regnamespace::oid::text, 'tenant_b', '1', 'tenant_a'))`);
  expect(await runAndListKeys()).toEqual([]);
  await query("alter schema tenant_a rename to tenant_c");
  expect(await runAndListKeys()).toEqual([]);
});

it("waits for a handler that began under the old name", async () => {
  const [started, renamed] = [createLatch(), createLatch()];
  beforeReturn = () => {
    started.open();
    return renamed.opened;
  };
  handledKeys = [];
  await query("update tenant_b.notes set trashed_at = '2020-01-01' where id = 2");
  await app.start();
  const runPass = async (): Promise<void> => {
    await waitUntil(async () => (await countRows("duesweep.live_jobs where lane = 'run:tidy'")) === 0);
    const passCount = await countRows("duesweep.passes");
    await app.trigger("tidy");
    await waitUntil(async () => (await countRows("duesweep.passes")) > passCount);
  };
  await runPass();
  await started.opened;
  await query("alter schema tenant_b rename to tenant_c");
  await runPass();
  renamed.open();
  await waitUntil(async () => (await countRows("duesweep.live_jobs")) === 0);
  await runPass();
  await waitUntil(async () => (await countRows("duesweep.live_jobs")) === 0);
  expect(handledKeys).toEqual(["tenant_b:2"]);
  expect(await countRows("duesweep.sweep_memory where key like 'tenant_c:%'")).toBe(2);
});

it("restores each record into its own schema after another tenant has taken the name", async () => {
  const yaml = buildEntryYaml(NOTES, "renamed_from: false\naction: { delete: { archive_for: 1 day } }");
  await app.writeRecurringFile(yaml.replace("tidy", "erase"));
  await app.run();
  await query("alter schema tenant_b rename to tenant_old");
  await createTenants(["tenant_b"], 0, 0);
  await query("insert into tenant_b.notes values (5, '2020-01-01')");
  await app.run();
  await query(`
    create function log_insert() returns trigger language plpgsql
      as 'begin insert into inserts values (new.id); return null; end';
    create table tenant_old.inserts (id integer); create table tenant_b.inserts (id integer);
    create trigger log_insert after insert on tenant_old.notes for each row execute function log_insert()`);
  await app.pause({ entry: "erase" });
  expect(await app.restore("erase", ["tenant_b:1", "tenant_b:5"])).toMatchObject({ failed: [] });
  expect(await readColumn("select id from tenant_old.notes order by id")).toEqual([1, 2]);
  expect(await readColumn("select id from tenant_old.inserts")).toEqual([1]);
  expect(await readColumn("select id from tenant_b.notes")).toEqual([5]);
});

describe("after the rename of a schema with an archived record", () => {
  beforeEach(async () => {
    const yaml = buildEntryYaml(NOTES, "renamed_from: false\naction: { delete: { archive_for: 1 day } }");
    await app.writeRecurringFile(yaml.replace("tidy", "erase"));
    await app.run();
    await query("alter schema tenant_b rename to tenant_new");
  });

  it.each([
    ["the new name", "tenant_new:1", {}],
    ["the former name", "tenant_b:1", {}],
    ["the new name as an option", "01", { schema: "tenant_new" }],
  ])("restore takes %s, and is refused until the sweep is paused", async (_, key, options) => {
    await expect(app.restore("erase", key, options)).rejects.toThrow("it is still due");
    expect(await readColumn("select id from tenant_new.notes")).toEqual([2]);
    await app.pause({ entry: "erase" });
    await app.restore("erase", key, options);
    expect(await readColumn("select id from tenant_new.notes order by id")).toEqual([1, 2]);
    expect(await readColumn("select id from tenant_a.notes")).toEqual([3]);
  });

  it("restore with since selects the schema by its new name", async () => {
    const restoreAll = () => app.restore("erase", { since: new Date(0) }, { schema: "tenant_new" });
    expect(await restoreAll()).toMatchObject({
      restored: [],
      failed: [{ key: "tenant_b:1", reason: expect.stringContaining("it is still due") }],
    });
    await app.pause({ entry: "erase" });
    expect(await restoreAll()).toMatchObject({ restored: [{ key: "tenant_b:1" }], failed: [] });
  });

  it("restore tells it from the same key of a tenant that has taken the former name", async () => {
    await createTenants(["tenant_b"], 1, 0);
    await app.run();
    await app.pause({ entry: "erase" });
    await app.restore("erase", "tenant_new:1");
    expect([await countRows("tenant_new.notes"), await countRows("tenant_b.notes")]).toEqual([2, 0]);
    await expect(app.restore("erase", "tenant_new:1")).rejects.toThrow("it has no copies");
    await app.restore("erase", "tenant_b:1");
    expect(await countRows("tenant_b.notes")).toBe(1);
  });

  it("restore with a schema selects no record of a tenant that formerly had that name", async () => {
    await createTenants(["tenant_b"], 0, 0);
    await app.pause({ entry: "erase" });
    const options = { schema: "tenant_b" };
    await expect(app.restore("erase", "1", options)).rejects.toThrow("it has no copies");
    expect(await app.restore("erase", { since: new Date(0) }, options)).toMatchObject({ restored: [] });
    expect(await readColumn("select id from tenant_new.notes")).toEqual([2]);
  });

  it.each([
    [{ schema: "tenant_new" }, [2, 0]],
    [{ schema: "tenant_b" }, [1, 1]],
    [{}, [2, 1]],
  ])("restore with since and %j tells apart two tenants' records of one key", async (options, rowCounts) => {
    await createTenants(["tenant_b"], 1, 0);
    await app.run();
    await app.pause({ entry: "erase" });
    expect(await app.restore("erase", { since: new Date(0) }, options)).toMatchObject({ failed: [] });
    expect([await countRows("tenant_new.notes"), await countRows("tenant_b.notes")]).toEqual(rowCounts);
  });

  it("restore follows it after its table was created again", async () => {
    await createTenants(["tenant_b"], 0, 0);
    await query(
      "drop table tenant_new.notes cascade; create table tenant_new.notes (like tenant_b.notes including all)",
    );
    await app.pause({ entry: "erase" });
    await app.restore("erase", "tenant_b:1");
    expect([await countRows("tenant_new.notes"), await countRows("tenant_b.notes")]).toEqual([1, 0]);
  });

  it("restore puts no row of a dropped schema into a new one, unless the catalog is another", async () => {
    await query("drop schema tenant_new cascade");
    await createTenants(["tenant_b"], 0, 0);
    await app.pause({ entry: "erase" });
    await expect(app.restore("erase", "tenant_b:1")).rejects.toThrow('its schema "tenant_b" was dropped');
    expect(await countRows("tenant_b.notes")).toBe(0);
    await query(
      `update duesweep.archived_rows set layout = (layout::jsonb || '{"catalogId": "other"}')::text`,
    );
    await app.restore("erase", "tenant_b:1");
    expect(await countRows("tenant_b.notes")).toBe(1);
  });
});
