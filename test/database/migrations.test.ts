import { spawnSync } from "node:child_process";
import { expect, test } from "vitest";
import { getInternals } from "../../src/app/internals.ts";
import { MIGRATION_FILES } from "../../src/database/migration-files.generated.ts";
import { buildMigrationSql, migrate } from "../../src/database/migrator.ts";
import { job } from "../../src/index.ts";
import { createApp } from "../support/app.ts";
import { createDatabase } from "../support/database.ts";
import { buildTrashRule, createIncinerateJob, createMailbox, createSequence } from "../support/mailbox.ts";
import { collectEvents, waitForLockWaiter } from "../support/observe.ts";
import { findPostgresProgram } from "../support/programs.ts";
import { queryOnce } from "../support/query.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { dumpSchema } from "./schema-dump.ts";

const work = job("work", () => {});
const MIGRATION_NAMES = MIGRATION_FILES.map(({ name }) => name);

async function createMigratedApp() {
  const database = await createDatabase();
  const app = await createApp({ database: database.url, jobs: [work] });
  await app.migrate();
  return { database, app };
}

describeIfAvailable("postgres", "migrations", () => {
  test("create the schema in the committed snapshot", async () => {
    await expect(await dumpSchema((await createMigratedApp()).database)).toMatchFileSnapshot(
      "../../migrations/schema.txt",
    );
  });

  test("are applied by one of ten processes that start on an empty database", async () => {
    const { url } = await createDatabase();
    const apps = await Promise.all(createSequence(10).map(() => createApp({ database: url })));
    const applied = await Promise.all(apps.map((app) => app.migrate()));
    expect(applied.filter((names) => names.length > 0)).toEqual([MIGRATION_NAMES]);
  });

  test("retry while a transaction locks their table, without blocking workers", async () => {
    const { database, app } = await createMigratedApp();
    const [errors, finished] = [collectEvents("error", app), collectEvents("job:finished", app)];
    await app.start();
    const lockingClient = await database.connect();
    await lockingClient.query("begin; select duesweep.enqueue('work')");
    const next = { name: "next", text: "alter table :schema.live_jobs add column extra text;" };
    const migration = migrate(getInternals(app).appContext.queueDatabase, [...MIGRATION_FILES, next]);
    await waitForLockWaiter(database);

    await app.enqueue(work);
    await waitUntil(() => finished.length === 1);
    await lockingClient.query("commit");
    expect(await migration).toEqual(["next"]);
    expect(errors).toEqual([]);
  });

  test("roll back entirely when one fails", async () => {
    const database = await createDatabase();
    await database.query("create schema duesweep; create table duesweep.ticks ()");
    const app = await createApp({ database: database.url });
    await expect(app.migrate()).rejects.toThrow(
      /^Cannot migrate the schema "duesweep": .*"ticks" already exists/,
    );
    expect(await database.query("select from pg_tables where schemaname = 'duesweep'")).toHaveLength(1);
  });

  test.each([true, false])("reject a newer schema, with migrate: %s", async (shouldMigrate) => {
    const { database } = await createMigratedApp();
    await database.query("insert into duesweep.migrations values (999, 'from the future')");
    const app = await createApp({ database: database.url, migrate: shouldMigrate });
    for (const operation of [
      () => app.start(),
      () => app.run(),
      () => app.enqueue(work),
      () => app.migrate(),
    ]) {
      await expect(operation()).rejects.toThrow(/version 999.*Upgrade the package/);
    }
  });

  test("are only checked under migrate: false", async () => {
    const database = await createDatabase();
    const app = await createApp({ database: database.url, migrate: false });
    await expect(app.start()).rejects.toThrow(/version 0.*duesweep migrate/);
    expect(await database.query("select from pg_namespace where nspname = 'duesweep'")).toEqual([]);
    await app.migrate();
    await app.start();
  });

  test("need only the CREATE privilege on an existing schema", async () => {
    const database = await createDatabase();
    await database.query(
      `create schema jobs; revoke create on database ${database.name} from ${database.name}`,
    );
    const unprivilegedApp = await createApp({ database: database.url });
    await expect(unprivilegedApp.migrate()).rejects.toThrow(/^Cannot migrate.*permission denied/);
    expect(await (await createApp({ database: database.url, schema: "jobs" })).migrate()).toEqual(
      MIGRATION_NAMES,
    );
  });

  test("applied by another role let a worker run with only the documented grants", async () => {
    const mailbox = await createMailbox();
    await mailbox.trashMessages(1, 40);
    await queryOnce(
      mailbox.adminUrl,
      buildMigrationSql("duesweep"),
      `grant usage on schema duesweep to ${mailbox.name}`,
      `grant select, insert, update, delete on all tables in schema duesweep to ${mailbox.name}`,
      `grant usage on all sequences in schema duesweep to ${mailbox.name}`,
    );
    const jobs = [work, createIncinerateJob((_, { enqueue }) => enqueue(work))];
    const app = await createApp({ database: mailbox.url, jobs, yaml: buildTrashRule(), migrate: false });
    const errors = collectEvents("error", app);
    expect(await app.run()).toMatchObject({ ok: true, entries: [{ done: 1 }], jobs: { done: 1 } });
    expect(errors).toEqual([]);
  });
});

describeIfAvailable(["postgres", "initdb"], "the migrations as SQL", () => {
  test("create the same schema when psql applies them, in two steps", async () => {
    const database = await createDatabase();
    for (const input of [
      buildMigrationSql("duesweep", 0, MIGRATION_FILES.slice(0, 1)),
      buildMigrationSql("duesweep", 1),
    ]) {
      const args = ["--no-psqlrc", "--set=ON_ERROR_STOP=1", database.url];
      const psql = spawnSync(findPostgresProgram("psql"), args, { input, encoding: "utf8" });
      expect(psql).toMatchObject({ status: 0, stderr: "" });
    }
    expect(await (await createApp({ database: database.url })).migrate()).toEqual([]);
    expect(await dumpSchema(database)).toBe(await dumpSchema((await createMigratedApp()).database));
  });
});
