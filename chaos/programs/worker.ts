import { sql } from "drizzle-orm";
import { createDuesweep } from "duesweep";
import { LEASE_MS } from "../workload.ts";
import { databases, recurringPath } from "./databases.ts";
import { listenForFaultCommands } from "./fault-hooks.ts";
import { jobs } from "./jobs.ts";
import { retryUntilSuccess } from "./retry.ts";

const app = createDuesweep({
  ...databases,
  jobs,
  recurring: recurringPath,
  lease: `${LEASE_MS} ms`,
});

listenForFaultCommands();
process.once("SIGTERM", () => app.stop().then(() => process.exit(0)));

// A worker may be started during an outage, and a supervisor would restart it.
await retryUntilSuccess(() => app.start({ concurrency: 12, gracePeriod: "1 second" }));
await retryUntilSuccess(() => app.db.execute(sql`insert into audit.starts default values`));
console.log("started");
