import { inject } from "vitest";
import { createCitusDatabase, type DistributionObserver } from "./citus-database.ts";
import { findLocalTestReason, needsSingleShard } from "./citus-local-tests.ts";
import type { Cluster } from "./cluster.ts";
import { getCurrentTest, onTestFinished } from "./concurrent.ts";
import { createFreshDatabase, type TestDatabase } from "./fresh-database.ts";

export type { TestDatabase };

const serverUrl = inject("serverUrl");
const citusServer = inject("citusServer");

export const hasPostgres: boolean = serverUrl !== undefined;

/** Stores the distribution in the current test's metadata, for citus-reporter.ts. */
const distributionObserver: DistributionObserver = {
  isEnabled() {
    const test = getCurrentTest();
    const reason = test && findLocalTestReason(test.file.name, test.fullTestName);
    if (reason) test.meta.citusDistribution = `local: ${reason}`;
    return !reason;
  },
  allowsHash() {
    const test = getCurrentTest();
    return !(test && needsSingleShard(test.file.name, test.fullTestName));
  },
  onDistributed(distributions) {
    const test = getCurrentTest();
    const distribution = distributions.find(({ kind }) => kind !== "local") ?? distributions[0];
    if (!test || !distribution) return;
    const { kind, reason } = distribution;
    test.meta.citusDistribution =
      kind === "local" ? `local: ${reason?.replaceAll(/"[^"]*"/g, "…")}` : `distributed: ${kind}`;
  },
};

/** Creates an empty database on the shared server, which is a Citus coordinator in `npm run test:citus`. */
export function createSharedServerDatabase(): Promise<TestDatabase> {
  if (!serverUrl)
    throw new Error(
      'There is no PostgreSQL server. Declare this suite with describeIfAvailable("postgres", ...).',
    );
  return citusServer
    ? createCitusDatabase(citusServer, distributionObserver)
    : createFreshDatabase(serverUrl);
}

/** The administrator's URL of `database` on each Citus worker node. Empty except in `npm run test:citus`. */
export function listWorkerNodeUrls({ name }: TestDatabase): string[] {
  const workerUrls = citusServer?.nodeUrls.slice(1) ?? [];
  return workerUrls.map((url) => Object.assign(new URL(url), { pathname: name }).href);
}

/**
 * Creates an empty database for the current test, on `cluster` or else on the shared server.
 * Call it in a test or in `beforeEach`.
 */
export async function createDatabase(cluster?: Cluster): Promise<TestDatabase> {
  const database = await (cluster ? createFreshDatabase(cluster.url) : createSharedServerDatabase());
  // `cluster` may have been stopped by then, and its data directory is deleted anyway.
  onTestFinished(cluster ? database.close : database.drop);
  return database;
}
