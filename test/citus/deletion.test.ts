import { beforeEach, describe, expect, test } from "vitest";
import type { TestApp } from "../support/app.ts";
import { createRecordingJob, readChecksums } from "../sweeps/deletion-fixture.ts";
import { buildEntryYaml, range, useFixture } from "../sweeps/fixture.ts";

const READ_OPTIONS = { timeLimit: "30 seconds" };
const TABLES = ["accounts", "projects", "files", "invoices", "notes"];
const ACCOUNTS = "table: accounts, due: erase_at";
const HELD_FILE =
  "exists (select from holds where holds.account_id = files.account_id and holds.id = files.id)";
const LARGE_FILE_COUNT = 6000;

// Every account has the same child ids, so a statement that ignored the account would reach another's rows.
const SCHEMA_SQL = `
  create table accounts (id integer primary key, erase_at timestamptz, first_project_id integer);
  create table projects (account_id integer references accounts, id integer, primary key (account_id, id));
  create table files (account_id integer, id integer, project_id integer not null, dropped text, size bigint,
    ratio float8, created_at timestamptz default now(), legal_hold boolean, primary key (account_id, id),
    foreign key (account_id, project_id) references projects on delete cascade);
  alter table files drop dropped;
  create index on files (account_id, project_id);
  create table invoices (account_id integer, id integer, project_id integer, primary key (account_id, id),
    foreign key (account_id, project_id) references projects);
  create table notes (account_id integer references accounts on delete cascade, project_id integer,
    foreign key (account_id, project_id) references projects on delete cascade);
  create table holds (account_id integer, id integer);
  set local citus.multi_shard_modify_mode = sequential;
  select create_distributed_table('accounts', 'id');
  select create_distributed_table(name, 'account_id', colocate_with => 'accounts')
  from unnest(array['projects', 'files', 'invoices', 'notes', 'holds']::regclass[]) name`;

function buildEraseYaml(options: string, otherLines = ""): string {
  return buildEntryYaml(
    ACCOUNTS,
    `action: { delete: { cascade: [projects], nullify: [invoices.project_id], ${options} } }\n${otherLines}`,
  );
}

const fixture = useFixture();
const { query, createSweepApp, countRows, listIds, readColumn, listRecordJobs } = fixture;

async function insertAccounts(ids: number[], fileCount: number): Promise<void> {
  const accounts = `unnest(array[${ids}]) account_id`;
  await query(`
    insert into accounts select account_id, now() - interval '1 day' from ${accounts};
    insert into projects select * from ${accounts}, generate_series(1, 2);
    insert into files (account_id, id, project_id, size, ratio)
    select account_id, id, least(id, 2), id, 0.1 + id / 3.0 from ${accounts}, generate_series(1, ${fileCount}) id;
    insert into invoices select account_id, 1, 2 from ${accounts};
    insert into notes select account_id, 1 from ${accounts}`);
}

/** Runs the sweep. A trigger ends each batch early, and another commits `statement` with the first batch. */
async function runBetweenBatches(app: TestApp, statement: string): Promise<void> {
  await app.migrate();
  await query(`
    set local citus.enable_ddl_propagation = off;
    create function delay_batch() returns trigger language plpgsql as 'begin perform pg_sleep(0.05); return null; end';
    create trigger delay_batch after insert on duesweep.archived_rows execute function delay_batch();
    create function interrupt() returns trigger language plpgsql as $$ begin ${statement}; return null; end $$;
    create trigger interrupt after update of progress on duesweep.deletions for each row
      when (old.progress is null and new.progress is not null) execute function interrupt()`);
  await app.run();
}

describe("a cascade among co-located tables", () => {
  beforeEach(() => query(SCHEMA_SQL));

  test("deletes, nullifies, protects, enqueues and counts", async () => {
    await insertAccounts(range(1, 12), 3);
    await query(`update accounts set erase_at = null where id = 1;
      update files set legal_hold = true where account_id = 2 and id = 3; insert into holds values (3, 1)`);
    const { removeFile, calls } = createRecordingJob();
    const options = `protect: { files: "legal_hold or ${HELD_FILE}" },
      enqueue: { files: { job: removeFile, columns: [account_id, size, created_at] } }`;
    const app = await createSweepApp(buildEraseYaml(options, "audit_for: 1 year"), [removeFile]);
    expect((await app.run()).entries).toMatchObject([{ done: 9, failed: 2 }]);
    await app.run();

    expect([await listIds("accounts"), await countRows("files"), await countRows("notes")]).toEqual([
      [1, 2, 3],
      9,
      3,
    ]);
    expect(await readColumn("select account_id from invoices where project_id = 2 order by 1")).toEqual([
      1, 2, 3,
    ]);
    expect(await listRecordJobs()).toMatchObject([
      { key: "2", error: expect.stringContaining('(account_id=2, id=3) of "files" is protected') },
      { key: "3", error: expect.stringContaining('(account_id=3, id=1) of "files" is protected') },
    ]);
    expect(calls).toHaveLength(27);
    expect(calls).toContainEqual({ account_id: 4, size: "2", created_at: expect.any(Date) });
    expect(
      await readColumn("select distinct row_counts::jsonb from duesweep.audit_log where outcome = 'handled'"),
    ).toEqual([
      {
        accounts: { deleted: 1 },
        projects: { deleted: 2 },
        files: { deleted: 3 },
        notes: { deleted: 1 },
        invoices: { updated: 1 },
      },
    ]);

    await query("delete from holds");
    await app.run();
    expect(await listIds("accounts")).toEqual([1, 2]);
  });

  test("archive_for restores small and large records exactly", async () => {
    await insertAccounts(range(1, 8), 3);
    await insertAccounts([9], LARGE_FILE_COUNT);
    const checksums = await readChecksums(fixture, TABLES);
    const { removeFile, calls } = createRecordingJob();
    const options = "archive_for: 1 day, enqueue: { projects: { job: removeFile, columns: id } }";
    const app = await createSweepApp(buildEraseYaml(options), [removeFile]);
    expect((await app.run()).entries).toMatchObject([{ done: 9 }]);
    expect([await countRows("accounts"), (await countRows("duesweep.deferred_jobs")) > 0]).toEqual([0, true]);

    await expect(app.restore("tidy", "1")).rejects.toThrow("still due");
    await app.pause({ entry: "tidy" });
    expect(await app.restore("tidy", { since: new Date(0) })).toMatchObject({ failed: [], warnings: [] });
    expect([await readChecksums(fixture, TABLES), calls]).toEqual([checksums, []]);
  });

  test.each([
    ["a cancellation", "update accounts set erase_at = null", []],
    ["a hold on a deleted row", "insert into holds values (1, 1)", [{ state: "failed" }]],
  ])("%s between two batches puts everything back", async (_, statement, jobs) => {
    await insertAccounts([1], LARGE_FILE_COUNT);
    await query("delete from notes");
    const checksums = await readChecksums(fixture, TABLES.slice(1));
    const app = await createSweepApp(buildEraseYaml(`protect: { files: "${HELD_FILE}" }`));
    await runBetweenBatches(app, statement);
    expect([await readChecksums(fixture, TABLES.slice(1)), await countRows("duesweep.deletions")]).toEqual([
      checksums,
      0,
    ]);
    expect(await listRecordJobs()).toMatchObject(jobs);
  });

  test("plan and why count the rows of every shard", async () => {
    await insertAccounts(range(1, 12), 3);
    await query("insert into holds values (3, 1)");
    const app = await createSweepApp(buildEraseYaml(`protect: { files: "${HELD_FILE}" }`));
    const buildTree = (count: number): unknown[] =>
      Object.entries({
        accounts: [1, 0],
        notes: [1, 0],
        projects: [2, 0],
        files: [3, 0],
        invoices: [0, 1],
      }).map(([table, [deleted = 0, updated = 0]]) => ({
        table,
        deleted: deleted * count,
        updated: updated * count,
        capped: [],
      }));
    expect((await app.plan("tidy", READ_OPTIONS)).sweeps).toMatchObject([
      { reached: buildTree(12), gaps: [] },
    ]);
    expect(await app.why("tidy", "3", READ_OPTIONS)).toMatchObject({
      verdict: "blocked",
      reached: buildTree(1),
      gaps: [],
    });

    // Citus routes every statement of this rule to one worker node.
    await app.writeRecurringFile(buildEraseYaml("").replace(ACCOUNTS, `${ACCOUNTS}, where: id = 3`));
    expect((await app.plan("tidy", READ_OPTIONS)).sweeps).toMatchObject([
      { reached: buildTree(1), gaps: [] },
    ]);
  });

  test("a plain delete leaves the declared keys to Citus, and audit_for counts their rows", async () => {
    await insertAccounts(range(1, 4), 3);
    await query("delete from invoices where account_id > 1");
    const app = await createSweepApp(buildEntryYaml("table: projects, where: id = 2"));
    await app.run();
    expect([await countRows("projects"), await countRows("files")]).toEqual([5, 6]);
    expect(await app.why("tidy", '["1","2"]', READ_OPTIONS)).toMatchObject({ verdict: "blocked", gaps: [] });

    await app.writeRecurringFile(
      buildEntryYaml("table: projects, where: id = 1", "action: delete\naudit_for: 1 day"),
    );
    await app.run();
    expect(await readColumn("select distinct row_counts::jsonb from duesweep.audit_log")).toEqual([
      { projects: { deleted: 1 }, files: { deleted: 1 }, notes: { deleted: 1 } },
    ]);
  });

  test("a cycle of tables is refused until nullify breaks it, and is then restored", async () => {
    await insertAccounts([1], 3);
    await insertAccounts([2], LARGE_FILE_COUNT);
    await query(`alter table accounts add foreign key (id, first_project_id) references projects;
      update accounts set first_project_id = 1`);
    const checksums = await readChecksums(fixture, TABLES);
    const yaml = buildEraseYaml("archive_for: 1 day");
    const app = await createSweepApp(yaml);
    expect((await app.check()).problems).toContainEqual(
      expect.objectContaining({
        level: "error",
        message: expect.stringContaining("tables that reference each other"),
      }),
    );

    await app.writeRecurringFile(yaml.replace("nullify: [", "nullify: [accounts.first_project_id, "));
    expect((await app.run()).entries).toMatchObject([{ done: 2 }]);
    await app.pause({ entry: "tidy" });
    expect(await app.restore("tidy", ["1", "2"])).toMatchObject({ failed: [], warnings: [] });
    expect(await readChecksums(fixture, TABLES)).toEqual(checksums);
  });

  test("a condition that joins tables on another column is refused", async () => {
    const app = await createSweepApp(
      buildEraseYaml('protect: { files: "exists (select from holds where holds.id = files.id)" }'),
    );
    await expect(app.run()).rejects.toThrow("distribution columns");
  });
});

test.each([
  "true",
  "not exists (select from holds where holds.tenant = items.tenant and holds.id = items.id)",
])("due children go before their parents, under where: %s", async (where) => {
  await query(`
      create table items (tenant text, id integer, parent_id integer, due_at timestamptz, primary key (tenant, id),
        foreign key (tenant, parent_id) references items on delete cascade);
      create table holds (tenant text, id integer)`);
  await query(
    "select create_distributed_table('items', 'tenant'), create_distributed_table('holds', 'tenant')",
  );
  await query(`insert into items select tenant, id, nullif(id - 1, 0), now() - interval '1 day' / id
      from unnest(array['a', 'b "c"', 'd\\', 'e', 'f']) tenant, generate_series(1, 3) id;
      update items set due_at = null where tenant = 'a' and id = 3`);
  const app = await createSweepApp(buildEntryYaml(`table: items, due: due_at, where: "${where}"`));
  expect(await app.why("tidy", '["a","1"]', READ_OPTIONS)).toMatchObject({ verdict: "blocked", gaps: [] });
  expect(await app.why("tidy", '["a","3"]', READ_OPTIONS)).toMatchObject({ gaps: [] });
  await app.run();
  expect(await readColumn("select tenant || id from items order by 1")).toEqual(["a1", "a2", "a3"]);
});

test("a reference table takes a plain delete, and no cascade", async () => {
  await query(
    `create table plans (id integer primary key, due_at timestamptz); select create_reference_table('plans')`,
  );
  await query(`create table uses (id integer, plan_id integer references plans on delete cascade);
    select create_distributed_table('uses', 'id')`);
  await query("insert into plans values (1, now()), (2, null)");
  await query("insert into uses select id, id % 2 + 1 from generate_series(1, 10) id");
  const app = await createSweepApp(
    buildEntryYaml("table: plans, due: due_at", "action: { delete: { cascade: true } }"),
  );
  await expect(app.run()).rejects.toThrow('the Citus reference table "plans"');

  await app.writeRecurringFile(
    buildEntryYaml("table: plans, due: due_at", "action: delete\naudit_for: 1 day"),
  );
  expect(await app.why("tidy", "1", READ_OPTIONS)).toMatchObject({ gaps: [] });
  await app.run();
  expect([await listIds("plans"), await countRows("uses")]).toEqual([[2], 5]);
});
