-- The table of the sweep with `hold_above`, and the audit that programs/approver.ts writes.
create table invoices (id integer generated always as identity primary key, trashed_at timestamptz);
create trigger audit after delete on invoices referencing old table as deleted
  execute function audit.log_deletions();

-- The records that were due, and all held, when the round's hold id was read.
create table audit.reviews (
  round integer,
  id integer,
  reviewed_at timestamptz not null default now(),
  primary key (round, id)
);

-- Written after approve() has returned.
create table audit.approvals (round integer primary key);

-- `spans_approval` is true if approve() began and succeeded while the surge's transaction was open.
create table audit.surges (
  round integer,
  phase text,
  spans_approval boolean not null default false,
  primary key (round, phase)
);
