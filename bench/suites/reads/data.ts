export interface DataSizes {
  liveJobCount: number;
  finishedJobCount: number;
  rowCount: number;
  entryCount: number;
}

const HANDLED_PAGE_SIZE = 1000;

export const SWEEPS_YAML = `
empty_trash:
  schedule: every hour
  sweep: { table: documents, due: trashed_at, after: 30 days, where: not legal_hold }
  job: shred
remind:
  schedule: every hour
  sweep: { table: documents, due: trashed_at, after: 23 days, repeat: once, until: 2 days }
  job: shred
expire:
  schedule: every hour
  sweep: { table: documents, due: trashed_at, after: { from: boards, via: board_id, period: keep } }
  action: delete
`;

/** `remind` has processed the rows that fell due over an hour ago. */
export const INSERT_PROCESSED_RECORDS_SQL = `
  insert into duesweep.sweep_memory (sweep, key, mark, left_due)
  select 'remind', id, extract(epoch from trashed_at), false from documents
  where trashed_at < now() - interval '23 days 1 hour' and trashed_at > now() - interval '26 days'`;

/** The pages in which `expire` has deleted as many rows as the table has. Their keys are negative. */
export function* generateHandledPages({ rowCount }: DataSizes): Generator<string[]> {
  for (let offset = 0; offset < rowCount; offset += HANDLED_PAGE_SIZE)
    yield Array.from({ length: HANDLED_PAGE_SIZE }, (_, index) => `-${offset + index + 1}`);
}

/** Each entry has a different rule. */
export function buildManyEntriesYaml({ entryCount }: DataSizes): string {
  const buildEntry = (n: number): string =>
    `board_${n}:\n  schedule: every hour\n  action: delete\n` +
    `  sweep: { table: boards, due: closed_at, after: ${n} days, where: id = ${n} }\n`;
  return Array.from({ length: entryCount }, (_, index) => buildEntry(index + 1)).join("");
}

/** The timestamps span 33 days, so a tenth of the rows are due, and more become due each day. */
export function buildRecordsSql({ rowCount }: DataSizes): string[] {
  return [
    `create table boards as
      select n::bigint as id, case when n % 100 > 0 then (30 + n % 5) * interval '1 day' end as keep, now() as closed_at
      from generate_series(1, 1000) n`,
    `create unlogged table documents as
      select n::bigint as id, now() - interval '33 days' * (1 - n / ${rowCount}.0)::float8 as trashed_at,
        n % 50 = 0 as legal_hold, (n % 1000 + 1)::bigint as board_id
      from generate_series(1, ${rowCount}) n`,
    "alter table boards add primary key (id)",
    "create index on boards (closed_at)",
    "alter table documents add primary key (id), add foreign key (board_id) references boards",
    "create index on documents (trashed_at) where trashed_at is not null",
    "create index on documents (board_id, trashed_at) where trashed_at is not null",
  ];
}

/**
 * The first `finishedJobCount` ids are a day's history. Of the live jobs the oldest 2% have failed, and the rest are
 * ready or scheduled. A tenth of the ready ones are a sweep's records.
 */
export function buildJobsSql({ liveJobCount, finishedJobCount }: DataSizes): string[] {
  const lastFailedId = finishedJobCount + Math.ceil(liveJobCount / 50);
  return [
    `insert into duesweep.finished_jobs (id, run_at, finished_at, attempts, outcome, queue, lane, name, args)
      select n, at, at, 1, 'succeeded', 'default', 'record:empty_trash', 'shred', ('{"key":"-' || n || '"}')::json
      from generate_series(1, ${finishedJobCount}) n,
        lateral (select now() - interval '23 hours' * (1 - n::float8 / ${finishedJobCount}) as at) ended`,
    `insert into duesweep.live_jobs (id, run_at, priority, stage, queue, lane, name, args, unique_key, errors)
      select n, now() + (n % 2) * interval '1 day', 0,
        case when failed then 'failed_for_now' when n % 2 = 1 then 'scheduled' else 'ready' end::duesweep.stage,
        case when record or n % 3 = 0 then 'default' else 'mail' end,
        case when record then 'record:empty_trash' else '' end,
        case when record then 'shred' else 'send' end,
        ('{"key":"' || n || '"}')::json,
        case when record then n::text end,
        case when failed then jsonb_build_array(jsonb_build_object(
          'attempt', 1, 'name', 'Error', 'message', 'Bucket ' || n % 7 || ' refused', 'at', now())) end
      from generate_series(${finishedJobCount + 1}, ${finishedJobCount + liveJobCount}) n,
        lateral (select n <= ${lastFailedId} as failed, n <= ${lastFailedId} or n % 20 = 0 as record) kind`,
  ];
}
