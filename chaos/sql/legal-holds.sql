-- The rule of `contracts` excludes those that have a row in `legal_holds`.
create table contracts (
  id integer generated always as identity primary key,
  trashed_at timestamptz not null default now() - interval '1 minute'
);
create trigger audit after delete on contracts referencing old table as deleted
  execute function audit.log_deletions();

-- No foreign key, because its check would wait for the lock on the contract's row.
-- Each row is committed while its contract's handler is running: see programs/legal-holds.ts.
create table legal_holds (contract_id integer primary key);
