import { execFileSync } from "node:child_process";
import { existsSync, readdirSync } from "node:fs";
import { delimiter, join } from "node:path";

const DEBIAN_POSTGRES_DIRECTORY = "/usr/lib/postgresql";

/** Debian keeps PgBouncer in /usr/sbin, which an ordinary user's PATH leaves out. */
export function findProgram(name: string): string | undefined {
  return findInDirectories([...(process.env.PATH ?? "").split(delimiter), "/usr/sbin"], name);
}

/** Looks in PG_BIN if set, else in Debian's newest PostgreSQL, else on the PATH. */
export function findPostgresProgram(name: string): string | undefined {
  // Not checked for existence: a mistyped PG_BIN must fail, not silently test another version.
  if (process.env.PG_BIN) return join(process.env.PG_BIN, name);
  const versions = existsSync(DEBIAN_POSTGRES_DIRECTORY) ? readdirSync(DEBIAN_POSTGRES_DIRECTORY) : [];
  const directories = versions
    .sort((a, b) => Number(b) - Number(a))
    .map((version) => join(DEBIAN_POSTGRES_DIRECTORY, version, "bin"));
  return findInDirectories(directories, name) ?? findProgram(name);
}

/** PostgreSQL and PgBouncer refuse to run as root. */
export function getServerAccount(): { uid: number; gid: number } | undefined {
  if (process.getuid?.() !== 0) return undefined;
  const getId = (flag: string): number =>
    Number(execFileSync("id", [flag, "postgres"], { encoding: "utf8" }));
  return { uid: getId("-u"), gid: getId("-g") };
}

function findInDirectories(directories: string[], name: string): string | undefined {
  return directories.map((directory) => join(directory, name)).find((path) => existsSync(path));
}
