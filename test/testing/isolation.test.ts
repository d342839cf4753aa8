import { symlink } from "node:fs/promises";
import { join } from "node:path";
import { sql } from "drizzle-orm";
import { drizzle } from "drizzle-orm/postgres-js";
import postgres from "postgres";
import { expect, onTestFinished, test } from "vitest";
import { embedded, job } from "../../src/index.ts";
import { testApp } from "../../src/testing/index.ts";
import { createApp } from "../support/app.ts";
import { createDatabase } from "../support/database.ts";
import { createPgBouncer, createProxy, createTempDirectory } from "../support/fixtures.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { openTestApp, setUpOnServer } from "./fixture.ts";

const SAME_DATABASE_MESSAGE = "the app's own database";
const ping = job("ping", () => {});

test("the app's own directory is rejected, also through a symlink", async () => {
  const directory = await createTempDirectory();
  await symlink(directory, join(directory, "link"));
  const app = await createApp({ database: embedded(directory) });
  await expect(testApp(app, { database: embedded(join(directory, "link")) })).rejects.toThrow(
    SAME_DATABASE_MESSAGE,
  );
});

describeIfAvailable("postgres", "a test app", () => {
  test("rejects the app's databases at any address, and writes nothing there", async () => {
    const [appDatabase, queue] = [await createDatabase(), await createDatabase()];
    const app = await createApp({ database: appDatabase.url, queueDatabase: queue.url });
    const urls = [
      appDatabase.url,
      appDatabase.adminUrl,
      (await createProxy(appDatabase.url)).url,
      queue.adminUrl,
    ];
    for (const database of [...urls, appDatabase.createPool()]) {
      await expect(testApp(app, { database })).rejects.toThrow(SAME_DATABASE_MESSAGE);
    }
    expect(await appDatabase.query("select from pg_namespace where nspname = 'duesweep'")).toEqual([]);
  });

  test("rejects a database of the same name when the app's own is unreachable", async () => {
    const { url } = await createDatabase();
    const app = await createApp({ database: Object.assign(new URL(url), { username: "nobody" }).href });
    await expect(testApp(app, { database: url })).rejects.toThrow("cannot tell whether");
  });

  test("rejects a running app, and a database on which another is running", async () => {
    const [appDatabase, other] = [await createDatabase(), await createDatabase()];
    const running = await createApp({ database: other.url });
    await running.start();
    await expect(testApp(running)).rejects.toThrow("an app that is running");
    const app = await createApp({ database: appDatabase.url });
    await expect(testApp(app, { database: other.url })).rejects.toThrow("on which duesweep is running");
  });

  test("receives calls on the real app until it is closed, and rejects a transaction on the real database", async () => {
    const [appDatabase, queue, testDatabase] = [
      await createDatabase(),
      await createDatabase(),
      await createDatabase(),
    ];
    const app = await createApp({ database: appDatabase.url, queueDatabase: queue.url, jobs: [ping] });
    const { enqueue } = app;
    const getDatabaseName = async () =>
      (await app.db.execute(sql`select current_database() as name`)).rows[0]?.name;
    const t = await openTestApp(app, { database: testDatabase.url });

    await enqueue(ping);
    await app.db.transaction((tx) => enqueue(ping, undefined, { tx }));
    await expect(enqueue(ping, undefined, { tx: await appDatabase.connect() })).rejects.toThrow(
      "not the test app's",
    );
    await t.assertEnqueued(ping, { count: 2 });
    expect(await getDatabaseName()).toBe(testDatabase.name);
    for (const { query } of [appDatabase, queue]) {
      expect(await query("select from pg_namespace where nspname = 'duesweep'")).toEqual([]);
    }
    await t.close();
    expect(await getDatabaseName()).toBe(appDatabase.name);
  });

  test("is isolated from another that is open concurrently", async () => {
    const relay = job("relay", () => app.enqueue(ping));
    const { app, t } = await setUpOnServer({ jobs: [relay, ping] });
    const other = await openTestApp(app, { database: (await createDatabase()).url });
    await expect(app.enqueue(ping)).rejects.toThrow("2 of its test apps are open");
    await t.enqueue(relay);
    await Promise.all([t.drain(), other.drain()]);
    expect([t.performed().length, other.performed().length]).toEqual([2, 0]);
    await other.enqueue(relay);
    await other.app.run();
    expect([t.performed().length, other.performed().length]).toEqual([2, 2]);
  });

  test("blocks a handler from the real database behind postgres-js", async () => {
    const appDatabase = await createDatabase();
    await appDatabase.query("create table notes as select 1 as id");
    const client = postgres(appDatabase.url);
    onTestFinished(() => client.end());
    const db = drizzle(client);
    const wipe = job("wipe", () => db.execute("delete from notes"));
    const { t } = await setUpOnServer({ database: db, jobs: [wipe] });
    await t.enqueue(wipe, undefined, { delay: "1 day" });
    await t.travel("1 day");
    await expect(t.drain()).rejects.toThrow("leads to real rows");
    await expect(async () => db.transaction((tx) => tx.execute("delete from notes"))).rejects.toThrow(
      "real rows",
    );
    await t.close();
    expect(await db.execute("select id from notes")).toHaveLength(1);
  });

  test("sets the clock offset on its own connections only, and leaves none open", async () => {
    const testDatabase = await createDatabase();
    const pool = testDatabase.createPool({ max: 1 });
    const t = await openTestApp(await createApp({ database: embedded() }), { database: pool });
    await t.travel("1 day");
    await t.drain();
    const readOffsetSql =
      "select current_setting('duesweep.travelled', true) as clock_offset, pg_sleep(0.01)";
    const offsets = await Promise.all(
      [1, 2, 3].map(async () => (await t.db.execute(readOffsetSql)).rows[0]?.clock_offset),
    );
    expect(offsets).toEqual(Array(3).fill("86400.000000 seconds"));
    expect((await pool.query(readOffsetSql)).rows[0].clock_offset).toBeNull();
    await t.close();
    const otherConnectionsSql =
      "select from pg_stat_activity where datname = current_database() and pid <> pg_backend_pid()";
    await expect.poll(async () => (await pool.query(otherConnectionsSql)).rowCount).toBe(0);
  });
});

describeIfAvailable(["postgres", "pgbouncer"], "a test app and a pooler", () => {
  test("rejects a pooled test database, and recognizes the app's database behind one", async () => {
    const { url } = await createDatabase();
    const pooled = (await createPgBouncer(url)).url;
    await expect(testApp(await createApp({ database: embedded() }), { database: pooled })).rejects.toThrow(
      "pooler",
    );
    await expect(testApp(await createApp({ database: pooled }), { database: url })).rejects.toThrow(
      SAME_DATABASE_MESSAGE,
    );
  });
});
