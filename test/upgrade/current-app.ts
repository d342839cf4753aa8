// The application of application.ts on the current code, in the test's own process.
import * as duesweep from "../../src/index.ts";
import { createApp, type TestApp } from "../support/app.ts";
import { buildDatabaseOptions, defineJobs, type Execution, type Jobs, queryRows } from "./application.ts";
import type { ReleaseAppOptions } from "./release-app.ts";

export const jobs: Jobs = defineJobs(duesweep, "current");

/** The app migrates the database on its first write, and lasts for the current test. */
export function createCurrentApp({ yaml, ...location }: ReleaseAppOptions): Promise<TestApp> {
  return createApp({ ...buildDatabaseOptions(duesweep, location), jobs: jobs.all, yaml });
}

/** Returns the executions of both versions whose label starts with `labelPrefix`, sorted by label. */
export async function readExecutions(app: TestApp, labelPrefix = ""): Promise<Execution[]> {
  const executions = await queryRows<Execution>(
    app.db,
    'select * from executions order by label collate "C"',
  );
  return executions.filter(({ label }) => label.startsWith(labelPrefix));
}

export async function countRows(app: TestApp, table: string, condition = "true"): Promise<number> {
  return (await queryRows(app.db, `select from ${table} where ${condition}`)).length;
}
