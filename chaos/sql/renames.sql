-- The tables of the renamed entries, and their audit.
-- `reminders` is swept under `repeat: once`. Its handler snoozes in workers older than `min_generation`.
create table reminders (
  id integer generated always as identity primary key,
  trashed_at timestamptz not null default now() - interval '1 minute',
  min_generation integer not null default 0
);

-- `archives` is swept by a delete action, which is paused until the faults have ended.
create table archives (
  id integer generated always as identity primary key,
  trashed_at timestamptz not null default now() - interval '1 minute',
  expired_at timestamptz generated always as (trashed_at) stored
);
create trigger audit after delete on archives referencing old table as deleted
  execute function audit.log_deletions();

create table audit.renames (generation integer primary key);

-- One row for each committed call of a reminder's handler, including those that snooze.
create table audit.reminder_calls (
  id integer not null,
  idempotency_key text not null,
  is_processed boolean not null,
  generation integer not null default current_setting('chaos.generation')::integer
);
create index on audit.reminder_calls (id);

-- Written before resume() is called.
create table audit.resumes (requested_at timestamptz not null default now());
