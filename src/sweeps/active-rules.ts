import { json, type QueryExecutor, type Sql, sql, textArray } from "../database/sql.ts";
import type { SweepEvents } from "./events.ts";
import type { HoldReason } from "./holds/hold-state.ts";
import { findClosestRule, type Rule } from "./rule/rule.ts";
import type { DeclaredRule } from "./rule-conflicts.ts";

export type RuleChangeEvent = SweepEvents["rule:changed"];

/** The columns of a sweep's row in `sweeps` that decide which of its jobs may run. */
export interface RuleState {
  name: string;
  inForce: boolean;
  holdReason: HoldReason | null;
}

/**
 * Stores the rule of each sweep on which all processes agree, and clears `in_force` on the others. A sweep with
 * conflicting rules, or in `suspendedNames`, keeps its stored rule. Returns the rules that have changed.
 */
export function storeActiveRules(
  session: QueryExecutor,
  schema: Sql,
  declaredRules: Map<string, DeclaredRule[]>,
  suspendedNames: Set<string>,
): Promise<RuleChangeEvent[]> {
  const rows = [...new Set([...declaredRules.keys(), ...suspendedNames])].map((name) => {
    const [firstRule, conflictingRule] = declaredRules.get(name) ?? [];
    return conflictingRule || suspendedNames.has(name)
      ? { name, agreed: false }
      : { name, agreed: true, ...firstRule };
  });
  // A sweep's first rule is accepted without a review. A trigger on `sweeps` clears the hold and the approvals of
  // a rule that has changed.
  return session.query(sql`
    with expected as (
      select name, stored.fingerprint as last_fingerprint, stored.in_force as was_in_force, agreed.*,
        case when stored.accepted_rule is null and is_agreed then agreed.fingerprint else accepted_fingerprint end
          as accepted_fingerprint,
        coalesce(stored.accepted_rule, case when is_agreed then agreed.rule end) as accepted_rule
      from json_to_recordset(${json(rows)})
        as declared (name text collate "C", agreed boolean, fingerprint text, rule jsonb)
      full join ${schema}.sweeps stored using (name), lateral (
        select declared.agreed is true as is_agreed,
          case when declared.agreed is false then stored.fingerprint else declared.fingerprint end as fingerprint,
          case when declared.agreed is false then stored.rule else declared.rule end as rule
      ) agreed
    ), written as (
      insert into ${schema}.sweeps as sweep (name, fingerprint, rule, in_force, accepted_fingerprint, accepted_rule)
      select name, fingerprint, rule, is_agreed, accepted_fingerprint, accepted_rule from expected
      where (fingerprint, is_agreed and (fingerprint = accepted_fingerprint) is true)
        is distinct from (last_fingerprint, coalesce(was_in_force, false))
      on conflict (name) do update set
        fingerprint = excluded.fingerprint, rule = excluded.rule, in_force = excluded.in_force,
        accepted_fingerprint = case when sweep.accepted_rule is null
          then excluded.accepted_fingerprint else sweep.accepted_fingerprint end,
        accepted_rule = coalesce(sweep.accepted_rule, excluded.accepted_rule)
    )
    insert into ${schema}.rule_changes (sweep, rule)
    select name, rule from expected where fingerprint is distinct from last_fingerprint
    returning sweep as name, rule`);
}

/**
 * Gives each new sweep that may be a rename the closest accepted rule of its `predecessors`. Otherwise a typo
 * that comes with a new name would pass as a new sweep, which is never held.
 */
export async function inheritAcceptedRules(
  session: QueryExecutor,
  schema: Sql,
  declaredRules: Map<string, DeclaredRule[]>,
  predecessors: Map<string, string[]>,
): Promise<void> {
  for (const [name, sources] of predecessors) {
    const rule = declaredRules.get(name)?.findLast((version) => version.rule)?.rule;
    const acceptedRows = await session.query<{ rule: Rule }>(sql`
      select accepted_rule as rule from ${schema}.sweeps
      where name = any(${textArray(sources)}) and accepted_rule is not null order by name`);
    const closestRule =
      rule &&
      findClosestRule(
        rule,
        acceptedRows.map((row) => row.rule),
      );
    if (!closestRule) continue;
    await session.query(sql`
      insert into ${schema}.sweeps as sweep (name, accepted_rule) values (${name}, ${json(closestRule)})
      on conflict (name) do update set accepted_rule = coalesce(sweep.accepted_rule, excluded.accepted_rule)`);
  }
}

export function readRuleStates(session: QueryExecutor, schema: Sql): Promise<RuleState[]> {
  return session.query(sql`
    select name, in_force as "inForce", hold_reason as "holdReason" from ${schema}.sweeps where rule is not null`);
}
