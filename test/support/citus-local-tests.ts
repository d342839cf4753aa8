const OWN_SQL_REASON = "has a handler whose SQL Citus rejects";
const REFUSED_RULE_REASON = "has a rule that is refused on Citus";
const EARLY_LOCK_REASON = "locks a table before the fixture can distribute it";
const TENANT_RANGE_REASON =
  "expects one index range for each tenant, which a scan across shards does not use";
const SHARD_NAME_REASON = "expects a constraint's name without its shard suffix";

/**
 * Tests that `npm run test:citus` runs on the coordinator's local tables, because the test's own SQL or its
 * subject does not apply to a distributed table. By file: a part of the test's full name, and the reason.
 */
const LOCAL_TESTS: Record<string, [namePart: string, reason: string][]> = {
  "test/citus/local-table.test.ts": [["", "tests a local table"]],
  "test/monitoring/plan-why-forecast.test.ts": [
    ["estimates the days that are too large", "expects the accuracy of a stratified sample"],
  ],
  "test/monitoring/status.test.ts": [["SQL cannot write", "uses an object that only the coordinator has"]],
  "test/sweeps/hold-count.test.ts": [["finish during the count", "uses the coordinator's advisory locks"]],
  "test/guarantees/exactly-once.test.ts": [
    ["when the connection is cut", "matches a statement that Citus does not use"],
  ],
  "test/sweeps/handlers.test.ts": [
    ["idempotencyKey is stable across retries", OWN_SQL_REASON],
    ["`until` passes between the rounds", OWN_SQL_REASON],
    ["handles each record when it becomes due", OWN_SQL_REASON],
  ],
  "test/sweeps/handler-settings.test.ts": [
    ["without undoing the synchronous commit", "expects an asynchronous commit"],
    ["is evaluated each time", OWN_SQL_REASON],
  ],
  "test/sweeps/index-usage.test.ts": [
    ["with a period for each tenant", TENANT_RANGE_REASON],
    ["when one tenant has all rows", TENANT_RANGE_REASON],
  ],
  "test/sweeps/invalid-rows.test.ts": [["a table with no key", REFUSED_RULE_REASON]],
  "test/sweeps/keyless-tables.test.ts": [["", REFUSED_RULE_REASON]],
  "test/sweeps/locks.test.ts": [
    ["200 locked rows", "expects the blocking backend's pid"],
    ["start returns under a table lock", EARLY_LOCK_REASON],
    ["status and why name a table lock", EARLY_LOCK_REASON],
    ["run waits for a table lock", EARLY_LOCK_REASON],
    ["a lock that only the work meets", EARLY_LOCK_REASON],
    ["NOWAIT error", EARLY_LOCK_REASON],
    ["does not wait for a long scan", "has a rule that sleeps, which a compilation on Citus evaluates"],
  ],
  "test/sweeps/marks.test.ts": [
    ["each tstzrange value", REFUSED_RULE_REASON],
    ["each timestamptz[] value", REFUSED_RULE_REASON],
  ],
  "test/sweeps/recheck.test.ts": [
    ["is_held", REFUSED_RULE_REASON],
    ["@!@", REFUSED_RULE_REASON],
  ],
  "test/sweeps/recipes.test.ts": [
    ["Up to five reminders", OWN_SQL_REASON],
    ["A schema for each tenant", OWN_SQL_REASON],
  ],
  "test/sweeps/tenant-schema-fallback.test.ts": [["a nested function with dynamic SQL", REFUSED_RULE_REASON]],
  "test/sweeps/tenant-schema-renames.test.ts": [
    ["after another tenant has taken the name", "has a trigger that writes to another distributed table"],
  ],
  "test/sweeps/archive/restore.test.ts": [
    ["completes a partial record", SHARD_NAME_REASON],
    ["with since restores", SHARD_NAME_REASON],
  ],
  "test/sweeps/deletion-pages.test.ts": [
    ["a table that enters the graph", "creates a trigger during the sweep"],
  ],
  "test/monitoring/deletion-check.test.ts": [
    ["prints lines and statements", REFUSED_RULE_REASON],
    ["offers a working nullify line", REFUSED_RULE_REASON],
  ],
  "test/sweeps/schema-changes.test.ts": [["may have a rule", REFUSED_RULE_REASON]],
  "test/sweeps/validation.test.ts": [["reports every invalid rule", REFUSED_RULE_REASON]],
  "test/import/targets.test.ts": [
    ["disables the idle-in-transaction timeout", "reads the coordinator's settings in its SQL"],
    ["waits for its row lock", "reads the coordinator's pg_stat_activity"],
  ],
};

/**
 * Tests that get a table with a single shard, because they need several rows in one page or lock several rows in one
 * statement. The fixture otherwise distributes by the key, so that each page has one row.
 */
const SINGLE_SHARD_TESTS: Record<string, string[]> = {
  "test/sweeps/handlers.test.ts": ["a page that snoozes", "a bulk job", "rows that a page finished"],
  "test/sweeps/limits.test.ts": ["rate is enforced across processes"],
  "test/sweeps/locks.test.ts": [""],
  "test/sweeps/pages.test.ts": [""],
  "test/sweeps/recheck.test.ts": ["repeats a bulk handler"],
  "test/sweeps/rules.test.ts": ["a large backlog"],
  "test/sweeps/schema-changes.test.ts": ["job: page"],
  "test/sweeps/schemas.test.ts": ["paging over"],
};

export function needsSingleShard(file: string, fullName: string): boolean {
  return SINGLE_SHARD_TESTS[file]?.some((namePart) => fullName.includes(namePart)) ?? false;
}

export function findLocalTestReason(file: string, fullName: string): string | undefined {
  return LOCAL_TESTS[file]?.find(([namePart]) => fullName.includes(namePart))?.[1];
}
