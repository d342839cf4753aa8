// The app of the sweeps suite. Run as a script, it works until its stdin closes.
// It is JavaScript, so that the TypeScript loader adds nothing to the measured memory.
import { text } from "node:stream/consumers";
import { sql } from "drizzle-orm";
import { createDuesweep, job, recordJob } from "../../../dist/index.js";

/**
 * Stores the time from its enqueue to its start.
 * @type {import("../../../dist/index.js").Job<number>}
 */
export const latencyProbe = job("latencyProbe", async (enqueuedAt, { db }) => {
  await db.execute(sql`insert into latencies values (${Date.now() - enqueuedAt})`);
});

const purge = recordJob(
  "purge",
  "records",
  async ({ id, body }, { tx }) => {
    if (body === "bad") throw new Error("Intentional failure.");
    await tx.execute(sql`delete from records where id = ${id}`);
  },
  { attempts: 1 },
);

const recordLateness = recordJob("recordLateness", "records", async ({ id }, { tx }) => {
  await tx.execute(sql`
    with deleted as (delete from records where id = ${id} returning due_at)
    insert into latencies select date_part('epoch', clock_timestamp() - due_at) * 1000 from deleted`);
});

/**
 * @param {string} database
 * @param {string} recurring
 */
export function createSweepApp(database, recurring) {
  return createDuesweep({ database, recurring, jobs: [latencyProbe, purge, recordLateness], logger: false });
}

if (import.meta.main) {
  const [database = "", recurring = ""] = process.argv.slice(2);
  const app = createSweepApp(database, recurring);
  app.on("error", ({ error }) => console.error(error));
  await app.start();
  console.log("started");
  await text(process.stdin);
  await app.stop();
}
