-- The mark of a `once_per` value that is not a time: 64 bits of the SHA-256 of its text. The SET clauses
-- fix every setting that changes how a type prints.
create function :schema.hash_value(value anyelement) returns numeric
language sql stable strict
set timezone = 'UTC' set datestyle = 'ISO, YMD' set intervalstyle = 'postgres'
set extra_float_digits = 1 set bytea_output = 'hex' set lc_monetary = 'C'
as $$
  select ('x' || encode(sha256(convert_to(value::text, 'UTF8')), 'hex'))::bit(64)::bigint::numeric
$$;

-- Records that a handler or action has started and not finished: after a failed attempt, again() or snooze().
create table :schema.sweep_progress (
  sweep text collate "C" not null,
  key text collate "C" not null,
  -- The record's remembered value and its due value as last read, from which a pass detects a new date.
  mark numeric,
  due_mark numeric,
  -- The value from which `idempotencyKey` is derived.
  occasion text not null,
  -- The number of rounds that have committed work.
  rounds integer not null,
  primary key (sweep, key)
);

-- Records that ended as neither handled nor skipped. `job_id` is null where no job has this outcome.
create table :schema.record_outcomes (
  sweep text collate "C" not null,
  key text collate "C" not null,
  outcome text not null check (outcome in ('partial', 'intercepted')),
  rounds integer,
  job_id bigint,
  recorded_at timestamptz not null default :now
);

alter table :schema.record_outcomes replica identity full;
create index record_outcomes_by_key on :schema.record_outcomes (sweep, key);
create index record_outcomes_by_time on :schema.record_outcomes (sweep, recorded_at);

-- Under a rule without `due`, the row version (xmin) that was left due. Null matches every version.
alter table :schema.sweep_memory add left_due_xmin bigint;

create function :schema.remember_left_due(sweep text, key text, mark numeric, row_version bigint) returns text
language plpgsql as $$
#variable_conflict use_column
begin
  insert into :schema.sweep_memory (sweep, key, mark, left_due, left_due_xmin)
  values (remember_left_due.sweep, remember_left_due.key, remember_left_due.mark, true, row_version)
  on conflict (sweep, key) do update
  set mark = excluded.mark, left_due = true, left_due_xmin = row_version, remembered_at = excluded.remembered_at;
  return remember_left_due.key;
end $$;

-- Resets every setting and applies the given ones to the session. Two settings keep their value until the
-- transaction ends: an enqueue may have turned synchronous_commit on, and the idle timeout bounds the row lock.
create function :schema.restore_settings(setting_names text[], setting_values text[]) returns void
language plpgsql as $$
declare
  commit_mode pg_catalog.text := pg_catalog.current_setting('synchronous_commit');
  idle_timeout pg_catalog.text := pg_catalog.current_setting('idle_in_transaction_session_timeout');
begin
  reset all;
  -- An assignment bypasses the executor, which PERFORM would start for each call.
  for setting_index in 1 .. cardinality(setting_names) loop
    setting_values[setting_index] :=
      pg_catalog.set_config(setting_names[setting_index], setting_values[setting_index], false);
  end loop;
  commit_mode := pg_catalog.set_config('synchronous_commit', commit_mode, true);
  idle_timeout := pg_catalog.set_config('idle_in_transaction_session_timeout', idle_timeout, true);
end $$;
