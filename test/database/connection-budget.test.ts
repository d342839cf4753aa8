import { sql } from "drizzle-orm";
import { expect, onTestFinished, test, vi } from "vitest";
import { getInternals } from "../../src/app/internals.ts";
import { getProcessId } from "../../src/database/driver/pg-client.ts";
import { createDuesweep, job, recordJob } from "../../src/index.ts";
import { createApp, createLatch } from "../support/app.ts";
import { createDatabase } from "../support/database.ts";
import { createPgBouncer } from "../support/fixtures.ts";
import { queryOnce } from "../support/query.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { buildDueItemsSql, buildEntryYaml, ITEMS, range } from "../sweeps/fixture.ts";

const HANDLER_YAML = buildEntryYaml(ITEMS, "class: removeItem");

/** The test's own statements use the administrator's role, so that only the apps count against the limit. */
async function createLimitedDatabase(connectionLimit: number, rowCount = 0) {
  const database = await createDatabase();
  await queryOnce(database.url, `${buildDueItemsSql(rowCount)} create table holds (item_id integer)`);
  const admin = database.createPool({ connectionString: database.adminUrl });
  const setLimit = (limit: number) => admin.query(`alter role ${database.name} connection limit ${limit}`);
  const countRows = async (from: string) => (await admin.query(`select from ${from}`)).rowCount;
  const countConnections = () => countRows(`pg_stat_activity where usename = '${database.name}'`);
  await expect.poll(countConnections).toBe(0);
  await setLimit(connectionLimit);
  return { ...database, admin, setLimit, countRows, countConnections };
}

const listProblems = (app) => app.logs.filter(({ level }) => level === "warn" || level === "error");
const readUsage = async (app) =>
  (await app.status({ sweeps: [], timeLimit: "10 seconds" })).processes.map(({ connections }) => connections);

describeIfAvailable("postgres", "the connection budget", () => {
  test.for([3, 4, 6])("with a cap of %i, nested use of tx, db and enqueue needs no more", async (cap) => {
    const database = await createLimitedDatabase(cap, 30);
    let finishedCount = 0;
    const leaf = job("leaf", () => void finishedCount++);
    const nested = job("nested", (_, { db, enqueue }) =>
      db.transaction(async () => {
        await db.execute(sql`select 1`);
        await enqueue(leaf);
      }),
    );
    const removeItem = recordJob("removeItem", "items", async (item, { tx }) => {
      await app.db.transaction((inner) => inner.execute(sql`select 1`));
      await app.enqueue(nested);
      await tx.execute(sql`delete from items where id = ${item.id}`);
    });
    const where = "where: not exists (select from holds where item_id = items.id)";
    const app = await createApp({
      database: database.url,
      maxConnections: cap,
      jobs: [leaf, nested, removeItem],
      yaml: buildEntryYaml(`${ITEMS}, ${where}`, "class: removeItem"),
    });
    await app.start();
    await waitUntil(async () => (await app.status()) && finishedCount === 30, { timeout: 30_000 });
    await expect.poll(() => database.countRows("items")).toBe(0);
    expect(listProblems(app)).toEqual([]);
  });

  test("with a cap of 3, jobs, heartbeats and cancel go on while handlers hold both other connections", async () => {
    const database = await createLimitedDatabase(3, 1);
    const [entered, finish] = [createLatch(), createLatch()];
    const removeItem = recordJob("removeItem", "items", async (_, { tx }) => {
      await app.db.transaction(() => Promise.all([entered.open(), finish.opened]));
      await tx.execute(sql`delete from items`);
    });
    const quick = job("quick", () => {});
    const app = await createApp({
      database: database.url,
      maxConnections: 3,
      jobs: [removeItem, quick],
      yaml: HANDLER_YAML,
    });
    await app.start();
    await entered.opened;

    const { rows } = await database.admin.query("select now()::text");
    await app.enqueue(quick);
    const { id } = await app.enqueue(quick, undefined, { delay: "1 hour" });
    expect(await app.cancel({ ids: [id] })).toBe(1);
    await expect
      .poll(() => database.countRows("duesweep.jobs where name = 'quick' and outcome = 'succeeded'"))
      .toBe(1);
    await expect
      .poll(() => database.countRows(`duesweep.processes where heartbeat_at > '${rows[0].now}'`))
      .toBe(1);
    finish.open();
    await expect.poll(() => database.countRows("items")).toBe(0);
    expect(listProblems(app)).toEqual([]);
  });

  test("three default workers leave half of a role's limit to the application", async () => {
    const database = await createLimitedDatabase(20, 90);
    const removeItem = recordJob("removeItem", "items", (item, { tx }) =>
      tx.execute(sql`delete from items using pg_sleep(0.02) where id = ${item.id}`),
    );
    const apps = await Promise.all(
      range(1, 3).map(() => createApp({ database: database.url, jobs: [removeItem], yaml: HANDLER_YAML })),
    );
    await apps[0].pause({ entry: "tidy" });
    for (const app of apps) await app.start();
    await expect.poll(async () => (await readUsage(apps[0])).map((usage) => usage?.max)).toEqual([3, 3, 3]);
    await expect.poll(database.countConnections).toBeLessThanOrEqual(9);

    await Promise.all(range(1, 10).map(() => database.connect()));
    await apps[0].resume({ entry: "tidy" });
    await expect.poll(() => database.countRows("items"), { timeout: 30_000 }).toBe(0);
    expect(apps.flatMap(listProblems)).toEqual([]);

    await Promise.all([apps[1].stop(), apps[2].stop()]);
    await expect.poll(async () => (await readUsage(apps[0])).map((usage) => usage?.max)).toEqual([10]);
  });

  test.for([
    [{}, 14],
    [{ concurrency: 2 }, 6],
    [{ concurrency: 100 }, 25],
    [{ concurrency: 100, connections: 30 }, 34],
    [{ maxConnections: 7 }, 7],
  ])("start(%j) has a cap of %i", async ([options, cap]) => {
    const app = await createApp({ database: (await createDatabase()).url });
    await app.start(options);
    await expect.poll(() => readUsage(app)).toEqual([{ open: expect.any(Number), max: cap }]);
  });

  test("follows a limit on the database that is set while it runs", async () => {
    const database = await createLimitedDatabase(-1);
    const app = await createApp({ database: database.url });
    await app.start();
    await database.admin.query(`alter database ${database.name} connection limit 12`);
    await expect.poll(async () => (await readUsage(app))[0]?.max).toBe(6);
  });

  test("handlers that began before the cap shrank can still use db", async () => {
    const database = await createLimitedDatabase(-1, 6);
    const resume = createLatch();
    let startedCount = 0;
    const removeItem = recordJob("removeItem", "items", async (item, { tx }) => {
      startedCount++;
      await resume.opened;
      await app.db.execute(sql`select 1`);
      await tx.execute(sql`delete from items where id = ${item.id}`);
    });
    const app = await createApp({ database: database.url, jobs: [removeItem], yaml: HANDLER_YAML });
    await app.start();
    await waitUntil(() => startedCount === 6);
    await database.setLimit(12);
    await waitUntil(async () => (await readUsage(app))[0]?.max === 6);
    // Until the cap has shrunk, the new limit may refuse a connection.
    app.logs.length = 0;
    resume.open();
    await expect.poll(() => database.countRows("items")).toBe(0);
    expect(listProblems(app)).toEqual([]);
  });

  test("a process that only enqueues opens at most 2", async () => {
    const database = await createLimitedDatabase(2);
    const work = job("work", (_: number) => {});
    const app = await createApp({ database: database.url, jobs: [work] });
    await Promise.all(
      range(1, 20).flatMap((value) => [app.enqueue(work, value), app.enqueueMany(work, range(1, 50))]),
    );
    expect(await database.countRows("duesweep.jobs")).toBe(20 * 51);
    expect(app.logs).toEqual([]);
  });

  test("a refused connection shrinks the budget and costs no attempt", async () => {
    const database = await createLimitedDatabase(5, 40);
    const pause = sql`select pg_sleep(0.02)`;
    const removeItem = recordJob("removeItem", "items", async (item, { tx }) => {
      await app.db.execute(pause);
      await tx.execute(sql`delete from items where id = ${item.id}`);
    });
    const query = job("query", (_: number, { db }) => db.execute(pause));
    const app = await createApp({
      database: database.url,
      maxConnections: 30,
      jobs: [removeItem, query],
      yaml: HANDLER_YAML,
    });
    await app.enqueueMany(query, range(1, 40));
    await app.start();
    const succeededOnce =
      "duesweep.jobs where name in ('query', 'removeItem') and outcome = 'succeeded' and attempts = 1";
    await expect.poll(() => database.countRows(succeededOnce), { timeout: 30_000 }).toBe(80);
    expect(new Set(listProblems(app).map(({ message }) => message))).toEqual(
      new Set([expect.stringMatching(/^A connection was refused, .* too many connections for role/)]),
    );
    await expect.poll(async () => (await readUsage(app))[0]?.max).toBeLessThan(10);
  });

  test("heartbeats and jobs continue if the heartbeat's connection is lost and every new one is refused", async () => {
    const database = await createLimitedDatabase(-1);
    const quick = job("quick", () => {});
    const app = await createApp({ database: database.url, jobs: [quick] });
    await app.start();
    const { notifier, queueDatabase } = getInternals(app).appContext;
    await waitUntil(() => notifier.isListening);
    const connection = await queueDatabase.heartbeatPool.acquire();
    const heartbeatPid = getProcessId(connection.client);
    connection.release();
    await database.setLimit(0);
    await database.admin.query("select pg_terminate_backend($1)", [heartbeatPid]);
    await waitUntil(() => listProblems(app).some(({ message }) => message.includes("refused")));

    const { rows } = await database.admin.query("select now()::text");
    await expect
      .poll(() => database.countRows(`duesweep.processes where heartbeat_at > '${rows[0].now}'`))
      .toBe(1);
    await app.enqueue(quick);
    await expect
      .poll(() => database.countRows("duesweep.jobs where outcome = 'succeeded' and name = 'quick'"))
      .toBe(1);
    await database.setLimit(-1);
  });

  test("with a cap of 3, sweeps continue while statements through db wait for a lock", async () => {
    const database = await createLimitedDatabase(3, 5);
    const app = await createApp({ database: database.url, maxConnections: 3, yaml: buildEntryYaml(ITEMS) });
    await app.migrate();
    const migration = await database.admin.connect();
    await migration.query("begin; lock table holds");
    const queryPromise = Promise.all(range(1, 3).map(() => app.db.execute(sql`select from holds`)));
    await app.start();
    await app.trigger("tidy");
    await expect.poll(() => database.countRows("items")).toBe(0);
    await migration.query("commit").finally(() => migration.release());
    await queryPromise;
  });

  test("at the cap, db waits for its own connection unless another has been idle for seconds", async () => {
    const database = await createLimitedDatabase(5);
    const app = await createApp({ database: database.url, maxConnections: 5 });
    const { monitoringPool, workerPool } = getInternals(app).appContext.appDatabase;
    let nowMs = performance.now();
    const clock = vi.spyOn(performance, "now").mockImplementation(() => nowMs);
    onTestFinished(() => clock.mockRestore());
    const readPid = async () => (await app.db.execute(sql`select pg_backend_pid() as pid`)).rows[0]?.pid;
    const pid = await readPid();
    const connections = await Promise.all(
      [monitoringPool, workerPool, workerPool].map((pool) => pool.acquire()),
    );
    for (const connection of connections) connection.release();
    expect(await database.countConnections()).toBe(4);

    nowMs += 1000;
    expect(await Promise.all([readPid(), readPid()])).toEqual([pid, pid]);
    const openPids = connections.map(({ client }) => getProcessId(client));
    const countInternal = () => database.countRows(`pg_stat_activity where pid in (${openPids})`);
    expect(await countInternal()).toBe(3);

    nowMs += 1500;
    await Promise.all([readPid(), readPid()]);
    await expect.poll(countInternal).toBe(2);
  });

  test.for([4, 7])("with a cap of %i, a handler can use db inside db.transaction", async (cap) => {
    const database = await createLimitedDatabase(cap, 12);
    const removeItem = recordJob("removeItem", "items", async (item, { tx }) => {
      await app.db.transaction(() => app.db.execute(sql`select 1`));
      await tx.execute(sql`delete from items where id = ${item.id}`);
    });
    const app = await createApp({
      database: database.url,
      maxConnections: cap,
      jobs: [removeItem],
      yaml: HANDLER_YAML,
    });
    await app.start();
    await expect.poll(() => database.countRows("items")).toBe(0);
    expect(listProblems(app)).toEqual([]);
  });

  test("a wait for a connection of db counts toward a timeout only while the handler holds one", async () => {
    const database = await createLimitedDatabase(-1);
    const [entered, finish] = [createLatch(), createLatch()];
    const options = { timeout: "1 second", attempts: 1 };
    const waiter = job("waiter", (_, { db }) => db.transaction(async () => {}), options);
    const holder = job(
      "holder",
      (_, { db }) => Promise.all(range(1, 2).map(() => db.execute(sql`select pg_sleep(3)`))),
      options,
    );
    const app = await createApp({ database: database.url, maxConnections: 4, jobs: [waiter, holder] });
    await app.start();
    const transaction = app.db.transaction(() => Promise.all([entered.open(), finish.opened]));
    await entered.opened;
    await app.enqueue(waiter);
    await expect.poll(() => database.countRows("duesweep.jobs where state = 'running'")).toBe(1);
    await app.enqueue(holder);
    await expect
      .poll(() => database.countRows("duesweep.jobs where name = 'holder' and error ~ 'timed out'"))
      .toBe(1);

    finish.open();
    await transaction;
    await expect
      .poll(() => database.countRows("duesweep.jobs where name = 'waiter' and outcome = 'succeeded'"))
      .toBe(1);
  });

  test("a process that is not started reports a lasting refusal", async () => {
    const database = await createLimitedDatabase(0);
    const app = await createApp({ database: database.url });
    await expect(app.migrate()).rejects.toThrow(/Cannot connect .* too many connections for role/);
  });

  test.for([2, 3.5, "5", 10_001])("rejects maxConnections: %j", (maxConnections) => {
    expect(() => createDuesweep({ database: "postgres://127.0.0.1:1/unused", maxConnections })).toThrow(
      /"maxConnections" must be an integer from 3 to 10,?000/,
    );
  });
});

describeIfAvailable("pgbouncer", "the connection budget behind a pooler", () => {
  test.for([3, 5])("with a cap of %i, a rule that reads other rows needs no more", async (cap) => {
    const database = await createLimitedDatabase(-1, 20);
    const pooler = await createPgBouncer(database.url, { max_client_conn: cap + 1 });
    const removeItem = recordJob("removeItem", "items", async (item, { tx }) => {
      await app.db.execute(sql`select 1`);
      await tx.execute(sql`delete from items where id = ${item.id}`);
    });
    const app = await createApp({
      database: pooler.url,
      maxConnections: cap,
      jobs: [removeItem],
      yaml: buildEntryYaml(
        `${ITEMS}, where: not exists (select from holds where item_id = items.id)`,
        "class: removeItem",
      ),
    });
    await app.run();
    expect(await database.countRows("items")).toBe(0);
    expect(listProblems(app)).toEqual([]);
  });
});
