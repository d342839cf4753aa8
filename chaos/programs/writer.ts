import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { createDuesweep, type Job } from "duesweep";
import type pg from "pg";
import { Random } from "../random.ts";
import { MAX_PERIOD_SECONDS, PERIODS_SECONDS, RECORD_SHARES } from "../workload.ts";
import { createPool, databases } from "./databases.ts";
import { type AuditedArgs, exclusive, jobs, metered, quick, slow } from "./jobs.ts";

const WRITE_INTERVAL_MS = 40;

/** Limited jobs come in bursts that are larger than their limits. */
const BURSTS: { job: Job<AuditedArgs>; size: number; chance: number }[] = [
  { job: quick, size: 3, chance: 1 },
  { job: slow, size: 1, chance: 0.4 },
  { job: exclusive, size: 8, chance: 0.15 },
  { job: metered, size: 15, chance: 0.03 },
];

const app = createDuesweep({ ...databases, jobs, recurring: false });
const pool = createPool();

/** Targets records that are about to be due, so that a pass reads them before the update commits. */
function buildRandomUpdateSql(random: Random): string {
  const table = random.pick(Object.keys(RECORD_SHARES));
  const buildPastTimeSql = (seconds: number): string => `now() - interval '${seconds.toFixed(6)} seconds'`;
  const buildUpdateSql = (value: string, condition: string): string =>
    `update ${table} set trashed_at = ${value} where id = any(array(select id from ${table} where ${condition}))`;
  const due = `trashed_at < ${buildPastTimeSql(random.pick(PERIODS_SECONDS))} + interval '${WRITE_INTERVAL_MS} ms'
    order by trashed_at desc limit 8`;
  const trashedAgain = buildPastTimeSql(random.nextFraction() * MAX_PERIOD_SECONDS);
  return random.pick([
    buildUpdateSql("null", due),
    buildUpdateSql(buildPastTimeSql(0), due),
    buildUpdateSql(buildPastTimeSql(-3600), due),
    buildUpdateSql(trashedAgain, "trashed_at is null limit 16"),
    buildUpdateSql(trashedAgain, "trashed_at > now() limit 16"),
  ]);
}

async function runTransaction(tx: pg.PoolClient, random: Random): Promise<void> {
  // A suspended worker's locks must not block the writer until the fault ends.
  await tx.query("begin; set local lock_timeout = '200ms'");
  await tx.query(buildRandomUpdateSql(random));
  for (const { job, size } of BURSTS.filter(({ chance }) => random.nextBoolean(chance))) {
    const key = random.pick(["a", "b", "c"]);
    const argsList = Array.from({ length: size }, () => ({ traceId: randomUUID(), key }));
    await tx.query("insert into audit.enqueues select unnest($1::uuid[])", [
      argsList.map(({ traceId }) => traceId),
    ]);
    await app.enqueueMany(job, argsList, { tx });
  }
  // Keeps the transaction open, so that workers contend for its locks and a prematurely visible job would run.
  await sleep(random.nextInteger(WRITE_INTERVAL_MS));
  if (random.nextBoolean(0.75)) await tx.query("commit");
  else await tx.query("rollback; insert into audit.rollbacks default values");
}

let isStopping = false;
process.once("SIGTERM", () => {
  isStopping = true;
});
process.stdin.resume().on("close", () => process.exit(1));
await app.migrate();
console.log("started");

for (let iteration = 0; !isStopping; iteration++) {
  let client: pg.PoolClient | undefined;
  try {
    client = await pool.connect();
    await runTransaction(client, new Random(`${process.env.CHAOS_SEED} write ${iteration}`));
    client.release();
  } catch (error) {
    client?.release(true);
    console.error(String(error));
  }
  await sleep(WRITE_INTERVAL_MS);
}
process.exit(0);
