import { tmpdir } from "node:os";
import { join } from "node:path";
import { defineConfig } from "vitest/config";
import { parseCLI } from "vitest/node";
import { WAIT_TIMEOUT_MS } from "./test/support/wait-until.ts";

/** `npm test` runs these, in a few minutes at most: the guarantees, the parsers, and each part's basic use. */
const CORE = [
  "test/{config,guarantees,import,schedule}/*.test.ts",
  "test/app/{lifecycle,settings}.test.ts",
  "test/dashboard/{alerts,auth}.test.ts",
  "test/database/{driver-contract,handler-transaction-control,migrations}.test.ts",
  "test/docs/{api,commands,links,troubleshooting,yaml}.test.ts",
  "test/monitoring/{check,jobs,plan-why-forecast}.test.ts",
  "test/queue/{arguments,claiming,enqueue,options,outcomes,transactions,unique}.test.ts",
  "test/scheduler/overlap.test.ts",
  "test/sweeps/{deletion-graph,handlers,validation}.test.ts",
  "test/sweeps/archive/restore.test.ts",
  "test/testing/idempotency.test.ts",
  "test/upgrade/frozen-migrations.test.ts",
  "test/util/!(secret-mask).test.ts",
];

/** Each of these starts many processes, a browser or an embedded database. `npm run test:slow` runs them. */
const SLOW = [
  "test/cli/{init,integrations,admin-commands,secrets,supervisor}.test.ts",
  "test/dashboard/*browser.test.ts",
  "test/database/embedded.test.ts",
  "test/faults/{crashes,outages}.test.ts",
  "test/queue/job-transaction.test.ts",
  "test/support/servers.test.ts",
  "test/sweeps/invalid-rows.test.ts",
  "test/sweeps/deletion-{environments,model}.test.ts",
  "test/sweeps/replication-lag.test.ts",
  "test/sweeps/locks.test.ts",
  "test/sweeps/tenant-schema-environments.test.ts",
  "test/testing/in-memory.test.ts",
  "test/upgrade/embedded.test.ts",
];

/** Each directory has dependencies of its own. `npm run test:integrations` installs them, and runs these. */
const INTEGRATIONS = "test/integrations/*/*.test.ts";

/** `npm run test:citus` runs these on a Citus cluster, with their swept tables distributed. */
const CITUS = [
  "test/{citus,sweeps,guarantees,monitoring}/**/*.test.ts",
  "test/import/targets.test.ts",
  "test/dashboard/{pages,alerts}.test.ts",
];

const ALL = "test/**/*.test.ts";
const NEEDS_OTHER_MODE = "test/{integrations,citus}/**";

const FILES_BY_MODE: Record<string, { include: string[]; exclude?: string[] }> = {
  // Every file that no other list has, so that CI runs a new one.
  extended: { include: [ALL], exclude: [...CORE, ...SLOW, NEEDS_OTHER_MODE] },
  slow: { include: SLOW },
  integrations: { include: [INTEGRATIONS] },
  citus: { include: CITUS },
};

/** A file filter on the command line selects from all files, not only from `CORE`. */
const hasFileFilter = parseCLI(["vitest", ...process.argv.slice(2)]).filter.length > 0;
const DEFAULT_FILES = hasFileFilter ? { include: [ALL], exclude: [NEEDS_OTHER_MODE] } : { include: CORE };

export default defineConfig(({ mode }) => ({
  test: {
    ...(FILES_BY_MODE[mode] ?? DEFAULT_FILES),
    globalSetup: "test/support/global-setup.ts",
    reporters: ["default", `./test/support/${mode === "citus" ? "citus" : "skip"}-reporter.ts`],
    // Tests often wait on the database, so more workers than cores still pay.
    maxWorkers: mode === "slow" || mode === "citus" ? 2 : 4,
    // Loading Drizzle anew for each file would take a fifth of the time.
    isolate: false,
    // Node runs the TypeScript files itself, which saves Vite's transform and its indirection on every import.
    // The integrations load generated and third-party code, which may need the transform.
    experimental: { viteModuleRunner: mode === "integrations", nodeLoader: false },
    // Workers and the processes that tests spawn reuse type-stripped and compiled modules.
    env: { NODE_COMPILE_CACHE: join(tmpdir(), "node-compile-cache") },
    testTimeout: 120_000,
    hookTimeout: 60_000,
    expect: { poll: { timeout: WAIT_TIMEOUT_MS, interval: 20 } },
  },
}));
