import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { sql } from "drizzle-orm";
import { embedded, job, recordJob } from "../../src/index.ts";
import { createApp } from "../support/app.ts";
import { concurrentTest as test } from "../support/concurrent.ts";
import { createTempDirectory, spawnNode } from "../support/fixtures.ts";
import { buildTrashRule } from "../support/mailbox.ts";

const FIXTURE_PATH = join(import.meta.dirname, "embedded.fixture.js");

test("a directory is locked by one process, and keeps its data after a kill and after an exit without stop()", async ({
  expect,
}) => {
  const temporaryDirectory = await createTempDirectory();
  const [directory, recurring] = [
    join(temporaryDirectory, "not", "yet", "there"),
    join(temporaryDirectory, "recurring.yml"),
  ];
  await writeFile(recurring, buildTrashRule());
  const first = spawnNode([FIXTURE_PATH, directory, recurring, "keep-alive"]);
  await first.waitForLine("jobs: 1", 45_000);
  const app = await createApp({ database: embedded(directory), jobs: [job("work", () => {})] });
  await expect(app.run()).rejects.toThrow(
    `The embedded database in ${directory} is open in another process.`,
  );

  await first.stop();
  expect(await spawnNode([FIXTURE_PATH, directory, recurring]).exited).toMatchObject({
    code: 0,
    stdout: "jobs: 2\n",
  });
  expect((await app.run()).jobs.done).toBe(2);
  await app.stop();
  expect((await app.db.execute(sql`select from duesweep.jobs where name = 'work'`)).rowCount).toBe(2);
});

test("the disk space of finished jobs is reused", async ({ expect }) => {
  const work = job("work", () => {});
  const app = await createApp({ database: embedded(), jobs: [work] });
  const runAndGetTableSize = async () => {
    await app.enqueueMany(work, Array(2000).fill(undefined));
    await app.run();
    return (await app.db.execute(sql`select pg_relation_size('duesweep.live_jobs')::integer as size`)).rows[0]
      .size;
  };
  const first = await runAndGetTableSize();
  await runAndGetTableSize();
  expect(await runAndGetTableSize()).toBeLessThan(first * 1.5);
});

test("a query on db inside an open transaction joins that transaction instead of deadlocking", async ({
  expect,
}) => {
  const executedIds = [];
  const note = job("note", (id) => void executedIds.push(id));
  const handler = async ({ id }) => {
    await app.db.transaction((tx) => tx.execute(sql`delete from messages where id = ${id}`));
    await app.db.transaction((tx) => tx.execute(sql`select 1 / 0`)).catch(() => {});
    await app.enqueue(note, id);
    if (id === 2) throw new Error("Roll back this record.");
    if (id === 3) await new Promise(() => {});
  };
  const jobs = [note, recordJob("incinerate", "messages", handler, { attempts: 1, timeout: "2 seconds" })];
  const app = await createApp({ database: embedded(), jobs, yaml: buildTrashRule() });
  await app.db.execute(sql`
    create table messages (id integer primary key, trashed_at timestamptz);
    insert into messages select generate_series(1, 4), now() - interval '40 days'`);
  await app.db.transaction(() => app.enqueue(note, 0));

  expect(await app.run()).toMatchObject({ entries: [{ done: 2, failed: 2 }] });
  expect(executedIds.toSorted()).toEqual([0, 1, 4]);
  expect((await app.db.execute(sql`select id from messages order by id`)).rows).toEqual([
    { id: 2 },
    { id: 3 },
  ]);
});
