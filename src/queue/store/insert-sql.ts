import {
  buildAddIntervalSql,
  join,
  json,
  markPrepared,
  NOW,
  type Row,
  raw,
  type Sql,
  sql,
} from "../../database/sql.ts";
import type { EnqueueResult, InsertBatch, InsertRow } from "../insert-options.ts";
import {
  buildNewerRequestCondition,
  buildRequestSql,
  encodeCallTimes,
  type Requester,
} from "./debounce-order.ts";
import { HOLDS_UNIQUE_KEY } from "./job-states.ts";

/** The columns that every insert sets. `args` stands in that column's position, so that this can be a select list. */
export function buildInsertColumnsSql(args: Sql): Sql {
  return sql`run_at, priority, stage, queue, lane, name, ${args}, unique_key, slot_key, rate_key,
    batch_id, expires_at, meta, runs_again`;
}

export const INSERT_COLUMNS: Sql = buildInsertColumnsSql(sql`args`);

const UNIQUE_KEY = sql`(lane, unique_key) where ${HOLDS_UNIQUE_KEY}`;

export const SKIP_DUPLICATE: Sql = sql`on conflict ${UNIQUE_KEY} do nothing`;

const IS_SUPERSEDED = buildNewerRequestCondition(sql`job.debounce_request`, sql`excluded.debounce_request`);

const REQUEST_COLUMNS = ["args", "meta", "run_at", "expires_at", "debounce_request"].map(raw);

/** The latest request wins. A running job takes the new arguments when it runs again. */
const REPLACE_DUPLICATE = buildReplaceClause((column) => sql`excluded.${column}`, sql`not ${IS_SUPERSEDED}`);

/**
 * `REPLACE_DUPLICATE` for a request that commits with other writes. A running job may have missed those, so it runs
 * again even for a superseded request, with the arguments that it has.
 */
export const REPLACE_OR_REPEAT_DUPLICATE: Sql = buildReplaceClause(
  (column) =>
    sql`case when job.claim is not null and ${IS_SUPERSEDED} then job.${column} else excluded.${column} end`,
  sql`not ${IS_SUPERSEDED} or job.claim is not null and job.cancelled is not true`,
);

function buildReplaceClause(selectValue: (column: Sql) => Sql, condition: Sql): Sql {
  const assignments = REQUEST_COLUMNS.map((column) => sql`${column} = ${selectValue(column)}`);
  return sql`
    on conflict ${UNIQUE_KEY} do update set ${join(assignments, ", ")},
      runs_again = job.claim is not null,
      cancelled = null,
      stage = case when job.claim is null then excluded.stage else job.stage end,
      slot_key = case when job.claim is null then excluded.slot_key else job.slot_key end,
      rate_key = case when job.claim is null then excluded.rate_key else job.rate_key end,
      attempts = case when job.claim is not null then job.attempts end,
      progress = case when job.claim is not null then job.progress end,
      reported_progress = case when job.claim is not null then job.reported_progress end,
      receipt_scope = case when job.claim is not null then job.receipt_scope end
    where ${condition}`;
}

/** The columns that an insert selects from the new jobs, and how to parse them. */
export interface InsertResultMapper<Result> {
  buildColumns(batch: InsertBatch): Sql;
  parse(batch: InsertBatch, row: Row): Result;
  /** Corrects `result` for jobs that were deleted again before the commit. Each row has a job's `id`. */
  omitDeleted(result: Result, deletedRows: Row[]): Result;
}

/** One result for each row, in their order. */
export const PER_JOB_RESULTS: InsertResultMapper<EnqueueResult[]> = {
  buildColumns: ({ onConflict }) =>
    sql`string_agg(id::text, ',') as ids, ${onConflict ? sql`json_agg(unique_key)` : sql`null`}::text as keys`,
  parse({ items, onConflict }, row) {
    const { ids, keys } = row as { ids: string | null; keys: string | null };
    const idList = ids?.split(",") ?? [];
    if (!onConflict) return idList.map((id) => ({ id, isNew: true }));

    const idsByKey = new Map(
      (JSON.parse(keys ?? "[]") as string[]).map((key, index) => [key, idList[index]]),
    );
    return items.map(({ uniqueKey = "" }) => {
      const id = idsByKey.get(uniqueKey) ?? null;
      idsByKey.delete(uniqueKey);
      return { id, isNew: id !== null };
    });
  },
  omitDeleted(results, deletedRows) {
    const deletedIds = new Set(deletedRows.map(({ id }) => id));
    return results.map((result) => (deletedIds.has(result.id) ? { id: null, isNew: false } : result));
  },
};

export const NEW_JOB_COUNT: InsertResultMapper<number> = {
  buildColumns: () => sql`count(*)::text as count`,
  parse: (_, { count }) => Number(count),
  omitDeleted: (count, deletedRows) => count - deletedRows.length,
};

/** What an insert adds for `debounce_request` or `batch_condition`. Other inserts leave it out, and pay nothing. */
type RequestFragments = Record<"column" | "value" | "source" | "alias", Sql>;

const NO_REQUEST: RequestFragments = { column: sql``, value: sql``, source: sql``, alias: sql`` };

function buildRequestFragments(schema: Sql, requester: Requester, items: InsertRow[]): RequestFragments {
  return {
    column: sql`, debounce_request`,
    value: sql`, ${buildRequestSql(schema, requester, sql`call_time_us::bigint`)}`,
    source: sql`, json_array_elements_text(${encodeCallTimes(items.map((item) => item.calledAtMs))})`,
    alias: sql`, call_time_us`,
  };
}

function buildConditionFragments(batchCondition: string | undefined): RequestFragments {
  if (!batchCondition) return NO_REQUEST;
  return { ...NO_REQUEST, column: sql`, batch_condition`, value: sql`, ${batchCondition}::text` };
}

/** Parameters and results are all text, so that any driver's transaction can run it. */
export function buildInsertSql(schema: Sql, batch: InsertBatch, selectList: Sql, requester: Requester): Sql {
  const { placement: params, onConflict } = batch;
  const items = onConflict === "replace" ? keepLatestPerKey(batch.items) : batch.items;
  const encodeColumn = (key: keyof InsertRow): Sql =>
    json(items[0]?.[key] === undefined ? [] : items.map((item) => item[key]));
  const isScheduled = params.at !== undefined || params.delay !== undefined;
  const initialStage = params.followsBatch ? "awaiting_batch" : isScheduled ? "scheduled" : null;
  const now = buildAddIntervalSql(NOW, sql`${params.delay ?? "0"}::text::interval`);
  const request =
    onConflict === "replace"
      ? buildRequestFragments(schema, requester, items)
      : buildConditionFragments(params.batchCondition);

  const insert = sql`
    insert into ${schema}.live_jobs as job (id, ${INSERT_COLUMNS}${request.column})
    select
      item.id, shared.run_at, shared.priority, coalesce(shared.stage, ${schema}.first_stage(slot_key, rate_key)),
      ${params.queue}::text, ${params.lane}::text, ${params.name}::text, args, unique_key, slot_key, rate_key,
      shared.batch_id, shared.expires_at, shared.meta, shared.runs_again${request.value}
    from shared, (
      select nextval('${schema}.job_ids') as id, *
      from rows from (
        json_array_elements(${`[${items.map((item) => item.args).join(",")}]`}::text::json),
        json_array_elements_text(${encodeColumn("uniqueKey")}),
        json_array_elements_text(${encodeColumn("slotKey")}),
        json_array_elements_text(${encodeColumn("rateKey")})${request.source}
      ) as given (args, unique_key, slot_key, rate_key${request.alias})
    ) item`;
  const shared = sql`
    shared as materialized (
      select run_at, ${buildAddIntervalSql(sql`run_at`, sql`${params.expiresIn}::text::interval`)} as expires_at,
        ${params.priority}::text::integer as priority, ${initialStage}::text::${schema}.stage as stage,
        ${params.batchId}::text::uuid as batch_id, ${params.meta}::text::json as meta,
        ${onConflict === "replace" ? false : null}::text::boolean as runs_again,
        ${schema}.commit_durably()
      from (select coalesce(${params.at}::text::timestamptz, ${now}) as run_at) given)`;

  if (!onConflict) {
    return markPrepared(
      sql`with ${shared}, inserted as (${insert} returning id) select ${selectList} from inserted`,
    );
  }
  const replaceClause = requester.isTransactional ? REPLACE_OR_REPEAT_DUPLICATE : REPLACE_DUPLICATE;
  // Taking keys in one order keeps two callers with overlapping lists from deadlocking.
  return markPrepared(sql`
    with ${shared}, inserted as (
      ${insert} order by unique_key collate "C", item.id
      ${onConflict === "skip" ? SKIP_DUPLICATE : replaceClause}
      returning id, unique_key, xmax = 0 as is_new)
    select ${selectList} from inserted where is_new`);
}

/**
 * Inserts jobs that differ in queue, lane or name, and have no unique key or batch. `source` is a query with the columns
 * `run_at`, `priority`, `stage`, `queue`, `lane`, `name`, `args`, `slot_key`, `rate_key` and `expires_in`.
 */
export function buildInsertFromQuerySql(schema: Sql, source: Sql): Sql {
  return sql`
    insert into ${schema}.live_jobs (run_at, priority, stage, queue, lane, name, args, slot_key, rate_key, expires_at)
    select run_at, priority, stage, queue, lane, name, args, slot_key, rate_key,
      ${buildAddIntervalSql(sql`run_at`, sql`expires_in`)}
    from (${source}) source`;
}

function keepLatestPerKey(items: InsertRow[]): InsertRow[] {
  const inCallOrder = items.toSorted((one, other) => (one.calledAtMs ?? 0) - (other.calledAtMs ?? 0));
  return [...new Map(inCallOrder.map((item) => [item.uniqueKey, item])).values()];
}
