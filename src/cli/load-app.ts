import { existsSync, readFileSync } from "node:fs";
import { createRequire, enableCompileCache } from "node:module";
import { basename, resolve } from "node:path";
import type { AppContext } from "../app/app-context.ts";
import type { Duesweep } from "../app/create-duesweep.ts";
import { getInternals, INTERNALS } from "../app/internals.ts";
import { ConfigError } from "../errors.ts";
import type { AppOptions } from "./options.ts";

export interface LoadedApp {
  /** Masks secrets, unless `--show-secrets` is given. */
  app: Duesweep;
  appContext: AppContext;
}

export const DEFAULT_CONFIG_PATH = "config/duesweep.ts";
const CONFIG_SEARCH_PATHS = ["ts", "mts", "cts", "js", "mjs", "cjs"].map(
  (extension) => `config/duesweep.${extension}`,
);

export function findDefaultConfig(): string | undefined {
  return CONFIG_SEARCH_PATHS.find((path) => existsSync(path));
}

/** Evaluates the user's config module. Opens no database connection. */
export async function loadApp({
  config = findDefaultConfig(),
  env,
  maxConnections,
  showSecrets,
}: AppOptions): Promise<LoadedApp> {
  if (config === undefined || !existsSync(config)) {
    throw new ConfigError(
      `${resolve(config ?? DEFAULT_CONFIG_PATH)} does not exist. ` +
        'Create it with "duesweep init", or name the right file with --config.',
    );
  }
  if (env !== undefined) process.env.DUESWEEP_ENV = env;
  enableCompileCache();
  const app = await importDefaultExport(config);
  const { appContext } = getInternals(app, `The default export of ${config}`);
  appContext.settings.env = env ?? appContext.settings.env;
  if (maxConnections) for (const database of appContext.databases) database.setMaxConnections(maxConnections);
  if (showSecrets) return { app: app as Duesweep, appContext };
  const { createMaskedApp } = await import("../app/masked-app.ts");
  return { app: createMaskedApp(app as Duesweep), appContext };
}

export async function withApp<Result>(
  options: AppOptions,
  callback: (loaded: LoadedApp) => Promise<Result>,
): Promise<Result> {
  const loaded = await loadApp(options);
  try {
    return await callback(loaded);
  } finally {
    await loaded.app.stop();
  }
}

async function importDefaultExport(path: string): Promise<unknown> {
  const require = createRequire(import.meta.url);
  // Populates the `require` cache. Otherwise jiti resolves a `require` of duesweep to its own broken copy.
  require("../index.js");
  // `require` is faster: jiti's ES module imports its CommonJS build, which Node would first scan for
  // exports.
  const { createJiti }: typeof import("jiti") = require("jiti");
  const jiti = createJiti(import.meta.url, {
    interopDefault: false,
    tsconfigPaths: findTsconfigWithPaths(),
    // jiti would also copy the dashboard. The getter loads the real module, and only if the config imports it.
    virtualModules: {
      get "duesweep/dashboard"() {
        return require("../dashboard/index.js");
      },
    },
  });
  const exported = await jiti
    .import<{ default?: { default?: unknown } }>(resolve(path))
    .catch((cause: unknown) => {
      throw createLoadError(path, cause);
    });
  // For CommonJS that it compiled, jiti returns `module.exports` itself.
  if (INTERNALS in Object(exported)) return exported;
  // CommonJS compiled from an ES module has its default export at `default.default`.
  if (exported?.default !== undefined) return exported.default?.default ?? exported.default;
  throw new ConfigError(
    `${path} has no default export. End it with: export default createDuesweep({ ... });`,
  );
}

/**
 * Returns the path of tsconfig.json only if it defines `paths`. Any other is ignored, because it may extend a
 * devDependency that is not installed in production.
 */
function findTsconfigWithPaths(): string | false {
  const path = resolve("tsconfig.json");
  return existsSync(path) && /^[^/\n]*"paths"/m.test(readFileSync(path, "utf8")) && path;
}

function createLoadError(path: string, cause: unknown): ConfigError {
  const { message = String(cause), stack = "" } = Object(cause) as Partial<Error>;
  const lineSuffix = /^:\d+/.exec(stack.split(basename(path))[1] ?? "")?.[0] ?? "";
  return new ConfigError(`${path}${lineSuffix}: ${message.split("\nRequire stack:")[0]}`, { cause });
}

/** Returns the lane of a sweep's record jobs or of a task's runs. Throws if no entry is named `name`. */
export async function resolveEntryLane({ appContext }: LoadedApp, name: string): Promise<string> {
  const { EntryRegistry } = await import("../entries/entry-registry.ts");
  return (await EntryRegistry.load(appContext, undefined)).getJobLane(name);
}

/**
 * Like `withApp`, but validates `name` first. An admin action applies migrations before its own validation,
 * and a mistyped name must not modify the database.
 */
export function withEntry<Result>(
  options: AppOptions,
  name: string,
  callback: (loaded: LoadedApp) => Promise<Result>,
): Promise<Result> {
  return withApp(options, async (loaded) => {
    await resolveEntryLane(loaded, name);
    return callback(loaded);
  });
}
