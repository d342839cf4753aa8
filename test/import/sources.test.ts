import { Readable } from "node:stream";
import { expect, test } from "vitest";
import { createJsonLinesSource } from "../../src/import/json-lines.ts";
import { createDatabase } from "../support/database.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { COLUMN_OPTIONS, createImportFixture } from "./fixture.ts";

const AT = "2100-01-01T00:00:00.000Z";
const SECONDS = Date.parse(AT) / 1000;
const createActiveJob = (...args: unknown[]) => ({ job_class: "BurnJob", job_id: "f3", arguments: args });
const createGlobalId = (path: string) => ({ _aj_globalid: `gid://shop/${path}` });

async function parseChunks(...chunks: Uint8Array[]) {
  const jobs = [];
  for await (const page of createJsonLinesSource(Readable.from(chunks)))
    jobs.push(...page.map((row) => row.parse()));
  return jobs;
}

test("parses the Sidekiq, Resque and plain formats across any chunk boundary", async () => {
  const keywords = {
    why: { _aj_serialized: "ActiveJob::Serializers::SymbolSerializer", value: "spam" },
    _aj_ruby2_keywords: ["why"],
  };
  const lines = [
    { class: "Burn", jid: "b4", args: [1, "é"], created_at: 1700000000123, at: SECONDS },
    {
      class: "Sidekiq::ActiveJob::Wrapper",
      jid: "d7",
      args: [createActiveJob(createGlobalId("Message/5"), keywords)],
      at: SECONDS,
    },
    { class: "Burn", queue: "default", args: [2], at: SECONDS },
    { name: "burn", id: 7, args: { note: "12345678901234567890" }, at: "2100-01-01T09:00:00+09:00" },
  ];
  const bytes = Buffer.from(`\ufeff${lines.map((line) => JSON.stringify(line)).join("\r\n")}`);
  const runAt = new Date(AT);
  expect(await parseChunks(...Array.from(bytes, (byte) => Uint8Array.of(byte)))).toEqual([
    { name: "Burn", id: "b4", args: [1, "é"], runAt },
    { name: "BurnJob", id: "f3", args: ["gid://shop/Message/5", { why: "spam" }], runAt },
    { name: "Burn", id: undefined, args: [2], runAt },
    { name: "burn", id: "7", args: { note: "12345678901234567890" }, runAt },
  ]);
});

test.each(["2100-01-01 00:00:00+00", "2099-12-31 19:00:00 -0500", SECONDS - 0.0005])(
  "parses the run time %s",
  async (at) => {
    expect(await parseChunks(Buffer.from(JSON.stringify({ name: "burn", at })))).toMatchObject([
      { runAt: new Date(AT) },
    ]);
  },
);

test("rejects invalid UTF-8 and a line over the length limit", async () => {
  await expect(parseChunks(Buffer.from('"é"', "latin1"))).rejects.toThrow("not UTF-8");
  await expect(parseChunks(Buffer.alloc(5 * 1024 * 1024, "x"))).rejects.toThrow(
    "Line 1 is longer than 4 MiB",
  );
});

describeIfAvailable("postgres", "another queue's tables", () => {
  test("pg-boss: pending and retrying jobs, with and without dependencies", async () => {
    const { database, runImport, getDueDates } = await createImportFixture();
    await expect(runImport("pg-boss", COLUMN_OPTIONS)).rejects.toThrow(
      'tables of pg-boss in the schema "pgboss"',
    );
    await database.query(`
      create schema pgboss;
      create type pgboss.job_state as enum ('created', 'retry', 'active', 'completed', 'cancelled', 'failed');
      create table pgboss.job (
        id uuid default gen_random_uuid(), name text, data jsonb, state pgboss.job_state, start_after timestamptz);
      insert into pgboss.job (name, data, state, start_after)
      select 'burn', json_build_object('id', n), state, '${AT}'
      from unnest(enum_range(null::pgboss.job_state)) with ordinality states (state, n)`);
    await runImport("pg-boss", { ...COLUMN_OPTIONS, apply: true });
    expect(await getDueDates()).toEqual({ 1: AT, 2: AT });
    await database.query(
      "alter table pgboss.job add blocked boolean; update pgboss.job set blocked = state = 'retry'",
    );
    expect((await runImport("pg-boss", COLUMN_OPTIONS)).problems).toEqual([
      expect.stringContaining("waits for other jobs"),
    ]);
  });

  test("graphile-worker: over several pages, from another database and schema", async () => {
    const { runImport, getDueDates } = await createImportFixture();
    const sourceDatabase = await createDatabase();
    await sourceDatabase.query(`
      create schema gw;
      create table gw._private_tasks as select 1 as id, 'burn' as identifier;
      create table gw._private_jobs as
      select n::bigint as id, 1 as task_id, json_build_object('id', n - 2490) as payload, '${AT}'::timestamptz as run_at,
        case when n = 2491 then 25 else 1 end as attempts, 25 as max_attempts,
        case when n = 2492 then now() end as locked_at
      from generate_series(1, 2493) n`);
    const report = await runImport("graphile-worker", {
      ...COLUMN_OPTIONS,
      from: sourceDatabase.url,
      schema: "gw",
      apply: true,
    });
    expect([report.read, await getDueDates()]).toEqual([2491, { 3: AT }]);
    expect(await sourceDatabase.query("select from gw._private_jobs")).toHaveLength(2493);
  });

  test("Solid Queue: times in UTC, and only the GlobalIDs of the table's model", async () => {
    const { database, runImport, getDueDates } = await createImportFixture();
    await database.query(`
      alter database ${database.name} set timezone = 'America/New_York';
      create table solid_queue_jobs (
        id bigserial, class_name varchar default 'BurnJob', arguments text,
        scheduled_at timestamp default '2100-01-01', finished_at timestamp, created_at timestamp);
      create table solid_queue_claimed_executions as select 2::bigint as job_id;
      create table solid_queue_failed_executions as select 3::bigint as job_id`);
    for (const path of ["Message/1?tenant=7", "Message/2", "Message/3", "Message/4", "Comment/5"]) {
      await database.query("insert into solid_queue_jobs (arguments) values ($1)", [
        createActiveJob(createGlobalId(path)),
      ]);
    }
    await database.query("update solid_queue_jobs set finished_at = now() where id = 4");
    const options = { ...COLUMN_OPTIONS, job: "BurnJob", key: ["0"], apply: true };
    await expect(runImport("solid-queue", options)).rejects.toThrow("--model Message");
    expect(await runImport("solid-queue", { ...options, model: "Message" })).toMatchObject({
      others: { "BurnJob for another model": 1 },
    });
    expect(await getDueDates()).toEqual({ 1: AT });
  });
});
