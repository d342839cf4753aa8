// Servers and processes that last for the current test. Code outside a test uses the `start` functions.
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { type Cluster, type ServerSettings, startCluster } from "./cluster.ts";
import { onTestFinished } from "./concurrent.ts";
import { type PgBouncer, startPgBouncer } from "./pgbouncer.ts";
import { type ProcessOptions, type RunningProcess, startNode } from "./process.ts";
import { type FaultyProxy, startProxy } from "./proxy.ts";

/** Stops `service` after the current test. Services are stopped in reverse order of registration. */
export function stopAfterTest<T extends { stop(): Promise<unknown> }>(service: T): T {
  onTestFinished(async () => {
    await service.stop();
  });
  return service;
}

/** Starts a dedicated server to crash or fail over. The OS cache survives those crashes, so fsync is off. */
export async function createCluster(settings?: ServerSettings): Promise<Cluster> {
  return stopAfterTest(await startCluster({ fsync: "off", ...settings }));
}

export async function createProxy(url: string): Promise<FaultyProxy> {
  return stopAfterTest(await startProxy(url));
}

export async function createPgBouncer(url: string, settings?: ServerSettings): Promise<PgBouncer> {
  return stopAfterTest(await startPgBouncer(url, settings));
}

export function spawnNode(args: string[], options?: ProcessOptions): RunningProcess {
  return stopAfterTest(startNode(args, options));
}

export async function createTempDirectory(): Promise<string> {
  const directory = await mkdtemp(join(tmpdir(), "duesweep-test-"));
  onTestFinished(() => rm(directory, { recursive: true, force: true }));
  return directory;
}
