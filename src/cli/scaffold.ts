import { spawnSync } from "node:child_process";
import { existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { dirname, join } from "node:path";
import { DuesweepError } from "../errors.ts";
import { DEFAULT_CONFIG_PATH, findDefaultConfig } from "./load-app.ts";
import type { AppOptions } from "./options.ts";
import { print } from "./output.ts";
import { packageJson } from "./package-json.ts";

const REQUIRED_PACKAGES = ["@electric-sql/pglite", "drizzle-orm"];
const LOCK_FILES = { pnpm: "pnpm-lock.yaml", yarn: "yarn.lock", bun: "bun.lock", npm: "package-lock.json" };

/** Must match the path in templates/duesweep.ts. */
const SAMPLE_DATABASE_PATH = ".duesweep/database";

/** Idempotent: creates only what is missing, such as the sample database in a fresh clone. */
export async function scaffoldProject({ config, install }: AppOptions & { install: boolean }): Promise<void> {
  const configPath = config ?? findDefaultConfig() ?? DEFAULT_CONFIG_PATH;
  if (existsSync(configPath) && readFileSync(configPath, "utf8") !== readTemplate("duesweep.ts")) {
    return print(`${configPath} exists already, so nothing was written.`);
  }
  ensurePackages({ install });
  await createSampleTable();
  createFileIfMissing(configPath, readTemplate("duesweep.ts"));
  const recurringPath = existsSync("config/recurring.yaml")
    ? "config/recurring.yaml"
    : "config/recurring.yml";
  createFileIfMissing(recurringPath, readTemplate("recurring.yml"));
  print(`
Next:
  npx duesweep run      sweep once
  npx duesweep start    keep sweeping

To use PostgreSQL, replace embedded(...) in ${configPath} with process.env.DATABASE_URL,
and the sample in ${recurringPath} with a sweep of your own table.`);
}

async function createSampleTable(): Promise<void> {
  const { createDuesweep, embedded } = await import("../index.ts");
  const app = createDuesweep({ database: embedded(SAMPLE_DATABASE_PATH), recurring: false });
  createFileIfMissing(`${dirname(SAMPLE_DATABASE_PATH)}/.gitignore`, "*\n");
  await app.db.execute(readTemplate("sample.sql")).finally(() => app.stop());
  print(`The table sample_notes is in ${SAMPLE_DATABASE_PATH}`);
}

function createFileIfMissing(path: string, text: string): void {
  if (existsSync(path)) {
    print(`Kept ${path}`);
    return;
  }
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, text, { flag: "wx" });
  print(`Created ${path}`);
}

function readTemplate(name: string): string {
  return readFileSync(new URL(`../../templates/${name}`, import.meta.url), "utf8");
}

/**
 * Installs the peer dependencies that the sample needs, because package managers skip optional ones. If
 * `install` is false, throws an error with the install command instead.
 */
function ensurePackages({ install }: { install: boolean }): void {
  const manager = detectPackageManager(process.cwd());
  if (!isInstalled(packageJson.name)) {
    throw new DuesweepError(
      "duesweep is not installed in this project, so the config could not import it. Install it first.",
    );
  }
  const missingPackages = REQUIRED_PACKAGES.filter((name) => !isInstalled(name));
  if (missingPackages.length === 0) return;
  const packageSpecifiers = missingPackages.map((name) => `"${name}@${packageJson.peerDependencies[name]}"`);
  const command = `${manager} ${manager === "npm" ? "install" : "add"} ${packageSpecifiers.join(" ")}`;
  if (install) print(`Installing what the sample needs: ${command}`);
  // Windows needs `shell` to run a package manager's .cmd file. `command` contains no user input.
  if (install && spawnSync(command, { shell: true, stdio: "inherit" }).status === 0) return;
  throw new DuesweepError(
    `Nothing was written, because ${missingPackages.join(" and ")} must be installed first: ${command}`,
  );
}

/** Checks the file system, because Node would still cache a failed resolution after the installation. */
function isInstalled(name: string): boolean {
  const directories = createRequire(join(process.cwd(), "package.json")).resolve.paths(name) ?? [];
  return directories.some(
    (directory) => directory.endsWith("node_modules") && existsSync(join(directory, name)),
  );
}

function detectPackageManager(directory: string): string {
  const match = Object.entries(LOCK_FILES).find(([, file]) => existsSync(join(directory, file)));
  return match?.[0] ?? (dirname(directory) === directory ? "npm" : detectPackageManager(dirname(directory)));
}
