// Sweeps one message, whose handler enqueues a job. Prints the count of those jobs, and never calls stop().
import { sql } from "drizzle-orm";
import { createDuesweep, embedded, job, recordJob } from "duesweep";

const [directory, recurring, mode] = process.argv.slice(2);
const work = job("work", () => {});
const incinerate = recordJob("incinerate", "messages", async (_, { tx, enqueue }) => {
  await tx.execute(sql`delete from messages`);
  await enqueue(work);
});
const app = createDuesweep({ database: embedded(directory), recurring, jobs: [incinerate], logger: false });
await app.db.execute(sql`
  create table if not exists messages (id integer primary key, trashed_at timestamptz);
  insert into messages values (1, '2000-01-01')`);
await app.run();
const { rows } = await app.db.execute(sql`select count(*) from duesweep.jobs where name = 'work'`);
console.log(`jobs: ${rows[0].count}`);
if (mode === "keep-alive") process.stdin.resume();
