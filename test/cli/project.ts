import { mkdir, symlink, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";
import { createDatabase } from "../support/database.ts";
import { createTempDirectory, spawnNode } from "../support/fixtures.ts";

export const REPOSITORY_ROOT = fileURLToPath(new URL("../..", import.meta.url));

export const EMPTY_TRASH_YAML = `
empty_trash:
  schedule: every hour
  sweep: { table: notes, due: trashed_at, after: 30 days }
  job: deleteNote
`;

const CONFIG = `
import { existsSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { createDuesweep, job, recordJob } from "duesweep";

setInterval(() => {}, 1000); // keeps the event loop alive, like an application's own pool

const deleteNote = recordJob("deleteNote", "notes", async (note, { tx }) => {
  if (note.error_message) throw new Error(note.error_message);
  await tx.execute("delete from notes where id = " + note.id);
}, { attempts: 1 });
const greet = job("greet", (name) => console.log("Hello, " + name));
const waitForFile = job("waitForFile", async (_, { signal }) => {
  console.log("job started");
  while (!existsSync("go")) await sleep(10, undefined, { signal });
  console.log("job finished");
});

export default createDuesweep({ database: process.env.APP_URL, jobs: [deleteNote, greet, waitForFile] });
`;

/** Creates an application directory with the built package linked in. Its package.json has no "type". */
export async function createProject(files: Record<string, string> = {}, env: NodeJS.ProcessEnv = {}) {
  const directory = await createTempDirectory();
  const write = async (path: string, text: string) => {
    await mkdir(dirname(join(directory, path)), { recursive: true });
    await writeFile(join(directory, path), text);
  };
  const link = async (name: string, target = join(REPOSITORY_ROOT, "node_modules", name)) => {
    await mkdir(dirname(join(directory, "node_modules", name)), { recursive: true });
    await symlink(target, join(directory, "node_modules", name));
  };
  const node = (...args: string[]) =>
    spawnNode(args, {
      cwd: directory,
      env: { NODE_ENV: undefined, NODE_PATH: undefined, DUESWEEP_ENV: undefined, ...env },
    });
  const spawn = (...args: string[]) => node(join(REPOSITORY_ROOT, "dist/cli/main.js"), ...args);

  for (const [path, text] of Object.entries({ "package.json": "{}", ...files })) await write(path, text);
  await link("duesweep", REPOSITORY_ROOT);
  await link("drizzle-orm");
  return {
    directory,
    write,
    link,
    node,
    spawn,
    run: (...args: string[]) => spawn(...args).exited,
    runJson: async (...args: string[]) => JSON.parse((await spawn(...args, "--json").exited).stdout),
  };
}

/** Creates a project on PostgreSQL. Notes 1, 2 and 3 were trashed 45 days ago, 10 days ago and never. */
export async function createNotesProject(files: Record<string, string> = {}) {
  const database = await createDatabase();
  await database.query(`
    create table notes (id integer primary key, trashed_at timestamptz, error_message text);
    insert into notes values (1, now() - interval '45 days'), (2, now() - interval '10 days'), (3, null)`);
  const project = await createProject(
    { "config/duesweep.mjs": CONFIG, "config/recurring.yml": EMPTY_TRASH_YAML, ...files },
    { APP_URL: database.url },
  );
  return {
    ...project,
    database,
    listNoteIds: async () => (await database.query("select id from notes order by id")).map(({ id }) => id),
    isUnmigrated: async () =>
      (await database.query("select from pg_namespace where nspname = 'duesweep'")).length === 0,
  };
}
