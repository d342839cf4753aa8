// Groups the results of attempts by statement, and builds the statements that `CompletionStore` runs.

import { bigintArray, identifier, join, markPrepared, NOW, type Sql, sql } from "../../database/sql.ts";
import { type AttemptError, type AttemptResult, escapeNonAscii } from "../attempt-result.ts";
import type { ClaimedJob, ClaimToken } from "../claimed-job.ts";
import { listRepeatedSecrets, toMaskedAttemptError } from "../job-secrets.ts";
import { buildAppendErrorSql, buildArchiveCtes, buildLookupSql } from "./job-sql.ts";
import {
  buildClaimTokenCondition,
  buildFailedStageSql,
  CLEAR_RERUN_REQUEST,
  CRASHES_AFTER_INTERRUPTION,
  FAILED_FOR_NOW_UNTIL,
  IS_RERUN_REQUESTED,
} from "./job-states.ts";

/** A class for the same reason as `ClaimedJob`. */
export class Completion {
  job: ClaimedJob;
  result: AttemptResult;
  /** Set after the database has rejected the result's data. Its text is then escaped, and its delay is capped. */
  declare usesSafeForm?: boolean;

  constructor(job: ClaimedJob, result: AttemptResult) {
    this.job = job;
    this.result = result;
  }
}

type FinishedResult = Extract<AttemptResult, { kind: "finished" }>;

/** What differs between a completion and a rescue when a claimed job is requeued. */
interface RequeueExpressions {
  /** `when` clauses for `stage` that take precedence over a rerun request, and those that yield to it. */
  overridingStageCases: Sql;
  stageCases: Sql;
  /** Whether the job may have started, and so must pass its rate limit again. */
  wasInterrupted: Sql;
  attempts: Sql;
  progress: Sql;
  /** The error to append, or null. */
  error: Sql;
  /** A `from` clause whose columns the expressions use, and further columns to set from it. */
  source?: { from: Sql; valuesByColumn: Record<string, Sql> };
}

/** 1,000 years, which keeps `run_at` within the range of `timestamptz`. */
const MAX_SAFE_DELAY_MS = 1000 * 365 * 86_400_000;
const MAX_RESULT_LENGTH_PER_STATEMENT = 4_000_000;
const START_TIME_PRECISION_MS = 100;

/** A rerun request brought new arguments, to which the old attempts and steps do not apply. */
export function buildRequeueAssignments(expressions: RequeueExpressions): Sql {
  const { overridingStageCases, stageCases, wasInterrupted, attempts, progress, error, source } = expressions;
  const valuesByColumn = {
    stage: sql`case
      ${overridingStageCases}
      when ${IS_RERUN_REQUESTED} then 'scheduled'
      ${stageCases}
      when ${wasInterrupted} and rate_key is not null then 'awaiting_rate'
      else stage end`,
    attempts: sql`case when ${IS_RERUN_REQUESTED} then null else ${attempts} end`,
    progress: sql`case when ${IS_RERUN_REQUESTED} then null else ${progress} end`,
    errors: buildAppendErrorSql(error),
    ...source?.valuesByColumn,
  };
  const columns = Object.keys(valuesByColumn).map((name) => identifier(name));
  return sql`
    process_id = null, claim = null, runs_alone = null,
    (${join(columns, ", ")}) = (select ${join(Object.values(valuesByColumn), ", ")} ${source?.from ?? sql``}),
    reported_progress = case when ${IS_RERUN_REQUESTED} then null else reported_progress end,
    receipt_scope = case when ${IS_RERUN_REQUESTED} then null else receipt_scope end,
    ${CLEAR_RERUN_REQUEST}`;
}

export function groupByStatement(completions: Completion[]): Completion[][] {
  const byClaim = Map.groupBy(completions, ({ job }) => job.claim);
  return [...byClaim.values()]
    .flatMap((claimed) => [...Map.groupBy(claimed, getStatementKey).values()])
    .flatMap(splitByStartTime)
    .flatMap(splitByResultLength);
}

/** The jobs of one claim nearly always start within `START_TIME_PRECISION_MS`, and so remain one group. */
function splitByStartTime(group: Completion[]): Completion[][] {
  const getIntervalIndex = ({ job: { startDelayMs } }: Completion): number =>
    startDelayMs === null ? -1 : Math.floor(startDelayMs / START_TIME_PRECISION_MS);
  const firstIndex = getIntervalIndex(group[0] as Completion);
  if (group.every((completion) => getIntervalIndex(completion) === firstIndex)) return [group];
  return [...Map.groupBy(group, getIntervalIndex).values()];
}

/**
 * The new value of `started_at`: the earliest start in `group`, so that the statement needs no parameter for each job.
 * Jobs that did not start keep their value.
 */
function buildStartedAtSql(group: Completion[]): Sql {
  const delayMs = group.reduce(
    (minMs, { job }) => Math.min(minMs, job.startDelayMs ?? minMs),
    Number.POSITIVE_INFINITY,
  );
  const epochMs = ((group[0] as Completion).job.claim.databaseTimeMs as number) + delayMs;
  return sql`coalesce(${Number.isFinite(epochMs) ? new Date(epochMs) : null}::timestamptz, started_at)`;
}

function getResultJson({ result, usesSafeForm }: Completion): string | undefined {
  const resultJson = result.kind === "finished" ? result.resultJson : undefined;
  return usesSafeForm && resultJson ? escapeNonAscii(resultJson) : resultJson;
}

function splitByResultLength(group: Completion[]): Completion[][] {
  if (getResultJson(group[0] as Completion) === undefined) return [group];
  let totalLength = 0;
  const getStatementIndex = (completion: Completion): number => {
    totalLength += getResultJson(completion)?.length ?? 0;
    return Math.floor(totalLength / MAX_RESULT_LENGTH_PER_STATEMENT);
  };
  return [...Map.groupBy(group, getStatementIndex).values()];
}

/** A finished job's error is a parameter of the statement, so such a completion shares it with no other. */
function getStatementKey(completion: Completion): unknown {
  const { result } = completion;
  if (result.kind !== "finished") return "requeue";
  return "error" in result ? completion : result.resultJson === undefined ? result.outcome : "result";
}

/** A `with` query that stores the results of the jobs in `ended`. */
function buildStoreResultsCte(schema: Sql, group: Completion[]): Sql {
  const results = Object.fromEntries(
    group.map((completion) => [completion.job.id, getResultJson(completion)]),
  );
  const secrets = Object.fromEntries(
    group.flatMap(({ job, result }) => {
      const repeated = listRepeatedSecrets(job, (result as FinishedResult).resultJson as string);
      return repeated.length > 0 ? [[job.id, escapeNonAscii(JSON.stringify(repeated))]] : [];
    }),
  );
  // A jsonb parameter is parsed once, and its keys are found by binary search.
  return sql`
    stored as (
      insert into ${schema}.job_results (job_id, finished_at, batch_id, result, repeated_secrets)
      select id, (select ${NOW}), batch_id, (${JSON.stringify(results)}::jsonb ->> id::text)::json,
        (${JSON.stringify(secrets)}::jsonb ->> id::text)::json
      from ended
    )`;
}

export function buildFinishSql(schema: Sql, group: Completion[], result: FinishedResult): Sql {
  const first = group[0] as Completion;
  const { job } = first;
  const error = "error" in result ? JSON.stringify(toStoredError(first, result.error)) : null;
  const jobIds = bigintArray(group.map((completion) => completion.job.id));
  const isClaimed = sql`id = any(${jobIds}) and ${buildClaimTokenCondition(job.claim)}`;
  const isFinal = sql`${isClaimed} and ${IS_RERUN_REQUESTED} is not true`;
  const startedAt = buildStartedAtSql(group);
  let archive = buildArchiveCtes(schema, isFinal, result.outcome, sql`${error}`, startedAt);
  if (result.resultJson !== undefined) archive = sql`${archive}, ${buildStoreResultsCte(schema, group)}`;
  if (!job.optionalFields?.debounced)
    return markPrepared(sql`with ${archive} ${buildSummarySql(sql`ended`, group)}`);
  // The update waits for `ended`, and so sees a request that arrived just before the delete.
  return markPrepared(sql`
    with ${archive}, renewed as (
      update ${schema}.live_jobs set
        stage = 'scheduled', process_id = null, claim = null, runs_again = false,
        attempts = null, errors = null, progress = null, crashes = null, lone_crashes = null, runs_alone = null,
        reported_progress = null, receipt_scope = null, started_at = ${startedAt}
      where ${isClaimed} and id <> all(array(select id from ended))
      returning id
    ) ${buildSummarySql(sql`(select id from ended union all select id from renewed) completed`, group)}`);
}

export function buildRequeueSql(schema: Sql, group: Completion[], claim: ClaimToken): Sql {
  const failedStage = buildFailedStageSql(schema);
  const changes = group.map((completion) => [completion.job.id, toChangeRow(completion)] as const);
  const assignments = buildRequeueAssignments({
    overridingStageCases: sql`when cancelled then 'ready'`,
    stageCases: sql`
      when kind in ('retry', 'snoozed') then 'scheduled'
      when kind = 'failed' then ${failedStage}
      when kind = 'blocked' then ${schema}.first_stage(new_slot_key, new_rate_key)`,
    wasInterrupted: sql`was_interrupted`,
    attempts: sql`case when kind in ('released', 'blocked') then attempts
      else coalesce(attempts, 0) + (error is not null)::integer end`,
    progress: sql`coalesce(new_progress, progress)`,
    error: sql`error`,
    source: {
      from: sql`from jsonb_to_record(${buildLookupSql(changes, sql`job.id::text`)}) as change (
        kind text, delay_ms float8, error jsonb, was_interrupted boolean,
        new_progress json, new_slot_key text, new_rate_key text)`,
      valuesByColumn: {
        run_at: sql`case
          when ${IS_RERUN_REQUESTED} or kind in ('released', 'blocked') then run_at
          when kind = 'failed' and ${failedStage} = 'failed_for_now' then ${FAILED_FOR_NOW_UNTIL}
          else ${NOW} + coalesce(delay_ms, 0) * interval '1 millisecond' end`,
        slot_key: sql`coalesce(new_slot_key, slot_key)`,
        rate_key: sql`coalesce(new_rate_key, rate_key)`,
        crashes: sql`case when was_interrupted then ${CRASHES_AFTER_INTERRUPTION}
          when kind in ('released', 'blocked') then crashes end`,
        lone_crashes: sql`case when kind in ('released', 'blocked') then lone_crashes end`,
      },
    },
  });
  return markPrepared(sql`
    with changed as (
      update ${schema}.live_jobs job set ${assignments}, started_at = ${buildStartedAtSql(group)}
      where id = any(${bigintArray(changes.map(([id]) => id))}) and ${buildClaimTokenCondition(claim)}
      returning job.id
    ) ${buildSummarySql(sql`changed`, group)}`);
}

function toStoredError({ job, usesSafeForm }: Completion, thrown: unknown): AttemptError {
  const error = toMaskedAttemptError(job, thrown);
  if (!usesSafeForm) return error;
  return JSON.parse(JSON.stringify(error), (_, value) =>
    typeof value === "string" ? escapeNonAscii(value) : value,
  );
}

function toStoredDelayMs({ usesSafeForm }: Completion, delayMs: number): number {
  return usesSafeForm ? Math.min(delayMs, MAX_SAFE_DELAY_MS) : delayMs;
}

function toStoredKey({ usesSafeForm }: Completion, key: string | undefined): string | undefined {
  return usesSafeForm && key ? escapeNonAscii(key) : key;
}

function toChangeRow(completion: Completion): object {
  const { result } = completion;
  const change = { kind: result.kind };
  switch (result.kind) {
    case "retry":
      return {
        ...change,
        delay_ms: toStoredDelayMs(completion, result.delayMs),
        error: toStoredError(completion, result.error),
      };
    case "failed":
      return { ...change, new_progress: result.progress, error: toStoredError(completion, result.error) };
    case "snoozed":
      return { ...change, delay_ms: toStoredDelayMs(completion, result.delayMs) };
    case "blocked":
      return {
        ...change,
        new_slot_key: toStoredKey(completion, result.slotKey),
        new_rate_key: toStoredKey(completion, result.rateKey),
      };
    case "released":
      return { ...change, was_interrupted: result.wasInterrupted };
    default:
      return change;
  }
}

// Lists the ids only if a claim was lost, which is rare.
function buildSummarySql(completed: Sql, group: Completion[]): Sql {
  return sql`
    select count(*) = ${group.length} as all,
      case when count(*) < ${group.length} then (select json_agg(id::text) from ${completed}) end as ids
    from ${completed}`;
}
