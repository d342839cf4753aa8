import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { onTestFinished } from "vitest";
import { parseRecurringConfig, type RecurringConfigOptions } from "../../src/config/recurring-config.ts";
import { ConfigError } from "../../src/errors.ts";

/** A minimal entry that occupies lines 1 to 3. */
export const TASK_YAML = "cleanup:\n  schedule: every hour\n  job: runCleanup\n";

/** The keys start on line 6. */
export function buildSweepYaml(...keys: string[]) {
  return `${TASK_YAML}  sweep:\n    table: notes\n${keys.map((key) => `    ${key}\n`).join("")}`;
}

export function parseConfig(text: string, options: RecurringConfigOptions = {}) {
  return parseRecurringConfig(text, { path: "recurring.yml", variables: {}, ...options });
}

export function parseFirstEntry(text: string, options: RecurringConfigOptions = {}) {
  return parseConfig(text, options).entries[0];
}

export function getConfigErrorMessage(text: string, options: RecurringConfigOptions = {}) {
  try {
    parseConfig(text, options);
  } catch (error) {
    if (error instanceof ConfigError) return error.message;
    throw error;
  }
  throw new Error("The file was accepted.");
}

/** Formats a variable reference as it appears in the file. */
export function formatVariable(expression: string) {
  return `\${${expression}}`;
}

export function createTempFile(name: string, content: string | Buffer) {
  const directory = mkdtempSync(join(tmpdir(), "duesweep-config-"));
  onTestFinished(() => rmSync(directory, { recursive: true }));
  writeFileSync(join(directory, name), content);
  return join(directory, name);
}
