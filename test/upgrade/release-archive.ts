// The committed build of release 0.1.0. scripts/archive-release.ts regenerates it.
import { execFileSync } from "node:child_process";
import { mkdtempDisposable, symlink } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";

export const RELEASE_COMMIT = "2ac6dc2";
export const PROJECT_ROOT: string = join(import.meta.dirname, "..", "..");
export const ARCHIVE_PATH: string = join(import.meta.dirname, "duesweep-0.1.0.tar.gz");

/** Extracts the release to a temporary directory, where its imports resolve to the project's node_modules. */
export async function extractRelease(): ReturnType<typeof mkdtempDisposable> {
  const directory = await mkdtempDisposable(join(tmpdir(), "duesweep-release-"));
  execFileSync("tar", ["-xzf", ARCHIVE_PATH, "-C", directory.path]);
  await symlink(join(PROJECT_ROOT, "node_modules"), join(directory.path, "node_modules"));
  return directory;
}
