// Each driver's transaction decides whether its job exists, inside a web server's process.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { drizzle as drizzleNodePostgres } from "drizzle-orm/node-postgres";
import { drizzle as drizzlePostgresJs } from "drizzle-orm/postgres-js";
import { createDuesweep, job } from "duesweep";
import { dashboard } from "duesweep/dashboard";
import { Kysely, PostgresDialect } from "kysely";
import pg from "pg";
import postgres from "postgres";

const pool = new pg.Pool({ connectionString: process.env.DATABASE_URL });
const client = postgres(process.env.DATABASE_URL);
const [nodePostgresDb, postgresJsDb] = [drizzleNodePostgres(pool), drizzlePostgresJs(client)];
const kysely = new Kysely({ dialect: new PostgresDialect({ pool }) });

async function runInPgTransaction(callback) {
  const connection = await pool.connect();
  try {
    await connection.query("begin");
    await callback(connection);
    await connection.query("commit");
  } catch (error) {
    await connection.query("rollback");
    throw error;
  } finally {
    connection.release();
  }
}

const DRIVERS = {
  drizzle_pg: [nodePostgresDb, (callback) => nodePostgresDb.transaction(callback)],
  drizzle_postgres_js: [postgresJsDb, (callback) => postgresJsDb.transaction(callback)],
  plain_pg: [pool, runInPgTransaction],
  kysely: [pool, (callback) => kysely.transaction().execute(callback)],
};

for (const [schema, [database, runInTransaction]] of Object.entries(DRIVERS)) {
  const executedPaths = [];
  const note = job("note", (path) => void executedPaths.push(path));
  const app = createDuesweep({ database, schema, recurring: false, jobs: [note] });
  const adminDashboard = dashboard(app, { authorize: () => true });
  const server = createServer(async (request, response) => {
    if (request.url === "/admin") return adminDashboard.listener(request, response);
    await runInTransaction(async (tx) => {
      await app.enqueue(note, request.url, { tx });
      if (request.url === "/rollback") throw new Error("rollback");
    }).catch((error) => assert.equal(error.message, "rollback"));
    response.end();
  });
  await app.start();
  await once(server.listen(0, "127.0.0.1"), "listening");

  for (const path of ["/rollback", "/commit", "/admin"]) {
    const response = await fetch(`http://127.0.0.1:${server.address().port}${path}`);
    assert.equal(response.status, 200, await response.text());
  }
  await app.run();
  assert.deepEqual(executedPaths, ["/commit"], schema);
  server.close();
  await app.stop();
}
await Promise.all([pool.end(), client.end()]);
