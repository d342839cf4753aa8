import { describe, expect, test } from "vitest";
import { FORCE_INDEX_SCANS } from "../../src/database/pool.ts";
import { identifier } from "../../src/database/sql.ts";
import {
  type AuditEntry,
  type AuditOptions,
  createDuesweep,
  type Duesweep,
  recordJob,
} from "../../src/index.ts";
import { buildAuditPageSql } from "../../src/sweeps/audit/audit-queries.ts";
import { buildDueItemsSql, buildEntryYaml, ITEMS, range, useFixture } from "./fixture.ts";

const fixture = useFixture();
const { query, countRows, createSweepApp } = fixture;

const buildAuditedYaml = (retention = "6 years", work = "action: delete"): string =>
  buildEntryYaml(ITEMS, `${work}\naudit_for: ${retention}`);
const listEntries = (app: Duesweep, options?: AuditOptions, name = "tidy"): Promise<AuditEntry[]> =>
  Array.fromAsync(app.audit(name, options));
const listKeys = async (...args: Parameters<typeof listEntries>): Promise<number[]> =>
  (await listEntries(...args)).map(({ key }) => Number(key));

async function runSweep(yaml: string, clockOffset?: string): Promise<Duesweep> {
  const app = await createSweepApp(yaml, [], clockOffset ? { clockOffset } : {});
  await app.run();
  await app.stop();
  return app;
}

/** Stores entries with the keys 1 to `entryCount`, seven for each microsecond, alternating between two rules. */
async function seedEntries(entryCount: number): Promise<Duesweep> {
  await query(buildDueItemsSql(1));
  const app = await runSweep(buildAuditedYaml());
  await query(`
    insert into duesweep.audit_rules (sweep, written_as, rule) select sweep, written_as, rule from duesweep.audit_rules;
    truncate duesweep.audit_log;
    insert into duesweep.audit_log (recorded_at, expires_at, rule_id, key, outcome, row_counts)
    select timestamptz '2020-01-01Z' + n / 7 * interval '1 microsecond', now() + interval '1 year', 1 + n % 2, n, 'handled', '{}'
    from generate_series(1, ${entryCount}) n`);
  return app;
}

describe("reading", () => {
  test("pages of several rules are merged in order, without a gap among equal times", async () => {
    const app = await seedEntries(8000);
    expect(await listKeys(app)).toEqual(range(1, 8000));
    const boundary = "2020-01-01T00:00:00.001Z";
    expect(await listKeys(app, { since: boundary })).toEqual(range(7000, 8000));
    expect(await listKeys(app, { until: new Date(boundary) })).toEqual(range(1, 6999));
    await query("update duesweep.audit_log set key = '5' where key::integer <= 4500");
    expect(await listEntries(app, { key: "5" })).toHaveLength(4500);
  });

  test.each([
    ["a key", { keys: [{ key: "777" }] }, "audit_log_by_key"],
    ["a key, newest first", { keys: [{ key: "777" }], isNewestFirst: true }, "audit_log_by_key"],
    ["a later page", { after: { timestamp: "2020-01-01T00:00:00.0005Z", id: "1" } }, "audit_log_pkey"],
  ])("%s reads only its own index range, also with outdated statistics", async (_, selection, indexName) => {
    await seedEntries(5000);
    await query("analyze duesweep.audit_log; update duesweep.audit_log set rule_id = rule_id + 2");
    const page = buildAuditPageSql(identifier("duesweep"), { ruleIds: [3, 4], limit: 50, ...selection });
    const text = page.text.replace(/\$(\d+)/g, (_match, position) => `'${page.values[position - 1]}'`);
    await query(`create function explain_page() returns setof text language plpgsql as $body$ begin
      execute $sql$${FORCE_INDEX_SCANS.text}$sql$;
      return query explain (analyze, costs off) ${text}; end $body$`);
    const plan = (await fixture.readColumn("select explain_page()")).join("\n");
    expect([...plan.matchAll(/Index Scan.* using (\w+)/g)].map(([, name]) => name)).toEqual([
      indexName,
      indexName,
    ]);
    expect(plan).not.toMatch(/Rows Removed|Sort Method/);
  });

  test("a key is found in any spelling, and in its stored one after the table is dropped", async () => {
    const key = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
    await query(
      `create table items (id uuid primary key, due_at timestamptz); insert into items values ('${key}', now())`,
    );
    const app = await runSweep(buildAuditedYaml());
    expect(await listEntries(app, { key: key.toUpperCase() })).toMatchObject([{ key }]);
    await expect(listEntries(app, { key: "42" })).rejects.toThrow('A key of "items" is id (uuid)');
    await query("drop table items");
    expect(await listEntries(app, { key })).toMatchObject([{ key }]);
    expect(await listEntries(app, { key: "42" })).toEqual([]);
  });

  test("the log follows a rename, and outlives its entry", async () => {
    await query(buildDueItemsSql(1));
    await runSweep(buildAuditedYaml());
    await query("insert into items values (2, now())");
    const app = await runSweep(buildAuditedYaml().replace("tidy", "erase"));
    const expected = [
      { name: "tidy", key: "1" },
      { name: "erase", key: "2" },
    ];
    expect(await listEntries(app, {}, "erase")).toMatchObject(expected);
    expect(await listEntries(app, {}, "tidy")).toMatchObject(expected);
    expect((await app.why("erase", "1")).audit).toMatchObject([expected[0]]);
    await expect(app.shortenAudit("tidy", { to: "1 day" })).rejects.toThrow('use its name "erase"');

    const emptyApp = await runSweep("");
    expect(await listEntries(emptyApp, {}, "erase")).toMatchObject(expected);
    await expect(listEntries(emptyApp, {}, "erasee")).rejects.toThrow('Did you mean "erase"?');
  });

  test("a new entry with a former name has a log of its own", async () => {
    await query(
      `${buildDueItemsSql(1)} create table others as select 9 as id, now() as due_at; alter table others add primary key (id)`,
    );
    await runSweep(buildAuditedYaml());
    const renamedYaml = buildAuditedYaml().replace("tidy", "erase");
    await runSweep(renamedYaml);
    const app = await runSweep(renamedYaml + buildAuditedYaml().replace("items", "others"));
    expect([await listKeys(app, {}, "erase"), await listKeys(app)]).toEqual([[1], [9]]);
  });

  test("why lists an event once, and answers after the history is pruned", async () => {
    await query(buildDueItemsSql(1));
    const erase = recordJob(
      "erase",
      "items",
      async (_, { tx }) => void (await tx.execute("delete from items")),
    );
    const app = await createSweepApp(buildAuditedYaml("6 years", "job: erase"), [erase]);
    await app.run();
    expect((await app.why("tidy", "1")).history).toMatchObject([
      { outcome: "handled", jobId: expect.any(String) },
    ]);
    await query("truncate duesweep.finished_jobs");
    const { explanation, history, audit } = await app.why("tidy", "1");
    expect(explanation).toContain(`The sweep handled it at ${audit[0]?.at} (items: 1 deleted).`);
    expect(history).toMatchObject([{ outcome: "handled", jobId: null }]);
  });

  test.each([
    [{ since: "yesterday" }, '"since" must be an instant in ISO 8601'],
    [{ until: new Date(Number.NaN) }, '"until" must be an instant in ISO 8601'],
    [{ since: "2030-02-01", until: "2030-01-01" }, '"until" must be no earlier than "since"'],
    [{ key: "" }, "A key must be a string"],
    [{ snice: "2030-01-01" }, 'Did you mean "since"?'],
  ])("%o is rejected", async (options, message) => {
    const app = createDuesweep({ database: fixture.database.url, recurring: false });
    await expect(listEntries(app, options as AuditOptions)).rejects.toThrow(message);
  });
});

describe("retention", () => {
  test("an entry expires under the period that it was written with", async () => {
    await query(buildDueItemsSql(1));
    await runSweep(buildAuditedYaml("1 year"));
    await query("insert into items values (2, now())");
    expect(await listKeys(await runSweep(buildAuditedYaml("1 day")))).toEqual([1, 2]);
    await runSweep(buildEntryYaml(ITEMS), "360 days");
    expect(await fixture.readColumn("select key from duesweep.audit_log")).toEqual(["1"]);
    await runSweep("", "370 days");
    expect(await countRows("duesweep.audit_log")).toBe(0);
  });

  test("expired entries are hidden, and pruned in several batches", async () => {
    const app = await seedEntries(10_500);
    await query("update duesweep.audit_log set expires_at = now() where key <> '3'");
    expect(await listKeys(app)).toEqual([3]);
    await app.run();
    expect(await countRows("duesweep.audit_log")).toBe(1);
  });

  test("shortenAudit deletes older entries, shortens the others, and never extends one", async () => {
    const app = await seedEntries(10_500);
    await query("update duesweep.audit_log set recorded_at = now() where key::integer <= 3");
    expect(await app.shortenAudit("tidy", { to: "1 day", key: "1" })).toEqual({ shortened: 1, deleted: 0 });
    const expected = { shortened: 2, deleted: 10_497 };
    expect(await app.shortenAudit("tidy", { to: "2 days", dryRun: true })).toEqual(expected);
    expect(await countRows("duesweep.audit_log")).toBe(10_500);
    expect(await app.shortenAudit("tidy", { to: "2 days" })).toEqual(expected);
    expect(
      await fixture.readColumn(
        "select (expires_at - recorded_at)::text from duesweep.audit_log order by key",
      ),
    ).toEqual(["1 day", "2 days", "2 days"]);
  });
});
