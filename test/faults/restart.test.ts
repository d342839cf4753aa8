import { sql } from "drizzle-orm";
import { expect, test } from "vitest";
import { type Duesweep, job, recordJob } from "../../src/index.ts";
import { createApp, createLatch } from "../support/app.ts";
import { createDatabase, type TestDatabase } from "../support/database.ts";
import { collectEvents } from "../support/observe.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";

const YAML = "purge: { schedule: every hour, job: purge, sweep: { table: items, due: due_at } }";

/** Opens a transaction on `app.db`, and returns the function that commits it. */
async function beginTransaction(app: Duesweep): Promise<() => Promise<void>> {
  const [began, finish] = [createLatch(), createLatch()];
  const committed = app.db.transaction(async (tx) => {
    began.open();
    await finish.opened;
    await tx.execute(sql`select 1`);
  });
  committed.catch(() => {});
  await began.opened;
  return () => {
    finish.open();
    return committed;
  };
}

/** Stops `app` while the server refuses writes to `table`, which leaves its registration behind. */
async function stopUncleanly(app: Duesweep, database: TestDatabase, table: string, beforeStop = () => {}) {
  await database.query(`revoke delete on duesweep.${table} from current_user`);
  beforeStop();
  await app.stop();
  await database.query(`grant delete on duesweep.${table} to current_user`);
  const registrations = await database.query("select id, connection_name from duesweep.processes");
  expect(registrations).toHaveLength(1);
  return registrations[0] as { id: number; connection_name: string };
}

async function expireLease(database: TestDatabase, id: number): Promise<void> {
  await database.query("update duesweep.processes set heartbeat_at = '2000-01-01' where id = $1", [id]);
}

describeIfAvailable("postgres", "recovery after an unclean stop", () => {
  test.each(["live_jobs", "processes"])(
    "keeps the transactions of the restarted app, when %s could not be written",
    async (table) => {
      const database = await createDatabase();
      await database.query("create table items (id integer primary key, due_at timestamptz)");
      const [jobHandler, recordHandler] = [createLatch(), createLatch()];
      const work = job("work", () => jobHandler.opened);
      let recordAttempts = 0;
      const purge = recordJob("purge", "items", async (_, { tx }) => {
        recordAttempts++;
        await recordHandler.opened;
        await tx.execute(sql`delete from items`);
      });
      const app = await createApp({ database: database.url, jobs: [work, purge], yaml: YAML });
      const recoveries = collectEvents("process:recovered", app);
      await app.start({ gracePeriod: "100 ms" });
      // A first pass that is left claimed would block the triggered pass until the stale lease expires.
      const selectFinishedPass = "select from duesweep.finished_jobs where lane = 'run:purge'";
      await waitUntil(async () => (await database.query(selectFinishedPass))[0]);
      await app.enqueue(work);
      await waitUntil(
        async () =>
          (await database.query("select from duesweep.jobs where name = 'work' and state = 'running'"))[0],
      );
      const staleRegistration = await stopUncleanly(app, database, table, jobHandler.open);

      const staleSession = await database.connect();
      await staleSession.query(`set application_name = '${staleRegistration.connection_name}'; begin`);
      const commitEarlier = await beginTransaction(app);
      await app.start();
      const commitLater = await beginTransaction(app);
      await database.query("insert into items values (1, '2020-01-01')");
      await app.trigger("purge");
      await waitUntil(() => recordAttempts === 1);
      await expireLease(database, staleRegistration.id);
      await waitUntil(() => recoveries.length === 1);

      recordHandler.open();
      await Promise.all([commitEarlier(), commitLater()]);
      await expect.poll(() => database.query("select from items")).toEqual([]);
      expect(recordAttempts).toBe(1);
      await expect(staleSession.query("commit")).rejects.toThrow();
    },
  );

  test("keeps the transactions of an app that is used without a restart", async () => {
    const database = await createDatabase();
    const [app, other] = [
      await createApp({ database: database.url }),
      await createApp({ database: database.url }),
    ];
    await app.start();
    const staleRegistration = await stopUncleanly(app, database, "processes");
    const commit = await beginTransaction(app);
    const recoveries = collectEvents("process:recovered", other);
    await other.start();
    await expireLease(database, staleRegistration.id);
    await waitUntil(() => recoveries.length === 1);
    await commit();
  });

  test("keeps the transactions of a live process whose earlier registration has the same connection name", async () => {
    const database = await createDatabase();
    const app = await createApp({ database: database.url });
    const recoveries = collectEvents("process:recovered", app);
    await app.start();
    const commit = await beginTransaction(app);
    await database.query(`
      insert into duesweep.processes (host, pid, connection_name, heartbeat_at, lease, declaration)
      select host, pid, connection_name, '2000-01-01', lease, declaration from duesweep.processes`);
    await waitUntil(() => recoveries.length === 1);
    await commit();
  });
});
