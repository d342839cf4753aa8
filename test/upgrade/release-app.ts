// Runs release 0.1.0 in a child process, with the jobs of application.ts.
import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import type { StartOptions } from "../../src/index.ts";
import type { LogLine } from "../support/app.ts";
import { stopAfterTest } from "../support/fixtures.ts";
import { startNode } from "../support/process.ts";
import type { DatabaseLocation } from "./application.ts";
import type { ReleaseMethods } from "./release-app.fixture.ts";
import { extractRelease } from "./release-archive.ts";

export interface ReleaseAppOptions extends DatabaseLocation {
  /** The content of recurring.yml. */
  yaml: string;
}

export interface ReleaseApp {
  /** Calls a method of the 0.1.0 app. The arguments and the result are serialized as JSON. */
  call<Method extends keyof ReleaseMethods>(
    method: Method,
    ...args: Parameters<ReleaseMethods[Method]>
  ): Promise<Awaited<ReturnType<ReleaseMethods[Method]>>>;
  /** Replaces recurring.yml. It takes effect at the next `reload`. */
  writeRecurringFile(yaml: string): Promise<void>;
  reload(): Promise<void>;
  /** Returns the lines logged so far. */
  getLogs(): LogLine[];
  /** Kills the process. For a graceful shutdown, `call("stop")` first. */
  stop(): Promise<void>;
}

const FIXTURE_PATH = join(import.meta.dirname, "release-app.fixture.ts");
const CALL_TIMEOUT_MS = 55_000;

/** Spawns the process without starting the app. The caller must `stop` it. */
export async function spawnReleaseApp({ yaml, ...location }: ReleaseAppOptions): Promise<ReleaseApp> {
  const directory = await extractRelease();
  const writeRecurringFile = (content: string) => writeFile(join(directory.path, "recurring.yml"), content);
  await writeRecurringFile(yaml);
  const child = startNode([FIXTURE_PATH, JSON.stringify(location)], { cwd: directory.path });
  let lastRequestId = 0;

  const call: ReleaseApp["call"] = async (method, ...args) => {
    const id = ++lastRequestId;
    child.child.stdin.write(`${JSON.stringify({ id, method, args })}\n`);
    const response = JSON.parse(await child.waitForLine(new RegExp(`^\\{"id":${id}\\b`), CALL_TIMEOUT_MS));
    if ("error" in response) throw new Error(`${method}() failed in duesweep 0.1.0: ${response.error}`);
    return response.result;
  };

  return {
    call,
    writeRecurringFile,
    reload: () => call("reload"),
    getLogs: () => child.lines(/^\{"log":/).map((line) => JSON.parse(line).log),
    async stop() {
      await child.stop();
      await directory.remove();
    },
  };
}

/**
 * Starts a 0.1.0 worker and scheduler for the duration of the current test. Call it before the current code
 * migrates the database, because 0.1.0 refuses to start on a newer schema.
 */
export async function startReleaseWorker(
  options: ReleaseAppOptions,
  startOptions: StartOptions = {},
): Promise<ReleaseApp> {
  const worker = stopAfterTest(await spawnReleaseApp(options));
  await worker.call("start", startOptions);
  return worker;
}
