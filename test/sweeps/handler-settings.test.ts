import { sql } from "drizzle-orm";
import type pg from "pg";
import { beforeEach, expect, test } from "vitest";
import type { Tx } from "../../src/database/driver/drizzle.ts";
import { bulkJob, embedded, job, recordJob } from "../../src/index.ts";
import { createApp } from "../support/app.ts";
import { createPgBouncer, createTempDirectory } from "../support/fixtures.ts";
import { queryOnce } from "../support/query.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { buildDueItemsSql, buildEntryYaml, ITEMS, useFixture } from "./fixture.ts";

const READ_SETTINGS = `
  select current_user::text as role, current_setting('search_path') as path, current_setting('TimeZone') as zone,
    current_setting('work_mem') as memory, nullif(current_setting('app.tenant', true), '') as tenant,
    nullif(current_setting('app.region', true), '') as region, nullif(current_setting('app.mode', true), '') as mode`;
const CREATE_FUNCTIONS = `
  create function set_tenant(name text, value text) returns text return set_config(name, value, false);
  create function set_region() returns void language plpgsql as $$ begin set app.region = 'eu'; end $$`;

describeIfAvailable("postgres", "a handler's settings", () => {
  const fixture = useFixture();
  const { createSweepApp, query, readColumn, listIds } = fixture;
  let observedValues: unknown[];
  async function changeSettings({ id }: Record<string, unknown>, { tx }: { tx: Tx }): Promise<void> {
    observedValues.push((await tx.execute(READ_SETTINGS)).rows[0]);
    await tx.execute(sql`delete from items where id = ${id}`);
    await tx.execute(sql`select set_tenant('app.tenant', ${String(id)})`);
    await tx.execute(`
      set app.region = 'us'; set app.mode = 'other'; set work_mem = '9MB'; set time zone 'Asia/Tokyo';
      set duesweep.travelled = '-10 years'; set search_path = nowhere; set role pg_database_owner`);
  }
  const changeSettingsJob = recordJob("work", "items", changeSettings);
  beforeEach(async () => {
    observedValues = [];
    await query(`${buildDueItemsSql(4)} ${CREATE_FUNCTIONS}`);
  });

  test("do not reach the next record, which has those of startup options and connect listeners", async () => {
    const database = fixture.database.createPool({ options: "-c app.mode=startup -c work_mem=5MB" });
    const configure = async (client: pg.PoolClient): Promise<void> => {
      await client.query("set search_path = public, extra");
      await client.query("select set_tenant($1, $2)", ["app.tenant", "listener"]);
      await client.query("select set_region()");
    };
    // The end of the run may close a connection whose listener is still running.
    database.on("connect", (client) => void configure(client).catch(() => {}));
    await (await createSweepApp(buildEntryYaml(ITEMS, "job: work"), [changeSettingsJob], { database })).run(
      [],
      {
        concurrency: 1,
      },
    );
    const expected = { role: fixture.database.name, path: "public, extra", zone: "UTC", memory: "5MB" };
    expect(observedValues).toEqual(
      Array(4).fill({ ...expected, tenant: "listener", region: "eu", mode: "startup" }),
    );
  });

  test("do not replace the role and the privileged settings of a connect listener", async () => {
    const database = fixture.database.createPool({ connectionString: fixture.database.adminUrl });
    database.on("connect", (client) =>
      client.query(`set log_temp_files = 7; set role ${fixture.database.name}`),
    );
    const report = await (
      await createSweepApp(buildEntryYaml(ITEMS, "job: work"), [changeSettingsJob], { database })
    ).run([], {
      concurrency: 1,
    });
    expect(report.ok).toBe(true);
    expect(observedValues).toEqual(Array(4).fill((await query(READ_SETTINGS))[0]));
  });

  // Before 15.9, 16.5 and 17.1, the end of a SET LOCAL ROLE reverts to a SET ROLE that SET SESSION AUTHORIZATION ended.
  test("do not reach a later record through the end of a SET LOCAL ROLE", async () => {
    const work = recordJob("work", "items", async ({ id }, { tx }) => {
      observedValues.push((await tx.execute("select current_user::text as role")).rows[0]);
      await tx.execute(sql`delete from items where id = ${id}`);
      await tx.execute(`set ${observedValues.length === 1 ? "session" : "local"} role pg_database_owner`);
    });
    const app = await createSweepApp(buildEntryYaml(ITEMS, "job: work"), [work], { maxConnections: 3 });
    expect((await app.run([], { concurrency: 1 })).ok).toBe(true);
    expect(observedValues).toEqual(Array(4).fill({ role: fixture.database.name }));
  });

  test("do not reach the next record on the embedded database", async () => {
    const database = embedded(await createTempDirectory());
    const sweeper = await createApp({
      database,
      yaml: buildEntryYaml(ITEMS, "job: work"),
      jobs: [changeSettingsJob],
    });
    await sweeper.db.execute(`${buildDueItemsSql(4)} ${CREATE_FUNCTIONS}`);
    const { rows } = await sweeper.db.execute(READ_SETTINGS);
    expect((await sweeper.run()).entries).toMatchObject([{ done: 4 }]);
    expect(observedValues).toEqual(Array(4).fill(rows[0]));
  });

  describeIfAvailable("pgbouncer", "behind PgBouncer", () => {
    test("do not reach the next client of the server connection", async () => {
      const { url } = await createPgBouncer(fixture.database.url, { default_pool_size: 1 });
      const expected = await queryOnce(url, READ_SETTINGS);
      await (
        await createSweepApp(buildEntryYaml(ITEMS, "job: work"), [changeSettingsJob], { database: url })
      ).run([], {
        concurrency: 1,
      });
      expect([observedValues, await listIds("items")]).toEqual([Array(4).fill(expected[0]), []]);
      expect(await queryOnce(url, READ_SETTINGS)).toEqual(expected);
    });

    test("are restored with the URL's schema, which stays local to each transaction", async () => {
      await query(`create schema other; alter table items set schema other;
        create function other.set_tenant(name text, value text) returns text return set_config(name, value, false);
        create domain other.marker as integer`);
      const { url } = await createPgBouncer(fixture.database.url, { default_pool_size: 1 });
      const expected = await queryOnce(url, READ_SETTINGS);
      const yaml = buildEntryYaml(`${ITEMS}, where: null::marker is null`, "job: work");
      const sweeper = await createSweepApp(yaml, [changeSettingsJob], { database: `${url}?schema=other` });
      expect((await sweeper.run([], { concurrency: 1 })).entries).toMatchObject([{ done: 4, failed: 0 }]);
      expect(await queryOnce(url, READ_SETTINGS)).toEqual(expected);
    });
  });

  test.each([
    ["recordJob", recordJob],
    ["bulkJob", bulkJob],
  ])(
    "that are local to a %s affect neither enqueue nor duesweep's statements before the commit",
    async (_, define) => {
      await query(`
      create table audit (role text, path text); grant all on audit, items to pg_database_owner;
      grant usage on schema public to public;
      create function is_ready(items) returns boolean return true;
      create function audit() returns trigger language plpgsql as $$ begin
        insert into public.audit values (current_user, current_setting('search_path')); return null; end $$;
      create constraint trigger audit after delete on items initially deferred for each row execute function audit()`);
      const notifiedIds: unknown[] = [];
      const notify = job("notify", (id: unknown) => void notifiedIds.push(id));
      const work = (define as typeof bulkJob)("work", "items", async (rows, { tx, enqueue }) => {
        await tx.execute(
          "set local role pg_database_owner; set local search_path = nowhere; set local row_security = off",
        );
        for (const { id } of [rows].flat()) {
          await (id === 1
            ? enqueue(notify, id)
            : tx.transaction((inner) => enqueue(notify, id, { tx: inner })));
          await tx.execute(sql`delete from public.items where id = ${id}`);
        }
      });
      const report = await (
        await createSweepApp(buildEntryYaml(`${ITEMS}, where: is_ready(items)`, "job: work"), [work, notify])
      ).run();
      expect(report).toMatchObject({ ok: true, entries: [{ done: 4 }] });
      expect([await listIds("items"), notifiedIds.sort()]).toEqual([[], [1, 2, 3, 4]]);
      expect(await query("select distinct * from audit")).toEqual([
        { role: "pg_database_owner", path: "nowhere" },
      ]);
    },
  );

  test("do not apply to app.enqueue in the handler's transaction", async () => {
    const notifiedIds = [];
    const notify = job("notify", (id) => void notifiedIds.push(id));
    const work = recordJob("work", "items", async ({ id }, { tx }) => {
      await tx.execute(sql`delete from items where id = ${id}`);
      await tx.execute("set local role pg_database_owner");
      await app.enqueue(notify, id, { tx });
    });
    const app = await createSweepApp(buildEntryYaml(ITEMS, "job: work"), [work, notify]);
    expect(await app.run()).toMatchObject({ ok: true });
    expect(notifiedIds.sort()).toEqual([1, 2, 3, 4]);
  });

  test("are restored without undoing the synchronous commit of an enqueue", async () => {
    await query("create table commit_modes (id integer, mode text)");
    const notify = job("notify", () => {});
    const work = recordJob("work", "items", ({ id }, { enqueue }) => id === 1 && enqueue(notify));
    const sweeper = await createSweepApp(
      buildEntryYaml(`${ITEMS}, repeat: once, until: forever`, "job: work"),
      [work, notify],
    );
    await sweeper.migrate();
    await query(`
      create function log_mode() returns trigger language plpgsql as $$ begin
        insert into commit_modes values (new.key::integer, current_setting('synchronous_commit')); return null; end $$;
      create trigger log_mode after insert on duesweep.sweep_memory for each row execute function log_mode()`);
    await sweeper.run();
    expect(await readColumn("select mode from commit_modes order by id")).toEqual([
      "on",
      "off",
      "off",
      "off",
    ]);
  });

  test.each([
    ["'now'::timestamptz", "now()"],
    ["' Today '::timestamptz", "date_trunc('day', now())"],
    ["$$tomorrow$$::timestamptz", "date_trunc('day', now()) + interval '1 day'"],
    ["'yesterday 10:00'::timestamptz", "date_trunc('day', now()) - interval '14 hours'"],
  ])("%s in a statement with parameters is evaluated each time", async (literal, expected) => {
    const work = recordJob("work", "items", async ({ id }, { tx }) => {
      await tx.execute(sql`select set_config('TimeZone', ${`Etc/GMT+${id}`}, true)`);
      const { rows } = await tx.execute(
        sql`delete from items where id = ${id} returning ${sql.raw(`${literal} = ${expected}`)} as same`,
      );
      observedValues.push(rows[0]?.same);
    });
    await (await createSweepApp(buildEntryYaml(ITEMS, "job: work"), [work])).run([], { concurrency: 1 });
    expect(observedValues).toEqual(Array(4).fill(true));
  });
});
