import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { getInternals } from "../../src/app/internals.ts";
import { type ImportOptions, importJobs } from "../../src/import/import-jobs.ts";
import type { DuesweepOptions } from "../../src/index.ts";
import { createApp } from "../support/app.ts";
import { distributeSweptTables } from "../support/citus-database.ts";
import { createDatabase } from "../support/database.ts";
import { createTempDirectory } from "../support/fixtures.ts";

export const COLUMN_OPTIONS = { job: "burn", column: "messages.due_at", key: ["id"], where: "trashed" };

/** An app with ten trashed messages. */
export async function createImportFixture(options: Partial<DuesweepOptions> & { yaml?: string } = {}) {
  const database = await createDatabase();
  await database.query(`
    create table messages (id bigint primary key, trashed boolean default true, due_at timestamptz);
    insert into messages select generate_series(1, 10)`);
  const app = await createApp({ database: database.url, ...options });
  const runImport = async (source: string | unknown[], overrides: Partial<ImportOptions>) => {
    if ("column" in overrides) {
      const table = overrides.column?.split(".")[0];
      await distributeSweptTables(database.url, `table: ${table}\nwhere: ${overrides.where}`);
    }
    const problems: string[] = [];
    const report = await importJobs(
      getInternals(app).appContext,
      Array.isArray(source) ? await writeJsonLines(source) : source,
      {
        onUnusable: (location, reason) => void problems.push(`${location}: ${reason}`),
        onProgress: () => {},
        ...overrides,
      } as ImportOptions,
    );
    return { ...report, problems };
  };
  const getDueDates = async () => {
    const rows = await database.query("select id, due_at from messages where due_at is not null");
    return Object.fromEntries(rows.map(({ id, due_at }) => [id, due_at.toISOString()]));
  };
  return { app, database, runImport, getDueDates };
}

async function writeJsonLines(lines: unknown[]): Promise<string> {
  const path = join(await createTempDirectory(), "jobs.jsonl");
  await writeFile(
    path,
    lines.map((line) => (typeof line === "string" ? line : JSON.stringify(line))).join("\n"),
  );
  return path;
}
