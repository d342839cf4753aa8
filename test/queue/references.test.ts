import { bigint, pgTable, primaryKey, text } from "drizzle-orm/pg-core";
import { expect, test } from "vitest";
import { job } from "../../src/index.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { createQueue } from "./fixture.ts";

const users = pgTable(
  "users",
  { region: text(), id: bigint({ mode: "bigint" }), team: text("team_name") },
  (table) => [primaryKey({ columns: [table.region, table.id] })],
);
const ID = 2n ** 53n + 1n;

async function createUserQueue(options, handler) {
  const greet = job("greet", handler, { records: { user: users }, ...options });
  const queue = await createQueue([greet]);
  await queue.database.query(`
    create table users (region text, id bigint, team_name text, primary key (region, id));
    insert into users values ('eu', ${ID}, 'red'), ('us', ${ID}, 'blue')`);
  return { ...queue, greet, records: await queue.app.db.select().from(users).orderBy(users.region) };
}

describeIfAvailable("postgres", "a record passed by reference", () => {
  test("is stored as its key and reloaded, and its job is discarded if it was deleted", async () => {
    const received = [];
    const { app, database, listJobs, greet, records } = await createUserQueue({}, (args) =>
      received.push(args),
    );
    await app.enqueueMany(
      greet,
      records.map((user) => ({ user, note: "hello" })),
    );
    await expect(app.enqueue(greet, { user: { region: "eu" } })).rejects.toThrow("args.user.id");
    await database.query("update users set team_name = 'green'; delete from users where region = 'us'");
    await app.run();

    expect(received).toEqual([{ user: { region: "eu", id: ID, team: "green" }, note: "hello" }]);
    const [succeededJob, discardedJob] = await listJobs();
    expect(succeededJob.args).toEqual({ user: { region: "eu", id: { $bigint: String(ID) } }, note: "hello" });
    expect(discardedJob).toMatchObject({
      outcome: "discarded",
      error: "The record in args.user no longer exists.",
    });
  });

  test("fails its job if the stored arguments lack the key", async () => {
    const { app, database, listJobs } = await createUserQueue({}, () => {});
    await database.query(`select duesweep.enqueue('greet', '{"user": 7}')`);
    await app.run();
    expect(await listJobs()).toMatchObject([
      { state: "failed", error: expect.stringContaining("needs args.user.region") },
    ]);
  });

  test("has all its columns when a limit's key is computed", async () => {
    const rate = { limit: "1 per hour", key: ({ user }) => `team ${user.team}` };
    const { app, listStates, greet, records } = await createUserQueue({ rate }, () => {});
    await app.enqueueMany(
      greet,
      [...records, records[0]].map((user) => ({ user })),
    );
    await app.run();
    expect(await listStates()).toEqual(["succeeded", "succeeded", "blocked"]);
  });
});
