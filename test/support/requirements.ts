import { describe } from "vitest";
import { hasPostgres } from "./database.ts";
import { findPostgresProgram, findProgram } from "./programs.ts";

const AVAILABILITY_CHECKS = {
  /** The shared server, for `createDatabase`. */
  postgres: () => hasPostgres,
  /** PostgreSQL's own programs, for `createCluster`. */
  initdb: () => findPostgresProgram("initdb"),
  pgbouncer: () => findProgram("pgbouncer"),
  chromium: () => findProgram("chromium"),
  git: () => findProgram("git"),
};

export type Requirement = keyof typeof AVAILABILITY_CHECKS;

/** Declares a suite that is skipped, and reported as skipped, if one of `requirements` is missing. */
export function describeIfAvailable(
  requirements: Requirement | Requirement[],
  name: string,
  suite: () => void,
): void {
  const missing = [requirements].flat().filter((requirement) => !AVAILABILITY_CHECKS[requirement]());
  if (missing.length === 0) describe(name, suite);
  else describe.skip(`${name} (needs ${missing.join(" and ")})`, suite);
}
