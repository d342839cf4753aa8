// The child process of release-app.ts. It hosts a 0.1.0 app, and executes the parent's requests on it.
import { join } from "node:path";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";
import { inspect } from "node:util";
import type * as duesweep from "../../src/index.ts";
import { buildDatabaseOptions, defineJobs, type HandlerHooks } from "./application.ts";
import { seedState } from "./seed.ts";

const release: typeof duesweep = await import(pathToFileURL(join(process.cwd(), "dist", "index.js")).href);

function sendMessage(message: object): void {
  const replaceError = (_: string, value: unknown) => (value instanceof Error ? inspect(value) : value);
  console.log(JSON.stringify(message, replaceError));
}

function createLogMethod(level: string): duesweep.Logger["info"] {
  return (message, fields) => sendMessage({ log: { level, message, ...fields } });
}

const hooks: HandlerHooks = {};
const jobs = defineJobs(release, "0.1.0", hooks);
const app = release.createDuesweep({
  ...buildDatabaseOptions(release, JSON.parse(process.argv[2] as string)),
  jobs: jobs.all,
  recurring: "recurring.yml",
  logger: {
    debug: createLogMethod("debug"),
    info: createLogMethod("info"),
    warn: createLogMethod("warn"),
    error: createLogMethod("error"),
  },
});

const methods = { ...app, seedState: (schedule: string) => seedState(app, jobs, hooks, schedule) };
export type ReleaseMethods = Omit<typeof methods, "db" | "on" | "schedule" | `enqueue${string}`>;

createInterface({ input: process.stdin }).on("line", async (line) => {
  const { id, method, args } = JSON.parse(line);
  try {
    sendMessage({ id, result: await Reflect.apply(methods[method as keyof ReleaseMethods], app, args) });
  } catch (error) {
    sendMessage({ id, error });
  }
});
