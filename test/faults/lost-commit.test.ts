import type { Duplex } from "node:stream";
import { sql } from "drizzle-orm";
import type pg from "pg";
import { expect, test } from "vitest";
import { getProcessId } from "../../src/database/driver/pg-client.ts";
import { recordJob } from "../../src/index.ts";
import { createApp } from "../support/app.ts";
import { createDatabase } from "../support/database.ts";
import { createCluster } from "../support/fixtures.ts";
import { collectEvents } from "../support/observe.ts";
import { queryOnce } from "../support/query.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { buildDueItemsSql, buildEntryYaml, ITEMS } from "../sweeps/fixture.ts";

describeIfAvailable(
  "initdb",
  "a restart that preserves unlogged tables, as a failover on Aurora does",
  () => {
    test("does not let a lost commit be reported as done", async () => {
      // With this delay, an asynchronous commit is still in the WAL buffers when the server crashes.
      const cluster = await createCluster({ wal_writer_delay: "10s", autovacuum: "off" });
      const database = await createDatabase(cluster);
      const countItems = async (): Promise<number> =>
        (await queryOnce(database.url, "select from items")).length;
      await queryOnce(database.url, buildDueItemsSql(1));
      const pool = database.createPool();
      const clients: pg.PoolClient[] = [];
      pool.on("connect", (client) => clients.push(client));

      let pausedSocket: Duplex | undefined;
      const work = recordJob("work", "items", async (_, { tx }) => {
        const { rows } = await tx.execute(sql`delete from items returning pg_backend_pid() as pid`);
        if (pausedSocket) return;
        await waitUntil(() => passes.length > 0);
        // The reply to the commit is read only after the restart.
        pausedSocket = clients
          .find((client) => getProcessId(client) === rows[0]?.pid)
          ?.connection.stream.pause();
      });
      const queueDatabase = (await createDatabase()).url;
      const yaml = buildEntryYaml(ITEMS, "job: work", "0 3 29 2 *");
      const sweeper = await createApp({
        database: pool,
        queueDatabase,
        yaml,
        jobs: [work],
        lease: "5 minutes",
      });
      const passes = collectEvents("pass:finished", sweeper);
      const finished = collectEvents("job:finished", sweeper);
      await sweeper.migrate();
      await queryOnce(database.url, "alter table duesweep.server_run set logged");
      await sweeper.start();
      await sweeper.trigger("tidy");

      await waitUntil(async () => (await countItems()) === 0);
      await cluster.restart();
      pausedSocket?.resume();
      await waitUntil(() => finished.some(({ job }) => job.name === "work"));
      expect(await countItems()).toBe(0);
    });
  },
);
