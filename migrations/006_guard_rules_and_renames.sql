-- `fingerprint` and `rule` are what the running processes last agreed on. Records are handled only under the
-- accepted rule, which an edit becomes once `on_rule_change` or an approval has let it through.
alter table :schema.sweeps
  add accepted_fingerprint text,
  add accepted_rule jsonb,
  -- The rule before an approved edit, for as long as records outside that approval are held.
  add baseline_rule jsonb,
  -- The names of the columns from which the keys in `sweep_memory` were built.
  add memory_key jsonb,
  add hold_reason text check (hold_reason in ('hold_above', 'rule_change')),
  add held_at timestamptz,
  -- A pass that finds further records during a hold stores them under the next id, so the open hold is the
  -- range from `first_hold_id` to `last_hold_id`. `first_held_due` is the count under the first.
  add first_hold_id bigint,
  add first_held_due bigint,
  add last_hold_id bigint not null default 0,
  add approved_hold_ids int8multirange not null default '{}';

update :schema.sweeps set accepted_fingerprint = fingerprint, accepted_rule = coalesce(rule, (
  select change.rule from :schema.rule_changes change
  where change.sweep = name and change.rule is not null order by id desc limit 1));

-- A trigger, so that these invariants also bind a worker of version 0.1.0, which knows only the older columns.
create function :schema.enforce_sweep_invariants() returns trigger
language plpgsql as $$
begin
  -- An upsert fires the INSERT trigger first, and takes `excluded` from its result.
  if tg_op = 'INSERT' and exists (select from :schema.sweeps where name = new.name) then
    return new;
  end if;
  if tg_op = 'UPDATE' and new.fingerprint is distinct from old.fingerprint then
    new.held_due := null;
    new.approved := 0;
    new.approved_hold_ids := '{}';
  end if;
  if new.held_due is null then
    new.hold_reason := null;
    new.first_hold_id := null;
    new.first_held_due := null;
  end if;
  new.in_force := new.in_force and (new.fingerprint = new.accepted_fingerprint) is true;
  return new;
end $$;

create trigger enforce_invariants before insert or update on :schema.sweeps
for each row execute function :schema.enforce_sweep_invariants();

create table :schema.held_records (
  sweep text collate "C" not null,
  key text collate "C" not null,
  hold_id bigint not null,
  primary key (sweep, key)
);

-- What the earlier attempts of a pass have selected and enqueued, so that `limit` and `per` survive a restart.
create table :schema.pass_checkpoints (
  sweep text collate "C" not null,
  id bigint generated always as identity,
  job_id bigint not null,
  started_at timestamptz not null,
  keys json not null,
  tenants json not null,
  enqueued bigint not null,
  primary key (sweep, id)
);

-- The entries of recurring.yml that have been seen, from which a rename is recognized.
create table :schema.entries (
  name text collate "C" primary key,
  -- Goes into idempotency keys, and stays through renames. Null while a new entry waits for a rename.
  original_name text collate "C" unique,
  former_names jsonb not null default '[]',
  signature jsonb not null,
  is_removed boolean not null default false,
  -- Why a new entry waits.
  wait_reason text
);

insert into :schema.entries (name, original_name, signature, is_removed)
select name, name,
  jsonb_strip_nulls(jsonb_build_object(
    'table', accepted_rule #> '{sweep,table}', 'due', accepted_rule #> '{sweep,due}'
  )) || jsonb_build_object('work', accepted_rule -> 'work'),
  rule is null
from :schema.sweeps where accepted_rule is not null;
