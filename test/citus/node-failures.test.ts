import { afterAll, beforeAll, beforeEach, expect, test } from "vitest";
import { job, recordJob } from "../../src/index.ts";
import { createApp, createLatch } from "../support/app.ts";
import { type CitusCluster, installCitus, startCitusCluster } from "../support/citus-cluster.ts";
import type { Cluster } from "../support/cluster.ts";
import { queryOnce } from "../support/query.ts";
import { waitUntil } from "../support/wait-until.ts";
import { buildEntryYaml } from "../sweeps/fixture.ts";
import { deleteNote, NOTES, NOTES_SQL, touchNote } from "./sweep-fixture.ts";

const RULE = `${NOTES}, where: id = 1`;
// A pass that scanned just before the record's commit would enqueue a second job, which is then skipped.
const SINGLE_PASS_YAML = buildEntryYaml(RULE, "job: work", "every year");
const SHARD_ID = "get_shard_id_for_distribution_column('notes', 1)";

let cluster: CitusCluster;
let database: string;
const query = (...statements: string[]) => queryOnce(database, ...statements);

beforeAll(async () => {
  // Recovery would delete the rows of `pg_dist_transaction`.
  cluster = await startCitusCluster({ "citus.recover_2pc_interval": -1 });
  database = cluster.coordinator.url;
  await installCitus(cluster.nodeUrls);
  await query("create schema duesweep");
});
afterAll(() => cluster.stop());
beforeEach(async () => {
  await query("drop table if exists notes", "drop schema duesweep cascade", NOTES_SQL);
});

/** The worker node that has the shard of tenant 1, and the other one. */
async function getWorkers(): Promise<[Cluster, Cluster]> {
  const [placement] = await query(`select nodeport from pg_dist_shard_placement where shardid = ${SHARD_ID}`);
  const hasShard = (worker: Cluster): number => Number(worker.port === placement?.nodeport);
  return cluster.workers.toSorted((left, right) => hasShard(right) - hasShard(left)) as [Cluster, Cluster];
}

async function readRecordOutcomes(): Promise<unknown[]> {
  const jobs = await query("select outcome from duesweep.jobs where lane like 'record:%' order by id");
  return jobs.map(({ outcome }) => outcome);
}

test("a record's transaction commits in two phases, after a synchronous commit on the coordinator", async () => {
  const work = recordJob("work", "notes", touchNote);
  const app = await createApp({
    database,
    jobs: [work],
    yaml: buildEntryYaml(`${NOTES}, where: id = 1, repeat: once, until: forever`, "job: work"),
  });
  await app.migrate();
  await query(
    "alter table duesweep.sweep_memory add commit_mode text default current_setting('synchronous_commit')",
    "select recover_prepared_transactions()",
  );
  await app.run();
  expect(await query("select commit_mode from duesweep.sweep_memory")).toEqual([{ commit_mode: "on" }]);
  expect(await query("select from pg_dist_transaction")).toHaveLength(1);
});

test("an ordinary job's transaction that writes one shard commits in two phases", async () => {
  const work = job("work", (_, context) => touchNote({ tenant: 1, id: 1 }, context), { transaction: true });
  const app = await createApp({ database, jobs: [work] });
  await app.start();
  await query("select recover_prepared_transactions()");
  await app.enqueue(work, {});
  await waitUntil(async () => (await query("select 1 from notes where touched = 1")).length > 0);
  expect(await query("select from pg_dist_transaction")).toHaveLength(1);
});

test("a record that is cancelled after its shard has moved is not deleted", async () => {
  const [locked, cancelled] = [createLatch(), createLatch()];
  const work = recordJob("work", "notes", async (row, context) => {
    locked.open();
    await cancelled.opened;
    await deleteNote(row, context);
  });
  const [source, target] = await getWorkers();
  await (await createApp({ database, jobs: [work], yaml: SINGLE_PASS_YAML })).start();
  await locked.opened;
  await query(
    `select citus_move_shard_placement(${SHARD_ID}, '127.0.0.1', ${source.port}, '127.0.0.1', ${target.port}, 'block_writes')`,
    "update notes set due_at = null where tenant = 1 and id = 1",
  );
  cancelled.open();
  await expect.poll(readRecordOutcomes).toEqual(["skipped"]);
  expect(await query("select due_at from notes where id = 1")).toEqual([{ due_at: null }]);
});

test.each(["before", "after"])(
  "a worker node that crashes %s the handler's write uses no attempt",
  async (moment) => {
    const [worker] = await getWorkers();
    const attempts: number[] = [];
    const work = recordJob("work", "notes", async (row, context) => {
      const isFirstCall = attempts.push(context.attempt) === 1;
      if (isFirstCall && moment === "before") await worker.crash();
      await deleteNote(row, context);
      if (isFirstCall && moment === "after") await worker.crash();
    });
    const app = await createApp({ database, jobs: [work], yaml: SINGLE_PASS_YAML });
    await app.start();
    // A retry has failed to lock the row.
    await waitUntil(() => app.logs.some(({ message }) => /^Record job.*Connection refused/.test(message)));
    expect(await readRecordOutcomes()).toEqual([null]);
    await worker.start();
    await expect.poll(readRecordOutcomes).toEqual(["succeeded"]);
    expect(attempts).toEqual([1, 1]);
    expect(await query("select id from notes where id = 1")).toEqual([]);
  },
);

test("an app starts while a worker node is down, and sweeps once it is back", async () => {
  const [worker] = await getWorkers();
  const yaml = buildEntryYaml(RULE, "job: work", "continuously");
  const app = await createApp({ database, jobs: [recordJob("work", "notes", deleteNote)], yaml });
  await app.migrate();
  await worker.crash();
  await app.start();
  await waitUntil(() => app.logs.some(({ message }) => message.includes("connection to the remote node")));
  await worker.start();
  await expect.poll(async () => (await readRecordOutcomes())[0]).toBe("succeeded");
  expect(await query("select id from notes where id = 1")).toEqual([]);
});
