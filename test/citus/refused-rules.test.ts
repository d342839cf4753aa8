import { expect, test } from "vitest";
import { buildEntryYaml, useFixture } from "../sweeps/fixture.ts";
import { NOTES, NOTES_SQL } from "./sweep-fixture.ts";

const fixture = useFixture();

const HOLDS = "create table holds (tenant integer, note_id integer);";
const HOLD_RULE = `${NOTES}, where: "not exists (select 1 from holds where note_id = notes.id)"`;
const IS_HELD = `create function is_held(integer) returns boolean language plpgsql stable
  as 'begin return exists (select 1 from public.holds where note_id = $1); end';`;

test.each([
  {
    name: "a subquery on a table that is not co-located",
    setup: `${HOLDS} select create_distributed_table('holds', 'note_id')`,
    sweep: HOLD_RULE,
    cause: "co-located",
  },
  {
    name: "a function that reads a local table",
    setup: `${HOLDS} ${IS_HELD} select citus_add_local_table_to_metadata('holds')`,
    sweep: `${NOTES}, where: not is_held(id)`,
    cause: "Citus cannot run the rule",
  },
  {
    name: "a function that reads a distributed table",
    setup: `${HOLDS} ${IS_HELD} select create_distributed_table('holds', 'tenant')`,
    sweep: `${NOTES}, where: not is_held(id)`,
    cause: "Citus cannot run the rule",
  },
  {
    name: "an assignment that calls a stable function on a column",
    work: `action: { set: { touched: 1, due_at: { sql: "due_at + interval '1 month'" } } }`,
    cause: '"set.due_at": STABLE functions',
  },
  {
    name: "an assignment that calls a volatile function",
    work: `action: { set: { due_at: null, touched: { sql: "(random() * 10)::integer" } } }`,
    cause: '"set.touched": functions used in UPDATE queries on distributed tables must not be VOLATILE',
  },
  {
    name: "a table with a rewrite rule",
    setup: "create rule keep as on delete to notes do instead nothing",
    cause: 'rewrite rule "keep"',
  },
  {
    name: "a table without a key",
    setup: "alter table notes drop constraint notes_pkey",
    cause: "no primary key",
  },
  {
    name: "a key without the distribution column",
    setup: "set local citus.allow_unsafe_constraints = on; alter table notes add unique (id)",
    sweep: `${NOTES}, key: id`,
    cause: 'distribution column "tenant"',
  },
  {
    name: "a role that may not insert",
    setup: "revoke insert on notes from current_user",
    cause: "INSERT privilege",
  },
  {
    name: "a once_per value that depends on the time zone",
    sweep: `${NOTES}, repeat: once, until: forever, once_per: "tstzrange(due_at, null)"`,
    work: "action: { set: { touched: 1 } }",
    cause: "tstzrange",
  },
])("check refuses $name", async ({ setup = "", sweep = NOTES, work, cause }) => {
  await fixture.query(NOTES_SQL);
  await fixture.query(setup);
  const app = await fixture.createSweepApp(buildEntryYaml(sweep, work));
  expect(await app.check()).toMatchObject({
    ok: false,
    problems: [{ level: "error", entry: "tidy", message: expect.stringContaining(cause) }],
  });
});
