import { isDeepStrictEqual } from "node:util";
import { BEGIN } from "../../database/connection.ts";
import { getErrorMessage } from "../../database/errors.ts";
import { sql } from "../../database/sql.ts";
import { toQueryExecutor } from "../../database/transaction-adapters.ts";
import type { Job } from "../../queue/job.ts";
import { throwInvalidOption, validateOptionKeys } from "../../util/validation.ts";
import { formatList, subtractLines, throwAssertionError } from "../assertion-format.ts";
import type { Sandbox } from "../sandbox/sandbox.ts";
import type { IdempotencyOptions } from "../types.ts";
import { createSnapshotReader, type DatabaseSnapshot } from "./database-snapshot.ts";
import { FaultInjector } from "./fault-injector.ts";
import { createJobExecutor, createSweepExecutor, type InlineExecutor } from "./inline-executor.ts";

interface Scenario {
  /** Follows the job's name in the failure message. */
  description: string;
  /** For each attempt, the index of the first statement that fails. */
  faultIndexes: number[];
}

/** A scenario whose result differs from that of one uninterrupted attempt. */
type IdempotencyViolation = { scenario: Scenario } & (
  | { error: unknown }
  | { expected: DatabaseSnapshot; actual: DatabaseSnapshot }
);

const NO_FAULT = Number.POSITIVE_INFINITY;
const MAX_QUOTED_STATEMENT_LENGTH = 100;

/** `otherArguments` is `[args, options]` for a job, and `[options]` for a sweep's name. */
export async function assertIdempotent(
  sandbox: Sandbox,
  subject: Job<never> | string,
  otherArguments: unknown[],
): Promise<void> {
  const isSweep = typeof subject === "string";
  const options = (otherArguments[isSweep ? 0 : 1] ?? {}) as IdempotencyOptions;
  validateOptionKeys("assertIdempotent()", options, ["ignore"]);
  const { ignore = [] } = options;
  if (!Array.isArray(ignore)) throwInvalidOption('"ignore"', "an array of names", ignore);
  const executor = isSweep
    ? await createSweepExecutor(sandbox.appContext, subject)
    : createJobExecutor(sandbox.appContext, subject, otherArguments[0]);
  const violation = await findViolation(sandbox, executor, ignore);
  if (!violation) return;

  const prefix = `"${isSweep ? subject : subject.name}" ${violation.scenario.description}`;
  if ("error" in violation)
    throwAssertionError(`${prefix}, it throws: ${getErrorMessage(violation.error)}`, violation.error);
  const { expected, actual } = violation;
  const lines = [
    ...subtractLines(expected, actual).map((line) => `- ${line}`),
    ...subtractLines(actual, expected).map((line) => `+ ${line}`),
  ];
  throwAssertionError(`${prefix}, it leaves other data (+) than one run does (-):${formatList(lines)}`);
}

/** Runs every scenario from the same initial data, in one transaction that is then rolled back. */
async function findViolation(
  sandbox: Sandbox,
  executor: InlineExecutor,
  ignoredNames: readonly string[],
): Promise<IdempotencyViolation | undefined> {
  const { queueDatabase } = sandbox.appContext;
  const connection = await queueDatabase.longRunningPool.acquire();
  try {
    await connection.query(BEGIN);
    await runWithInjector(sandbox, new FaultInjector(connection.client, NO_FAULT), async () =>
      executor.prepare?.(),
    );
    await connection.query(sql`savepoint duesweep_start`);
    const readSnapshot = await createSnapshotReader(queueDatabase, connection, ignoredNames);
    const runAttempts = async (injectors: FaultInjector[]): Promise<DatabaseSnapshot> => {
      await connection.query(sql`rollback to duesweep_start`);
      const runAttempt = executor.createJob(connection);
      for (const [index, injector] of injectors.entries())
        await runWithInjector(sandbox, injector, () => runAttempt(injector, index + 1));
      return readSnapshot();
    };
    const baseline = new FaultInjector(connection.client, NO_FAULT);
    const expected = await runAttempts([baseline]);
    for (const scenario of generateScenarios(baseline.statements)) {
      try {
        const actual = await runAttempts(
          scenario.faultIndexes.map((faultIndex) => new FaultInjector(connection.client, faultIndex)),
        );
        if (!isDeepStrictEqual(actual, expected)) return { scenario, expected, actual };
      } catch (error) {
        return { scenario, error };
      }
    }
    return undefined;
  } finally {
    await connection.rollBack();
  }
}

function* generateScenarios(statements: string[]): Generator<Scenario> {
  yield {
    description:
      'cannot be checked until its random and clock-dependent values are named in "ignore". ' +
      "Run again from the same data",
    faultIndexes: [NO_FAULT],
  };
  yield { description: "is not idempotent. Run twice", faultIndexes: [NO_FAULT, NO_FAULT] };
  for (const [index, statement] of statements.entries()) {
    const quote = statement.replace(/\s+/g, " ").slice(0, MAX_QUOTED_STATEMENT_LENGTH);
    yield {
      description: `is not idempotent. Interrupted before statement ${index + 1} of ${statements.length} (${quote}) and run again`,
      faultIndexes: [index, NO_FAULT],
    };
  }
}

/** Runs `callback` with every query and enqueue of the app routed through `injector`. */
async function runWithInjector(
  { appContext: { hooks }, dbPool }: Sandbox,
  injector: FaultInjector,
  callback: () => Promise<void>,
): Promise<void> {
  const previousInterceptor = dbPool.connectInterceptor;
  dbPool.connectInterceptor = async () => injector.createClient();
  hooks.getDefaultTransaction = () => toQueryExecutor(injector.createClient());
  try {
    await callback();
  } catch (error) {
    if (!injector.hasInjectedFault) throw error;
  } finally {
    dbPool.connectInterceptor = previousInterceptor;
    hooks.getDefaultTransaction = undefined;
    await injector.rollBackOpenTransactions();
  }
}
