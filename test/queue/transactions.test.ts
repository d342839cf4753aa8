import { drizzle as drizzleNodePostgres } from "drizzle-orm/node-postgres";
import { drizzle as drizzlePostgresJs } from "drizzle-orm/postgres-js";
import { Kysely, PostgresDialect } from "kysely";
import postgres from "postgres";
import { expect, onTestFinished, test } from "vitest";
import { job } from "../../src/index.ts";
import type { TestDatabase } from "../support/database.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { createQueue } from "./fixture.ts";

function closeAfterTest(client) {
  onTestFinished(() => client.end());
  return client;
}

const TRANSACTION_RUNNERS = {
  "Drizzle on node-postgres": (database: TestDatabase, callback) =>
    drizzleNodePostgres(database.createPool()).transaction(callback),
  "Drizzle on postgres-js": (database: TestDatabase, callback) =>
    drizzlePostgresJs(closeAfterTest(postgres(database.url))).transaction(callback),
  Kysely: (database: TestDatabase, callback) =>
    new Kysely({ dialect: new PostgresDialect({ pool: database.createPool() }) })
      .transaction()
      .execute(callback),
  "a pg client": async (database: TestDatabase, callback) => {
    const client = await database.createPool().connect();
    try {
      await client.query("begin");
      await callback(client);
      await client.query("commit");
    } finally {
      client.release(true);
    }
  },
};

describeIfAvailable("postgres", "enqueuing in a transaction", () => {
  test.each(Object.entries(TRANSACTION_RUNNERS))(
    "of %s takes effect only if it commits",
    async (_, runInTransaction) => {
      const received = [];
      const note = job("note", (args) => received.push(args));
      const { app, database, listJobs } = await createQueue([note]);
      const specialArgs = { when: new Date(5), text: `it's "$1" \\ ? é` };
      const results = [];
      const enqueueAll = async (tx) => {
        results.push(
          await app.enqueue(note, specialArgs, { tx, at: new Date(0), priority: -1, expiresIn: "999 years" }),
        );
        results.push(...(await app.enqueueMany(note, ["a", "a"], { tx, unique: (key) => key })));
        expect(await listJobs()).toEqual([]);
      };

      const rolledBack = runInTransaction(database, (tx) =>
        enqueueAll(tx).then(() => Promise.reject(new Error("Undo."))),
      );
      await expect(rolledBack).rejects.toThrow("Undo.");
      results.length = 0;
      await runInTransaction(database, enqueueAll);

      const [first, second] = await listJobs();
      expect(results).toEqual([
        { id: first.id, isNew: true },
        { id: second.id, isNew: true },
        { id: null, isNew: false },
      ]);
      await app.run();
      expect(received.toSorted()).toEqual([specialArgs, "a"]);
    },
  );

  test("rejects a pool, and invalid arguments leave the transaction usable", async () => {
    const note = job("note", (_) => {});
    const { app, database, beginTransaction, listStates } = await createQueue([note]);
    await expect(app.enqueue(note, 1, { tx: database.createPool() })).rejects.toThrow("not its pool");

    const tx = await beginTransaction();
    await expect(app.enqueue(note, new Map(), { tx })).rejects.toThrow("a Map");
    await app.enqueue(note, "\0", { tx });
    await tx.query("commit");
    expect(await listStates()).toEqual(["ready"]);
  });
});
