// Has 0.1.0 seed a database once for each suite, and gives every test its own copy.
import { cp, mkdtemp, readFile, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { basename, join } from "node:path";
import { afterAll, beforeAll, inject } from "vitest";
import { onTestFinished } from "../support/concurrent.ts";
import { createTempDirectory } from "../support/fixtures.ts";
import { createFreshDatabase } from "../support/fresh-database.ts";
import { queryOnce } from "../support/query.ts";
import { type ReleaseAppOptions, spawnReleaseApp } from "./release-app.ts";
import type { SeedResult } from "./seed.ts";

export const SERVER_LAYOUTS = ["one database", "a separate queue database"] as const;
export type Layout = (typeof SERVER_LAYOUTS)[number] | "an embedded directory";

export interface SeededState extends SeedResult {
  /** For `startReleaseWorker` and `createCurrentApp`. */
  options: ReleaseAppOptions;
}

interface Template {
  location: string;
  /** Returns the location of a copy that lasts for the current test. */
  createCopy(): Promise<string>;
  remove(): Promise<void>;
}

async function createServerTemplate(): Promise<Template> {
  const serverUrl = inject("serverUrl") as string;
  const { name, url, drop } = await createFreshDatabase(serverUrl);
  let copyCount = 0;
  return {
    location: url,
    remove: drop,
    async createCopy() {
      const copyName = `${name}_${++copyCount}`;
      await queryOnce(
        serverUrl,
        `create database ${copyName} owner ${name} template ${name} strategy file_copy`,
      );
      onTestFinished(async () => void (await queryOnce(serverUrl, `drop database ${copyName} with (force)`)));
      return Object.assign(new URL(url), { pathname: copyName }).href;
    },
  };
}

async function createEmbeddedTemplate(): Promise<Template> {
  const directory = await mkdtemp(join(tmpdir(), "duesweep-test-"));
  return {
    location: directory,
    remove: () => rm(directory, { recursive: true }),
    async createCopy() {
      const copyDirectory = join(await createTempDirectory(), basename(directory));
      await cp(directory, copyDirectory, { recursive: true });
      return copyDirectory;
    },
  };
}

/** Registers the seeding hooks in the current suite. The returned function copies the state for one test. */
export function registerSeededState(layout: Layout): () => Promise<SeededState> {
  let template: Template;
  let queueTemplate: Template | undefined;
  let yaml: string;
  let seedResult: SeedResult;

  beforeAll(async () => {
    template = await (layout === "an embedded directory" ? createEmbeddedTemplate() : createServerTemplate());
    if (layout === "a separate queue database") queueTemplate = await createServerTemplate();
    // The next tick is at least 9 hours away, in UTC and in Europe/Madrid.
    const schedule = `0 ${(new Date().getUTCHours() + 12) % 24} * * *`;
    yaml = (await readFile(join(import.meta.dirname, "recurring.yml"), "utf8")).replaceAll("DAILY", schedule);

    const release = await spawnReleaseApp({
      database: template.location,
      queueDatabase: queueTemplate?.location,
      yaml,
    });
    try {
      seedResult = await release.call("seedState", schedule);
      await release.call("stop");
    } finally {
      await release.stop();
    }
  });

  afterAll(async () => {
    await template?.remove();
    await queueTemplate?.remove();
  });

  return async () => ({
    ...seedResult,
    options: {
      database: await template.createCopy(),
      queueDatabase: await queueTemplate?.createCopy(),
      yaml,
    },
  });
}
