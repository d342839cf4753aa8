// Pauses the entry CHAOS_ENTRY or resumes it, as CHAOS_ACTION says.
import { sql } from "drizzle-orm";
import { createDuesweep } from "duesweep";
import { databases, recurringPath } from "./databases.ts";
import { jobs } from "./jobs.ts";

const { CHAOS_ACTION, CHAOS_ENTRY: entry = "" } = process.env;
const app = createDuesweep({ ...databases, jobs, recurring: recurringPath });

if (CHAOS_ACTION === "pause") await app.pause({ entry });
else {
  await app.db.execute(sql`insert into audit.resumes default values`);
  await app.resume({ entry });
}
await app.stop();
