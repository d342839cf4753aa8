import type { DuesweepOptions } from "../../src/index.ts";
import { createApp } from "../support/app.ts";
import { createDatabase } from "../support/database.ts";

/** Returns the YAML of a sweep over `documents`. `sweepOptions` are additional keys of its `sweep`. */
export function buildSweepYaml(name: string, sweepOptions = "after: 30 days", work = "action: delete") {
  return `${name}:\n  schedule: every hour\n  ${work}\n  sweep: { table: documents, due: trashed_at, ${sweepOptions} }\n`;
}

/**
 * Creates documents 1 to 50. Document n was trashed n days minus 30 minutes ago, so 31 to 50 are over 30 days old.
 */
export async function createAppWithDocuments(
  yaml = buildSweepYaml("trash"),
  options: Partial<DuesweepOptions> = {},
) {
  const database = await createDatabase();
  await database.query(`
    create table documents (id bigint primary key, trashed_at timestamptz, legal_hold boolean not null default false);
    insert into documents select n, now() - n * interval '24 hours' + interval '30 minutes' from generate_series(1, 50) n`);
  return { database, app: await createApp({ database: database.url, yaml, ...options }) };
}
