import { inspect, isDeepStrictEqual } from "node:util";
import type { AnyJob } from "../app/settings.ts";
import { getJob } from "../entries/compile-entries.ts";
import { ConfigError } from "../errors.ts";
import { parseDuration } from "../schedule/duration.ts";
import { validateOptionKeys } from "../util/validation.ts";
import { formatList, throwAssertionError } from "./assertion-format.ts";
import type { JobSpy } from "./job-spy.ts";
import { encodeKey } from "./record-assertions.ts";
import { type EnqueuedJob, listEnqueuedJobs } from "./sandbox/queries.ts";
import type { Sandbox } from "./sandbox/sandbox.ts";
import type { EnqueuedMatch, JobRef, Key, TestApp } from "./types.ts";

type JobAssertions = Pick<
  TestApp,
  "enqueued" | "performed" | `assert${"" | "Not"}${"Enqueued" | "Performed"}`
>;
type Expectation = EnqueuedMatch & { count?: number };

/** A job that is enqueued or was performed. */
interface ObservedJob {
  id: string;
  name: string;
  args: unknown;
}

const DELAY_TOLERANCE_MS = 60_000;

export function createJobAssertions({ appContext, clock }: Sandbox, spy: JobSpy): JobAssertions {
  const { queueDatabase, settings } = appContext;

  // Throws for a job that cannot occur, on which a negative assertion would always pass.
  function resolveRegisteredJob(jobRef: JobRef): AnyJob {
    const name = typeof jobRef === "string" ? jobRef : jobRef?.name;
    const job = getJob(settings.jobs, String(name));
    if (job.kind !== "bulk") return job;
    throw new ConfigError(
      `"${name}" is a bulk job, which enqueues no job per record. Assert on the report that drain() returns.`,
    );
  }

  // A job that only another process runs can still be enqueued here.
  function resolveEnqueuedJob(jobRef: JobRef): AnyJob {
    return typeof jobRef === "object" && jobRef.kind === "job" ? jobRef : resolveRegisteredJob(jobRef);
  }

  async function assertEnqueued(jobRef: JobRef, expected: Expectation = {}): Promise<void> {
    validateOptionKeys("assertEnqueued()", expected, ["args", "queue", "priority", "delay", "count"]);
    const job = resolveEnqueuedJob(jobRef);
    const enqueuedJobs = await listEnqueuedJobs(queueDatabase);
    const expectedRunAt =
      expected.delay === undefined ? undefined : await clock.getTimeAfter(parseDuration(expected.delay));
    const matchesDelay = ({ runAt }: EnqueuedJob): boolean =>
      !expectedRunAt || Math.abs(runAt.getTime() - expectedRunAt.getTime()) <= DELAY_TOLERANCE_MS;
    const matchCount = filterJobs(enqueuedJobs, job, expected).filter(matchesDelay).length;
    assertMatchCount("enqueued", job.name, expected, matchCount, enqueuedJobs);
  }

  function assertPerformed(jobRef: JobRef, expected: Expectation = {}): void {
    validateOptionKeys("assertPerformed()", expected, ["args", "queue", "count"]);
    const job = resolveRegisteredJob(jobRef);
    const matchCount = filterJobs(spy.performedJobs, job, expected).length;
    assertMatchCount("performed", job.name, expected, matchCount, spy.performedJobs);
  }

  return {
    enqueued: async (job) =>
      filterJobs(await listEnqueuedJobs(queueDatabase), job === undefined ? job : resolveEnqueuedJob(job)),
    performed: (job) => filterJobs(spy.performedJobs, job === undefined ? job : resolveRegisteredJob(job)),
    assertEnqueued,
    assertNotEnqueued: (job, match) => assertEnqueued(job, { ...match, count: 0 }),
    assertPerformed,
    assertNotPerformed: (job, match) => assertPerformed(job, { ...match, count: 0 }),
  };
}

function assertMatchCount(
  verb: "enqueued" | "performed",
  jobName: string,
  { count: expectedCount, ...match }: Expectation,
  actualCount: number,
  observedJobs: ObservedJob[],
): void {
  if (expectedCount === undefined ? actualCount > 0 : actualCount === expectedCount) return;
  const condition = Object.keys(match).length > 0 ? ` with ${formatValue(match)}` : "";
  const lines = observedJobs.map(({ id: _, name, ...details }) => `${name} ${formatValue(details)}`);
  throwAssertionError(
    `Expected ${expectedCount ?? "at least 1"} of "${jobName}" to be ${verb}${condition}, but found ${actualCount}. ` +
      `The ${verb} jobs are:${formatList(lines)}`,
  );
}

function formatValue(value: unknown): string {
  return inspect(value, { depth: 6, breakLength: Infinity, compact: true });
}

/** Returns the `observedJobs` that are instances of `job`, if it is defined, and that have the given fields. */
function filterJobs<Observed extends ObservedJob>(
  observedJobs: Observed[],
  job: AnyJob | undefined,
  { args, queue, priority }: EnqueuedMatch = {},
): Observed[] {
  const storedArgs = job?.kind === "record" ? encodeKeyArgument(args) : args;
  const fields = { name: job?.name, queue, priority, args: storedArgs };
  const expected = Object.fromEntries(Object.entries(fields).filter(([, value]) => value !== undefined));
  return observedJobs.filter((observedJob) => matchesSubset(observedJob, expected));
}

// `{ key: 1 }` would never equal the stored string "1", so a negative assertion would always pass.
function encodeKeyArgument(args: unknown): unknown {
  return isPlainObject(args) && "key" in args ? { ...args, key: encodeKey(args.key as Key) } : args;
}

function matchesSubset(actual: unknown, expected: unknown): boolean {
  if (!isPlainObject(actual) || !isPlainObject(expected)) return isDeepStrictEqual(actual, expected);
  return Object.entries(expected).every(([key, value]) => matchesSubset(actual[key], value));
}

function isPlainObject(value: unknown): value is Record<string, unknown> {
  return Object.prototype.toString.call(value) === "[object Object]";
}
