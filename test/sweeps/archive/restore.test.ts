import { describe, expect, it } from "vitest";
import { dashboard } from "../../../src/dashboard/index.ts";
import { startDeletion } from "../../../src/sweeps/deletion/archive/deletion-store.ts";
import { rollBackDeletion } from "../../../src/sweeps/deletion/archive/restore-deletions.ts";
import { getPlainText, sendGet, sendPost } from "../../dashboard/fixture.ts";
import { createPgBouncer } from "../../support/fixtures.ts";
import { describeIfAvailable } from "../../support/requirements.ts";
import { buildEntryYaml, useFixture } from "../fixture.ts";
import { archiveRecords, buildStepsSql, dumpTables, getReadyContext } from "./fixture.ts";

const fixture = useFixture();
const { query, listIds, createSweepApp } = fixture;
const STEPS = [
  { table: "messages", recordKey: "sender" },
  { table: "accounts", recordKey: "id" },
];
const YAML = buildEntryYaml("table: accounts, due: erase_at", "action: delete\naudit_for: 1 year");
const SCHEMA = `
  create table accounts (id integer primary key, email text unique, erase_at timestamptz);
  create table messages (id integer primary key, sender integer references accounts, recipient integer references accounts);
  insert into accounts select id, 'user' || id from generate_series(1, 4) id;
  insert into messages values (1, 1, 1);`;

describe("restore", () => {
  it("takes a key of 2,200 characters", async () => {
    const key = "k".repeat(2200);
    await query(
      `create table notes (id text primary key, erase_at timestamptz); insert into notes values ('${key}', now())`,
    );
    const app = await createSweepApp(
      buildEntryYaml("table: notes, due: erase_at", "action: { delete: { archive_for: 1 day } }"),
    );
    await app.run();
    expect(await listIds("notes")).toEqual([]);
    await app.pause({ entry: "tidy" });
    await app.restore("tidy", key);
    expect(await listIds("notes")).toEqual([key]);
  });

  it("undoes a pass under archive_for, whose records reference each other", async () => {
    await query(`${SCHEMA} insert into messages values (2, 1, 2), (3, 2, 1), (4, 3, 4);
      create table invoices (id integer primary key, created_by integer references accounts);
      insert into invoices values (1, 1), (2, 3);
      update accounts set erase_at = now() where id < 3`);
    const tables = ["accounts", "messages", "invoices"];
    const before = await dumpTables(fixture, ...tables);
    const action =
      "action: { delete: { cascade: [messages], nullify: [invoices.created_by], archive_for: 7 days } }";
    const app = await createSweepApp(buildEntryYaml("table: accounts, due: erase_at", action));
    await app.run();
    expect([await listIds("accounts"), await listIds("messages")]).toEqual([[3, 4], [4]]);
    await app.pause({ entry: "tidy" });
    expect(await app.restore("tidy", { since: "2020-01-01" })).toMatchObject({ failed: [], warnings: [] });
    expect(await dumpTables(fixture, ...tables)).toEqual(before);
  });

  it("completes a partial record, whose conflict why names", async () => {
    await query(SCHEMA);
    const app = await createSweepApp(YAML);
    const { appDatabase } = await getReadyContext(app);
    const { schema, recordPool } = appDatabase;
    const deletion = await startDeletion(recordPool, schema, "tidy", "1");
    await recordPool.query(buildStepsSql(schema, deletion.archiveId, ["1"], STEPS.slice(0, 1)));
    await query("insert into messages values (1, 2, 2)");
    await rollBackDeletion(appDatabase, deletion);
    expect((await app.why("tidy", "1", { timeLimit: "10 seconds" })).explanation).toMatch(
      /It is partial.*"messages_pkey"/,
    );
    await query("update messages set id = 2");
    await app.restore("tidy", "1");
    expect(await listIds("messages")).toEqual([1, 2]);
  });

  it("is refused while the sweep would take the record again, and is audited", async () => {
    await query(`${SCHEMA} update accounts set erase_at = now() where id = 1`);
    const before = await dumpTables(fixture, "accounts", "messages");
    const app = await createSweepApp(YAML);
    await archiveRecords(app, ["1"], STEPS);
    await expect(app.restore("tidy", "1")).rejects.toThrow(
      /record 1 of "tidy" was not restored: it is still due.*duesweep pause tidy/,
    );
    expect(await listIds("accounts")).toEqual([2, 3, 4]);

    await app.pause({ entry: "tidy" });
    expect(await app.restore("tidy", "01")).toEqual({
      restored: [{ key: "1", rowCount: 2 }],
      failed: [],
      warnings: [],
    });
    expect(await dumpTables(fixture, "accounts", "messages")).toEqual(before);
    expect(await Array.fromAsync(app.audit("tidy"))).toMatchObject([
      { key: "1", outcome: "restored", rowCounts: { accounts: { restored: 1 }, messages: { restored: 1 } } },
    ]);
    await expect(app.restore("tidy", "1")).rejects.toThrow("it has no copies");
  });

  it("works after the entry is gone, unless another sweep would delete the record", async () => {
    await query(SCHEMA);
    const app = await createSweepApp(YAML);
    await app.run();
    await query("update accounts set erase_at = now() where id = 1");
    await archiveRecords(app, ["1", "2"], STEPS);
    await app.writeRecurringFile(
      "purge:\n  schedule: every hour\n  renamed_from: false\n  sweep: { table: accounts, where: erase_at is not null }\n  action: delete",
    );
    await app.run();
    expect(await app.restore("tidy", ["1", "2"])).toMatchObject({
      restored: [{ key: "2" }],
      failed: [{ key: "1", reason: expect.stringContaining('the sweep "purge" would take it again') }],
    });
  });

  it("follows a renamed entry", async () => {
    await query(SCHEMA);
    const app = await createSweepApp(YAML);
    await app.run();
    await archiveRecords(app, ["1"], STEPS);
    await app.writeRecurringFile(YAML.replace("tidy", "erase"));
    await app.run();
    await app.restore("erase", "1");
    expect(await listIds("accounts")).toEqual([1, 2, 3, 4]);
  });

  it("with since restores the later deletions, and names each conflict", async () => {
    await query(SCHEMA);
    await archiveRecords(await createSweepApp(YAML, [], { clockOffset: "-2 hours" }), ["4"], STEPS);
    const app = await createSweepApp(YAML);
    await archiveRecords(app, ["1", "2", "3"], STEPS);
    await query("insert into accounts values (5, 'user1')");
    expect(await app.restore("tidy", { since: new Date(Date.now() - 3600_000) })).toMatchObject({
      restored: [{ key: "2" }, { key: "3" }],
      failed: [{ key: "1", reason: expect.stringContaining('"accounts_email_key". Key (email)=(user1)') }],
    });
    expect([await listIds("accounts"), await listIds("messages")]).toEqual([[2, 3, 5], []]);
  });

  it("isolates a conflict among many records in few transactions", async () => {
    await query(`${SCHEMA} insert into accounts select id, 'user' || id from generate_series(5, 200) id`);
    const app = await createSweepApp(YAML);
    const keys = (await listIds("accounts")).map(String);
    await archiveRecords(app, keys, STEPS);
    await query("insert into accounts values (0, 'user77')");
    const { restored, failed } = await app.restore("tidy", keys);
    expect([restored.length, failed.map(({ key }) => key)]).toEqual([199, ["77"]]);
    expect(await fixture.countRows("(select distinct xmin::text from accounts) transactions")).toBeLessThan(
      20,
    );
  });

  it("names the record that holds a missing parent, and restores records that reference each other together", async () => {
    await query(`${SCHEMA} insert into messages values (2, 1, 2), (3, 2, 1)`);
    const app = await createSweepApp(YAML);
    await archiveRecords(app, ["1", "2", "3"], STEPS);
    await expect(app.restore("tidy", "1")).rejects.toThrow('deleted with the record 2 of "tidy"');
    await query("insert into accounts values (5, 'user3')");
    expect(await app.restore("tidy", { since: "2020-01-01" })).toMatchObject({
      restored: [{ key: "1" }, { key: "2" }],
      failed: [{ key: "3" }],
    });
    expect(await listIds("messages")).toEqual([1, 2, 3]);
  });

  it("takes the latest deletion of a key, once, also when it is called concurrently", async () => {
    await query(SCHEMA);
    const app = await createSweepApp(YAML);
    await archiveRecords(app, ["2"], STEPS);
    await query("insert into accounts values (2, 'second')");
    await archiveRecords(app, ["2"], STEPS);
    const reports = await Promise.all([app.restore("tidy", ["2"]), app.restore("tidy", ["2"])]);
    expect(reports.flatMap(({ restored }) => restored)).toHaveLength(1);
    expect(await fixture.readColumn("select email from accounts where id = 2")).toEqual(["second"]);
  });

  it.each([
    ["tidi", "1", 'Did you mean "tidy"'],
    ["tidy", "x", 'A key of "accounts" is id (integer)'],
    ["tidy", 1, "A key must be"],
    ["tidy", undefined, "A key must be"],
    ["tidy", {}, '"since" must be'],
    ["tidy", { since: "yesterday" }, '"since" must be'],
  ])("rejects the name %j with %j", async (name, target, expectedMessage) => {
    await query(SCHEMA);
    await expect((await createSweepApp(YAML)).restore(name, target as string)).rejects.toThrow(
      expectedMessage,
    );
  });
});

describeIfAvailable("pgbouncer", "behind PgBouncer", () => {
  it("restore works with the smallest connection budget", async () => {
    await query(SCHEMA);
    const { url } = await createPgBouncer(fixture.database.url);
    const app = await createSweepApp(YAML, [], { database: url, maxConnections: 3 });
    await archiveRecords(app, ["1"], STEPS);
    await app.restore("tidy", "1");
    expect(await listIds("messages")).toEqual([1]);
  });
});

it("why and the dashboard show a restorable record, and the dashboard restores it", async () => {
  await query(`${SCHEMA} update accounts set erase_at = now() where id = 1`);
  const app = await createSweepApp(YAML);
  await archiveRecords(app, ["1"], STEPS);
  const [record] = await app.restorable("tidy");
  expect(record).toMatchObject({ key: "1", state: "archived", rowCount: 2 });
  expect(Date.parse(record?.expiresAt as string) - Date.parse(record?.deletedAt as string)).toBe(
    7 * 86_400_000,
  );
  expect(await app.why("tidy", "1", { timeLimit: "10 seconds" })).toMatchObject({
    restorable: record,
    explanation: expect.stringContaining(`restorable until ${record?.expiresAt}`),
  });

  await expect(app.restorable("tidi")).rejects.toThrow('Did you mean "tidy"');

  const site = dashboard(app, { authorize: () => true });
  expect(await getPlainText(sendGet(site, "page=sweep&name=tidy"))).toMatch(
    /Restorable records .* 1 2 .* Restore/,
  );
  const form = { change: "restore", entry: "tidy", key: "1" };
  expect(await getPlainText(sendPost(site, form))).toContain("Restore record 1 of tidy?");
  expect(await getPlainText(sendPost(site, { ...form, confirmed: "yes" }))).toContain("it is still due");
  await app.pause({ entry: "tidy" });
  await sendPost(site, { ...form, confirmed: "yes" });
  expect([await listIds("accounts"), await app.restorable("tidy")]).toEqual([[1, 2, 3, 4], []]);
});
