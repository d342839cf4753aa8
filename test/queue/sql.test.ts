import { expect, test } from "vitest";
import { job } from "../../src/index.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { createQueue } from "./fixture.ts";

describeIfAvailable("postgres", "duesweep.enqueue in SQL", () => {
  test("enqueues from a trigger, with the row's transaction", async () => {
    const received = [];
    const welcome = job("welcome", (args) => received.push(args));
    const { app, database, beginTransaction } = await createQueue([welcome]);
    await database.query(`
      create table users (id bigint);
      create function welcome() returns trigger language plpgsql as $$ begin
        perform duesweep.enqueue('welcome', jsonb_build_object('id', jsonb_build_object('$bigint', new.id::text)));
        return null;
      end $$;
      create trigger welcome after insert on users for each row execute function welcome();
      insert into users values (9007199254740993)`);
    await (await beginTransaction()).query("insert into users values (2); rollback");
    await app.run();
    expect(received).toEqual([{ id: 9_007_199_254_740_993n }]);
  });

  test("passes an integer that a double would round as a string", async () => {
    const received = [];
    const erase = job("erase", (args) => received.push(args));
    const { app, database } = await createQueue([erase]);
    await database.query(`
      select duesweep.enqueue('erase', jsonb_build_object(
        'id', 9007199254740993, 'nested', array[-9223372036854775807], 'safe', 9007199254740991,
        'power', 1e21, 'fraction', 0.12345678901234567890123))`);
    await app.run();
    expect(received).toEqual([
      {
        id: "9007199254740993",
        nested: ["-9223372036854775807"],
        safe: Number.MAX_SAFE_INTEGER,
        power: 1e21,
        fraction: 0.12345678901234568,
      },
    ]);
  });

  test("takes a queue, a priority, a time, and the same unique keys as enqueue()", async () => {
    const sync = job('sy"nc é', () => {});
    const { app, database, listJobs } = await createQueue([sync]);
    const call = `select duesweep.enqueue($1, queue => 'slow', priority => 3, run_at => '2999-01-01Z', unique_key => 'k') as id`;
    const [{ id }] = await database.query(call, [sync.name]);
    expect(await database.query(call, [sync.name])).toEqual([{ id: null }]);
    expect(await app.enqueue(sync, undefined, { unique: "k" })).toEqual({ id: null, isNew: false });
    expect(await listJobs()).toMatchObject([
      { id, queue: "slow", priority: 3, state: "scheduled", args: null },
    ]);
  });

  test("rejects invalid parameters, and unreadable arguments fail only their job", async () => {
    const sync = job("sync", () => {}, { attempts: 1 });
    const { app, database, listStates } = await createQueue([sync]);
    const enqueue = (parameters) => database.query(`select duesweep.enqueue(${parameters})`);
    await expect(enqueue("null")).rejects.toThrow("1 to 200 characters");
    await expect(enqueue("'sync', to_jsonb(repeat('x', 1048576))")).rejects.toThrow("larger than 1 MiB");
    await expect(enqueue("'sync', unique_key => repeat('x', 501)")).rejects.toThrow("1 to 500 characters");
    await expect(enqueue("'sync', run_at => 'infinity'")).rejects.toThrow("must be a finite time");

    await enqueue(`'sync', '{"$bigint": "many"}'`);
    await enqueue("'sync', null, priority => null");
    await app.run();
    expect(await listStates()).toEqual(["failed", "succeeded"]);
  });
});
