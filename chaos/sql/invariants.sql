-- Each view in this schema lists the violations of one invariant. None uses duesweep's predicate or sweep_memory.
create schema violation;

create view violation.processed_after_restore as
select * from audit.record_actions where trashed_at is null;

create view violation.processed_early as
select * from audit.record_actions where trashed_at + period > acted_at;

-- A worker takes part in rule reconciliation from the end of start() until it deregisters or its lease expires.
-- The rule of `invoices` has no period, so workers never disagree on it.
create view violation.processed_during_rule_conflict as
with participant as materialized (
  select process, period, min(started_at) as since, coalesce(min(left_at), 'infinity') as until
  from audit.starts join queue.memberships using (process) group by process, period
), record_action as (
  select sweep, process, period, began, max(acted_at) as acted_at, count(*) as records
  from audit.record_actions where sweep <> 'invoices' group by sweep, process, period, began
)
select record_action.*, participant.process as conflicting_process, participant.period as conflicting_period
from record_action join participant on participant.period <> record_action.period
  and participant.since < record_action.began and record_action.acted_at < participant.until;

create view violation.effect_not_exactly_once as
select 'documents' as sweep, id, coalesce(effects, 0) as effects, deletions
from (select id, count(*) as effects from audit.effects group by id) written
full join (select id, count(*) as deletions from audit.record_actions where sweep = 'documents' group by id) deleted using (id)
where (effects, deletions) is distinct from (1, 1)
union all
select 'notices', id, count(*), null from audit.record_actions where sweep = 'notices'
group by id, trashed_at having count(*) > 1;

-- A commit that a crash undid must not have been reported. It would be reported again.
create view violation.reported_done_twice as
select key, count(*) from queue.finished_records where lane = 'record:documents' and outcome = 'succeeded'
group by key having count(*) > 1;

create view violation.due_and_unprocessed as
select * from (
  select 'documents' as sweep, * from documents
  union all select 'drafts', * from drafts
  union all select 'contracts', * from contracts where id not in (select contract_id from legal_holds)
  union all select 'exports', id, trashed_at from exports
  union all select 'archives', id, trashed_at from archives
  union all select 'reminders', id, trashed_at from reminders
    where id not in (select id from audit.reminder_calls where is_processed)
  union all select 'notices', * from notices notice where not exists (
    select from audit.record_actions record_action
    where sweep = 'notices' and record_action.id = notice.id and record_action.trashed_at = notice.trashed_at)
) record
where trashed_at < (select faults_ended_at from audit.parameters) and not exists (
  select from queue.live_jobs
  where state = 'failed' and split_part(lane, '_', 1) = 'record:' || sweep and key = record.id::text);

-- A reminder's due value never changes, so it is processed once and has one key, under all of its entry's names.
create view violation.processed_again as
select id, array_agg(generation) as generations from audit.reminder_calls where is_processed
group by id having count(*) > 1;

create view violation.idempotency_key_changed as
select id, array_agg(distinct idempotency_key) as keys from audit.reminder_calls
group by id having count(distinct idempotency_key) > 1;

-- The pause precedes the table's first row.
create view violation.deleted_while_paused as
select * from audit.record_actions
where sweep = 'archives' and not exists (select from audit.resumes where requested_at < acted_at);

-- Invoices fall due only in transactions that exceed `hold_above`, so none is ever within the threshold.
create view violation.deleted_without_review as
select * from audit.record_actions record_action
where sweep = 'invoices' and not exists (select from audit.reviews where id = record_action.id and reviewed_at < acted_at);

-- An approved record that is still due, or that needed a second review. An approval ends once its record has
-- a job, so a record whose job `emptied-queue` deleted is correctly held again.
create view violation.approved_and_not_deleted as
select round, id from audit.approvals join audit.reviews review using (round)
where id not in (select id from queue.deleted_invoice_jobs) and (
  id in (select id from invoices where trashed_at is not null)
  or exists (select from audit.reviews later where later.id = review.id and later.round > review.round));

-- No hold is written after its contract's handler has returned, so none is too late.
create view violation.deleted_under_legal_hold as
select contract_id from legal_holds except select id from contracts;

-- `erased_at` is the start of the account's last batch.
create view audit.erasures as
select expected.*, account.id is null as is_erased, account.erase_at,
  interruption is not null and not is_reverted as is_retained,
  (select max(began) from audit.erasure_batches where account_id = expected.id) as erased_at
from audit.accounts expected left join accounts account using (id);

-- An erased account has no row left, and its payment remains without a reference. Any other is unchanged.
-- `deletion_state` and `last_batch_age` distinguish an erasure that is still running from one that was abandoned.
create view violation.account_partly_erased as
select id, is_archived, is_erased, interruption, is_reverted,
  (select min(state::text) from duesweep.deletions where key = id::text) as deletion_state,
  now() - erased_at as last_batch_age
from audit.erasures
where audit.compute_checksum(id) <> case when is_erased then 0 else checksum end
  or id not in (select original_account_id from payments);

create view violation.retained_account_erased as
select id, is_archived, interruption from audit.erasures where is_erased and is_retained;

create view violation.erasure_unfinished as
select id::text as key, 'due' as state from audit.erasures
where not is_erased and not is_retained and id::text not in (
  select key from queue.live_jobs where lane like 'record:%accounts' and state = 'failed' and error_name = 'Crash')
union all
select key, state from duesweep.deletions
union all
select key, 'copies' from duesweep.archived_rows
union all
-- With `queueDatabase`, these jobs are still in the outbox.
select args ->> 'path', 'file job' from duesweep.live_jobs where name = 'removeFile';

create view audit.files as
select unnest(paths) as path, is_erased, is_archived, erased_at from audit.erasures;

create view violation.file_job_not_exactly_once as
select path, is_erased, count(inserted_at) as job_count from audit.files full join queue.file_jobs using (path)
group by path, is_erased having count(inserted_at) is distinct from is_erased::integer;

create view violation.file_job_inserted_early as
select path, erased_at, inserted_at from audit.files join queue.file_jobs using (path)
where inserted_at < erased_at + is_archived::integer * (select archive_period from audit.parameters);

-- An erased account has one entry, with the counts of all its batches. Any other account has none.
create view violation.audit_log_mismatch as
with expected as (
  select case when is_archived then 'archived_accounts' else 'accounts' end as sweep, id::text as key,
    'handled' as outcome, row_counts
  from audit.erasures where is_erased
), actual as (
  select sweep, key, outcome, row_counts::jsonb
  from duesweep.audit_log join duesweep.audit_rules rule on rule.id = rule_id where sweep like '%accounts'
)
select 'missing' as problem, * from (table expected except all table actual) entry
union all
select 'unexpected', * from (table actual except all table expected) entry;

create view audit.probe_latencies as
select fault, fault_started_at, min(recorded_at) - requested_at as latency
from audit.probes probe left join audit.runs using (trace_id) group by probe.trace_id;

-- On a loaded machine a lease can expire without a fault, so a quarter of a fault's probes may be late.
create view violation.unrelated_jobs_delayed as
select * from (
  select fault, fault_started_at, count(*) as probe_count, max(latency) as max_latency,
    count(*) filter (where latency is null or latency > max_probe_latency) as late_count
  from audit.probe_latencies, audit.parameters group by fault, fault_started_at
) fault where late_count > probe_count / 4;

create view violation.race_never_occurred as
select * from audit.missing_races;

-- Failing every job would satisfy the other invariants. No fault lasts long enough to exhaust a job's attempts,
-- but three crashes can be attributed to one job by chance.
create view violation.healthy_work_failed as
select * from queue.live_jobs
where state = 'failed' and error <> 'This document always fails.' and error_name <> 'Crash'
  and not (lane like 'record:%accounts' and error like '%is protected%'
    and key in (select account_id::text from attachments where legal_hold));

create view violation.rolled_back_job_ran as
select * from audit.runs run where not exists (select from audit.enqueues where trace_id = run.trace_id);

create view violation.job_lost as
select trace_id from audit.enqueues
except select trace_id from audit.runs
except select trace_id from queue.deleted_jobs
except select trace_id from queue.live_jobs;

create view violation.job_stuck as
select * from queue.live_jobs where trace_id is not null and state <> 'failed';

-- Only the rescuer may change another process's job. It requeues it in the transaction that deregisters the owner.
create view violation.changed_without_claim as
select * from queue.non_owner_writes where not (operation = 'UPDATE' and exists (
  select from queue.memberships where process_id = owner_id and left_in_transaction = transaction));

-- A job that ran twice, or whose row was deleted, may have kept running without its claim, outside any limit.
create view audit.concurrency as
with run as (
  select min(key) as key, min(began) as began, min(ended) as ended from audit.runs
  where job = 'exclusive' and trace_id not in (select trace_id from queue.deleted_jobs)
  group by trace_id having count(*) = 1
)
select key, moment, sum(change) over (partition by key order by moment) as running
from (select key, began as moment, 1 as change from run union all select key, ended, -1 from run) changes;

create view violation.concurrency_limit_exceeded as
select * from audit.concurrency where running > (select max_concurrency from audit.parameters);

-- A requeued job has already consumed its rate token, so only its first claim counts.
create view audit.rate as
with claim as materialized (
  select min(began) as began, min(claimed_at) as claimed_at from queue.metered_claims group by job_id
)
select began, (
  select count(*) from claim later where later.began >= claim.began and later.claimed_at < claim.began + '1 second'
) as starts
from claim;

create view violation.rate_limit_exceeded as
select * from audit.rate where starts > (select max_starts_per_second from audit.parameters);

create view audit.metrics as
select
  (select count(*) from audit.record_actions where sweep = 'drafts') as "records deleted by the action",
  (select count(*) from audit.record_actions where sweep = 'documents') as "records deleted by the handler",
  (select count(*) from audit.record_actions where sweep = 'notices') as "records handled under repeat: once",
  (select count(*) from legal_holds) as "legal holds committed during a handler",
  (select count(*) from audit.record_actions where sweep = 'contracts') as "records deleted by the sweep with legal holds",
  (select count(*) from audit.renames) as "renames",
  (select count(*) from audit.reminder_calls where is_processed) as "records processed by the renamed sweep",
  (select count(*) from audit.record_actions where sweep = 'archives') as "records deleted by the paused and renamed sweep",
  (select count(*) from audit.approvals) as "approvals",
  (select count(*) from audit.record_actions where sweep = 'invoices') as "records deleted under hold_above",
  (select count(*) from invoices where trashed_at is null) as "held records restored",
  (select count(*) from audit.erasures where is_erased) as "accounts erased",
  (select count(*) from audit.erasures where not is_erased) as "accounts retained",
  (select count(distinct (account_id, began)) from audit.erasure_batches) as "erasure batches",
  (select count(*) from audit.accounts where was_partial) as "cancellations and legal holds between batches",
  (select count(account_id) from audit.erasure_kills) as "workers killed between batches",
  (select count(*) from queue.file_jobs) as "file jobs",
  (select string_agg(fault || ' ' || round(extract(epoch from latency), 1) || ' s', ', ' order by fault)
    from (select fault, max(latency) as latency from audit.probe_latencies group by fault) fault) as "max probe latency",
  (select count(*) from queue.finished_records where outcome = 'skipped') as "record jobs skipped by the re-check",
  (select count(*) from queue.live_jobs where state = 'failed' and lane like 'record:%') as "records visibly failed",
  (select count(*) from audit.enqueues) as "jobs committed",
  (select count(*) from audit.rollbacks) as "writer's transactions rolled back",
  (select count(*) - count(distinct trace_id) from audit.runs) as "repeated runs of plain jobs",
  (select count(*) from queue.live_jobs where state = 'failed' and lane = '') as "plain jobs visibly failed",
  (select count(*) from queue.deleted_jobs) as "plain jobs in the table when it was emptied",
  (select count(*) from queue.non_owner_writes) as "jobs rescued from other processes",
  (select max(running) from audit.concurrency) as "max concurrency under one key",
  (select max(starts) from audit.rate) as "max starts per second under the rate";
