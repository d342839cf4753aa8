import { sql } from "drizzle-orm";
import { onTestFinished } from "vitest";
import type { DuesweepOptions } from "../../src/index.ts";
import { type TestApp, testApp } from "../../src/testing/index.ts";
import { createApp } from "../support/app.ts";
import { createDatabase } from "../support/database.ts";

export async function openTestApp(...args: Parameters<typeof testApp>): Promise<TestApp> {
  const t = await testApp(...args);
  onTestFinished(t.close);
  return t;
}

/** Creates an app whose own database is never opened, and its test app on a PostgreSQL server. */
export async function setUpOnServer(options: Partial<DuesweepOptions> & { yaml?: string }, setupSql = "") {
  const database = await createDatabase();
  const app = await createApp({ database: new URL("unused", database.url).href, ...options });
  const t = await openTestApp(app, { database: database.url });
  if (setupSql) await t.db.execute(sql.raw(setupSql));
  return { app, t, database };
}
