// Rebuilds the archive that test/upgrade runs. Requires the git history and GNU tar. The output is
// byte-identical for the same versions of TypeScript and Node.
import { execFileSync } from "node:child_process";
import { mkdtempDisposableSync, symlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { gzipSync } from "node:zlib";
import { ARCHIVE_PATH, PROJECT_ROOT, RELEASE_COMMIT } from "../test/upgrade/release-archive.ts";

const MAX_OUTPUT_BYTES = 64 * 1024 * 1024;
const REPRODUCIBLE_TAR_FLAGS = [
  "--format=ustar",
  "--sort=name",
  "--mtime=@0",
  "--owner=0",
  "--group=0",
  "--numeric-owner",
  "--mode=a=rX,u+w",
];

using buildDirectory = mkdtempDisposableSync(join(tmpdir(), "duesweep-release-"));

function runCommand(command: string, args: string[], input?: Buffer): Buffer {
  return execFileSync(command, args, { cwd: buildDirectory.path, input, maxBuffer: MAX_OUTPUT_BYTES });
}

runCommand("tar", ["-xf", "-"], runCommand("git", ["-C", PROJECT_ROOT, "archive", RELEASE_COMMIT]));
symlinkSync(join(PROJECT_ROOT, "node_modules"), join(buildDirectory.path, "node_modules"));
runCommand(process.execPath, ["scripts/embed-migrations.js"]);
// --noCheck: the type declarations of newer dependencies must not fail the build of frozen code.
runCommand("node_modules/.bin/tsc", ["-p", "tsconfig.build.json", "--declaration", "false", "--noCheck"]);

const tarball = runCommand("tar", [
  ...REPRODUCIBLE_TAR_FLAGS,
  "-cf",
  "-",
  "dist",
  "migrations",
  "package.json",
]);
writeFileSync(ARCHIVE_PATH, gzipSync(tarball, { level: 9 }));
