// Reviews and approves the hold of `invoices` in rounds, and changes the table around each approval.
// It is the table's only writer, so it knows exactly which records each hold covers.
import { setTimeout as sleep } from "node:timers/promises";
import { createDuesweep } from "duesweep";
import type pg from "pg";
import { Random } from "../random.ts";
import { HOLD_THRESHOLD } from "../workload.ts";
import { createPool, databases, recurringPath } from "./databases.ts";
import { jobs } from "./jobs.ts";
import { retryUntilSuccess } from "./retry.ts";

/** When a surge commits, relative to the round's call of `approve`. */
type Phase = "before" | "during" | "after";

/** The rounds cycle through these. Without "before", a surge can arrive after the pass has counted the due records. */
const PHASES_BY_ROUND: Phase[][] = [["before", "during", "after"], ["during"], ["before"], ["after"]];
/** A surge is one transaction and exceeds `hold_above` by itself, so each of its records needs an approval. */
const SURGE_SIZE = HOLD_THRESHOLD + 10;
const RESTORED_PER_SURGE = 5;
const POLL_INTERVAL_MS = 250;
const MAX_SURGE_DELAY_MS = 50;
const HOLD_CLOSED_MESSAGE = /is not held|is no longer under hold/;

const app = createDuesweep({ ...databases, jobs, recurring: recurringPath });
const pool = createPool();

/** Returns the id of the first hold after `previousId` that covers every due record. */
async function waitForHold(previousId: number): Promise<number> {
  for (; ; await sleep(POLL_INTERVAL_MS)) {
    const [status] = (await app.status({ sweeps: ["invoices"] })).sweeps;
    const holdId = status?.hold?.id;
    if (!holdId || holdId <= previousId) continue;
    const { rowCount } = await pool.query("select from invoices where trashed_at is not null");
    if (rowCount === status.held) return holdId;
  }
}

async function recordReview(round: number): Promise<void> {
  await pool.query(
    `insert into audit.reviews select $1::integer, id from invoices where trashed_at is not null
     on conflict do nothing`,
    [round],
  );
}

/** Restores some reviewed records and inserts due ones. Repeating it for a `round` and `phase` changes nothing. */
async function writeSurge(session: pg.Pool | pg.PoolClient, round: number, phase: Phase): Promise<void> {
  await session.query(
    `with surge as (
       insert into audit.surges values ($1, $2) on conflict do nothing returning round
     ), restored as (
       update invoices set trashed_at = null where id = any(array(
         select id from surge join audit.reviews using (round) join invoices using (id)
         where trashed_at is not null order by id limit ${RESTORED_PER_SURGE}))
     )
     insert into invoices (trashed_at) select now() - interval '1 hour' from surge, generate_series(1, ${SURGE_SIZE})`,
    [round, phase],
  );
}

/** Returns false if the hold is closed, as it is after an earlier call whose reply was lost. */
async function approveHold(holdId: number): Promise<boolean> {
  try {
    await app.approve("invoices", { hold: holdId });
    return true;
  } catch (error) {
    if (HOLD_CLOSED_MESSAGE.test(String(error))) return false;
    throw error;
  }
}

/** The surge's transaction is open throughout `approve`, and commits while the triggered pass is starting. */
async function approveDuringSurge(round: number, holdId: number, commitDelayMs: number): Promise<void> {
  const client = await pool.connect();
  try {
    await client.query("begin");
    await writeSurge(client, round, "during");
    if (await approveHold(holdId))
      await client.query(
        "update audit.surges set spans_approval = true where (round, phase) = ($1, 'during')",
        [round],
      );
    await sleep(commitDelayMs);
    await client.query("commit");
    client.release();
  } catch (error) {
    client.release(true);
    throw error;
  }
}

/** Returns the id of the approved hold. */
async function runRound(round: number, previousHoldId: number): Promise<number> {
  const random = new Random(`${process.env.CHAOS_SEED} approval ${round}`);
  const phases = PHASES_BY_ROUND[(round - 1) % PHASES_BY_ROUND.length] as Phase[];
  const holdId = await retryUntilSuccess(() => waitForHold(previousHoldId));
  await retryUntilSuccess(() => recordReview(round));

  if (phases.includes("before")) {
    await retryUntilSuccess(() => writeSurge(pool, round, "before"));
    // A further pass adds the surge to the open hold, under a higher id than the reviewed one.
    if (random.nextBoolean(0.5)) await retryUntilSuccess(() => waitForHold(holdId));
  }
  const commitDelayMs = random.nextInteger(MAX_SURGE_DELAY_MS);
  await retryUntilSuccess<unknown>(() =>
    phases.includes("during") ? approveDuringSurge(round, holdId, commitDelayMs) : approveHold(holdId),
  );
  await retryUntilSuccess(() =>
    pool.query("insert into audit.approvals values ($1) on conflict do nothing", [round]),
  );
  if (phases.includes("after")) {
    await sleep(random.nextInteger(MAX_SURGE_DELAY_MS));
    await retryUntilSuccess(() => writeSurge(pool, round, "after"));
  }
  return holdId;
}

process.stdin.resume().on("close", () => process.exit(1));
// This surge causes the first hold. Each later hold consists of the previous round's surges.
await retryUntilSuccess(() => writeSurge(pool, 0, "after"));
for (let round = 1, holdId = 0; ; round++) holdId = await runRound(round, holdId);
