import { isDeepStrictEqual } from "node:util";
import type { SweepConfig } from "../config/entry.ts";
import type { RecurringConfig } from "../config/recurring-config.ts";
import { json, type Sql, sql } from "../database/sql.ts";
import { findEntry } from "../entries/compile-entries.ts";
import { createNotSweepError } from "../entries/entry-registry.ts";
import type { LocalProcess } from "../entries/sources.ts";
import { ConfigError } from "../errors.ts";
import { parseDuration } from "../schedule/duration.ts";
import { parseSchedule } from "../schedule/schedule.ts";
import { exceedsThreshold } from "../sweeps/holds/hold-state.ts";
import { inheritMemory } from "../sweeps/holds/memory-conversion.ts";
import { removesProtection } from "../sweeps/holds/removed-protection.ts";
import { type NewlyDueCounts, RuleChange } from "../sweeps/holds/rule-change.ts";
import { countDue, countDueOnlyUnder, listSampleKeys } from "../sweeps/inspection/counts.ts";
import type { AcceptedRule } from "../sweeps/inspection/history-queries.ts";
import { buildLiveRecordJobsSql } from "../sweeps/record-job-queries.ts";
import { describeRenameWait } from "../sweeps/renames/entry-store.ts";
import { type DuePredicate, joinConditions } from "../sweeps/rule/predicate.ts";
import {
  describeRule,
  findClosestRule,
  isSweep,
  type Rule,
  type SweepEntry,
  toFingerprintedRule,
} from "../sweeps/rule/rule.ts";
import { parseOption, validateName } from "../util/validation.ts";
import { previewDeploy } from "./deploy-preview.ts";
import { readDueRecordsTree } from "./reached-tables.ts";
import {
  listCappedFields,
  type MonitoringDependencies,
  type PartialResultScope,
  ReadContext,
  readRegistry,
} from "./read-context.ts";
import { diffRules } from "./rule-differences.ts";
import { planSchemas } from "./schemas/schema-plan.ts";
import type { Plan, SweepPlan } from "./types.ts";

type DueCounts = Pick<SweepPlan, "due" | "dueInForce" | "newlyDue" | "noLongerDue">;

export async function planSweeps(
  initialContext: ReadContext,
  recurring: RecurringConfig | undefined,
  name?: string,
  after?: string,
): Promise<Plan> {
  const entries = overrideOffset(selectSweeps(recurring, name), name, after);
  const context = initialContext.restartForSweeps(recurring?.entries.length ?? 0);
  const planned = new Map(entries.map((entry) => [entry.name, entry]));
  const {
    acceptedRules: rules,
    renames,
    predecessors,
  } = await previewDeploy(context.createScope(), recurring);
  const accepted = new Map(rules.map((rule) => [rule.name, rule]));
  const sources = new Set([...renames.values()].flatMap((match) => ("source" in match ? match.source : [])));
  const removed = rules.filter((rule) => !rule.isRemoved && !sources.has(rule.name)).map((rule) => rule.name);
  const names = new Set([...planned.keys(), ...(name === undefined && recurring ? removed : [])]);
  const sweeps = [...names].map(async (sweepName): Promise<SweepPlan> => {
    const match = renames.get(sweepName);
    const source = match && "source" in match ? accepted.get(match.source) : undefined;
    const entry = planned.get(sweepName);
    const candidates =
      predecessors.get(sweepName)?.flatMap((predecessor) => accepted.get(predecessor) ?? []) ?? [];
    const closest =
      entry &&
      findClosestRule(
        entry,
        candidates.map(({ rule }) => rule),
      );
    const stored = accepted.get(sweepName) ?? source ?? candidates.find(({ rule }) => rule === closest);
    return {
      ...(await planSweep(context.createScope(), sweepName, entry, stored)),
      renamedFrom: source?.name ?? null,
      waitReason: match && "candidates" in match ? describeRenameWait(match) : null,
    };
  });
  return { now: context.now.toISOString(), sweeps: await Promise.all(sweeps) };
}

/** Like `planSweeps`, but for the rule in force instead of the file's, because an approval applies to that rule. */
export async function planRuleInForce(
  {
    appContext,
    lifecycle,
  }: { appContext: MonitoringDependencies; lifecycle: { runtime: LocalProcess | undefined } },
  name: string,
): Promise<Plan> {
  const { context, registry } = await readRegistry(await ReadContext.open(appContext), lifecycle.runtime);
  const { rule, schedule = parseSchedule("continuously") } = registry.getSweep(name);
  // `planSweeps` reads only the rule. `schedule`, `backlog` and `catchUp` are placeholders that satisfy the type.
  const entry: SweepEntry = {
    ...rule,
    name,
    source: name,
    schedule,
    catchUp: true,
    sweep: { ...rule.sweep, backlog: 1 },
  };
  return planSweeps(context, { path: name, env: "", entries: [entry], disabled: [] }, name);
}

/** Returns the sweep `name` of the file, or all of its sweeps if `name` is undefined. */
function selectSweeps(recurring: RecurringConfig | undefined, name: string | undefined): SweepEntry[] {
  if (name === undefined) return recurring?.entries.filter(isSweep) ?? [];
  const entries = new Map(recurring?.entries.map((entry) => [entry.name, entry]));
  const entry = findEntry(recurring, entries, validateName("A sweep's name", name));
  if (isSweep(entry)) return [entry];
  throw createNotSweepError(name);
}

/** Replaces the offset of the sweep `name` with `after`. Without a `name`, replaces every fixed `after`. */
function overrideOffset(
  entries: SweepEntry[],
  name: string | undefined,
  after: string | undefined,
): SweepEntry[] {
  if (after === undefined) return entries;
  const period = { kind: "fixed", period: parseOption('"after"', () => parseDuration(after)) } as const;
  const isOverridden = ({ sweep: { due, offset } }: SweepEntry): boolean =>
    name === undefined ? offset?.direction === "after" && offset.period.kind === "fixed" : due !== undefined;
  if (!entries.some(isOverridden)) {
    throw new ConfigError(
      name === undefined
        ? `No sweep has a fixed "after" to replace with "${after}". Name the sweep to apply it to.`
        : `The sweep "${name}" has no "due" column to apply "after: ${after}" to.`,
    );
  }
  return entries.map((entry) => {
    const offset = { direction: entry.sweep.offset?.direction ?? "after", period };
    return isOverridden(entry) ? { ...entry, sweep: { ...entry.sweep, offset } } : entry;
  });
}

async function planSweep(
  scope: PartialResultScope,
  name: string,
  entry: SweepEntry | undefined,
  stored: AcceptedRule | undefined,
): Promise<Omit<SweepPlan, "renamedFrom" | "waitReason">> {
  const { appTables } = scope;
  const planned = entry && toFingerprintedRule(entry);
  const change = classifyChange(planned?.rule, stored?.rule);
  // Until a rename is deployed, `sweep_memory` rows and jobs are stored under the former name.
  const storedName = stored?.name ?? name;
  const summary = {
    name,
    change,
    rule: planned ? describeRule(planned.rule) : null,
    differences: diffRules(stored?.rule, planned?.rule ?? null),
  };
  if (entry?.sweep.schemas || stored?.rule.sweep.schemas)
    return { ...summary, ...(await planSchemas(scope, storedName, change, entry, stored)) };
  const [compiled, storedPredicate] = await Promise.all([
    planned && scope.tryRead("rule", () => scope.compileRule(storedName, planned.rule)),
    stored && change !== "unchanged"
      ? scope.tryRead("rule in force", () => scope.compileRule(storedName, stored.rule))
      : undefined,
  ]);
  const plannedPredicate = compiled && inheritMemory(compiled, storedPredicate);
  const counts = await compareDueCounts(scope, change, plannedPredicate, storedPredicate);
  const duePredicate = counts.due === 0 ? undefined : plannedPredicate;
  // A later scope has a lower priority, so the tree does not delay the counts of other sweeps.
  const treeScope = scope.context.createScope();
  const [sample = [], newlyDueSample = [], holdReason, reached = []] = await Promise.all([
    duePredicate && scope.tryRead("sample", () => listSampleKeys(appTables, duePredicate)),
    duePredicate && storedPredicate && counts.newlyDue
      ? scope.tryRead("newlyDueSample", () => listSampleKeys(appTables, duePredicate, storedPredicate))
      : undefined,
    entry &&
      plannedPredicate &&
      scope.tryRead("wouldHold", () =>
        findHoldReason(scope, entry, plannedPredicate, stored, storedPredicate),
      ),
    planned && plannedPredicate && counts.due !== null
      ? readDueRecordsTree(treeScope, planned.rule, plannedPredicate)
      : undefined,
  ]);

  const capped: SweepPlan["capped"] = listCappedFields(
    { due: counts.due, dueInForce: counts.dueInForce },
    scope.context.countLimit,
  );
  if (change !== "unchanged" && capped.includes("due")) capped.push("newlyDue");
  if (change !== "unchanged" && capped.includes("dueInForce")) capped.push("noLongerDue");
  return {
    ...summary,
    ...counts,
    wouldHold: entry && holdReason === undefined ? null : Boolean(holdReason),
    holdReason: holdReason ?? null,
    sample,
    newlyDueSample: change === "new" ? sample : newlyDueSample,
    reached,
    capped,
    gaps: [...scope.gaps, ...treeScope.gaps],
  };
}

async function findHoldReason(
  scope: PartialResultScope,
  entry: SweepEntry,
  predicate: DuePredicate,
  stored: AcceptedRule | undefined,
  storedPredicate: DuePredicate | undefined,
): Promise<SweepPlan["holdReason"]> {
  const { holdAbove, onRuleChange } = entry.sweep;
  const { rule, fingerprint } = toFingerprintedRule(entry);
  const agreed = stored?.agreedFingerprint === fingerprint ? stored : undefined;
  const approvedCount = agreed?.approvedCount ?? 0;
  if (agreed?.holdReason === "rule_change" && onRuleChange !== "apply") return "rule_change";
  if (stored && approvedCount === 0 && classifyChange(rule, stored.rule) === "changed") {
    const change = new RuleChange(
      { rule: stored.rule.sweep, predicate: storedPredicate, work: stored.rule.work },
      entry,
      predicate,
    );
    if (await wouldHoldRuleChange(scope, change)) return "rule_change";
    if (await removesProtection(scope.appTables.session, stored.rule.work, entry)) return "rule_change";
  }
  return holdAbove && (await wouldHoldCount(scope, predicate, holdAbove, approvedCount))
    ? "hold_above"
    : null;
}

function classifyChange(planned: Rule | undefined, stored: Rule | undefined): SweepPlan["change"] {
  if (!planned) return "removed";
  if (!stored) return "new";
  return isDeepStrictEqual(planned, stored) ? "unchanged" : "changed";
}

/** A predicate is undefined if its rule does not exist or does not compile against its table. */
async function compareDueCounts(
  scope: PartialResultScope,
  change: SweepPlan["change"],
  plannedPredicate: DuePredicate | undefined,
  storedPredicate: DuePredicate | undefined,
): Promise<DueCounts> {
  const countUnderRule = async (
    partName: string,
    predicate?: DuePredicate,
    otherPredicate?: DuePredicate,
  ): Promise<[number | null, number | null]> => {
    const counts =
      predicate &&
      (await scope.tryRead(partName, async () =>
        otherPredicate
          ? countDueOnlyUnder(scope.appTables, predicate, otherPredicate)
          : { due: (await countDue(scope.appTables, predicate)).count, only: null },
      ));
    return [counts?.due ?? null, counts?.only ?? null];
  };
  const [[due, newlyDue], [dueInForce, noLongerDue]] = await Promise.all([
    countUnderRule("due", plannedPredicate, storedPredicate),
    countUnderRule("dueInForce", storedPredicate, plannedPredicate),
  ]);
  switch (change) {
    case "new":
      return { due, dueInForce: null, newlyDue: due, noLongerDue: 0 };
    case "unchanged":
      return { due, dueInForce: due, newlyDue: 0, noLongerDue: 0 };
    case "removed":
      return { due: 0, dueInForce, newlyDue: 0, noLongerDue: dueInForce };
    default:
      return { due, dueInForce, newlyDue, noLongerDue };
  }
}

/** Whether `on_rule_change` would hold the edit now. */
async function wouldHoldRuleChange(
  { appTables: { session, now }, context: { countLimit } }: PartialResultScope,
  change: RuleChange,
): Promise<boolean> {
  const countNewlyDue = async (limit: Sql): Promise<NewlyDueCounts> => {
    const [counts] = await session.query<NewlyDueCounts>(change.buildNewlyDueCountsSql(now, limit));
    return counts as NewlyDueCounts;
  };
  if (!change.mayBeHeld) return false;
  // A capped count is fast, and usually sufficient to show that the change requires a hold.
  const capped = await countNewlyDue(sql`limit ${countLimit}`);
  if (await change.requiresHold(session, capped)) return true;
  return capped.total >= countLimit && change.requiresHold(session, await countNewlyDue(sql``));
}

/** Whether a pass would now find more than `holdAbove` records that have neither a job nor an approval. */
async function wouldHoldCount(
  { context, queueTables, appTables: { session, now } }: PartialResultScope,
  predicate: DuePredicate,
  holdAbove: NonNullable<SweepConfig["holdAbove"]>,
  approvedCount: number,
): Promise<boolean> {
  const { name, key, table } = predicate.rule;
  const jobs = buildLiveRecordJobsSql(queueTables.database, name);
  const [queued] = context.migrated
    ? await queueTables.indexScanSession.query<{ keys: string[] | null }>(
        sql`select json_agg(unique_key) as keys from ${jobs}`,
      )
    : [];
  const hasNoJob = sql`${key.text} collate "C" not in (select json_array_elements_text(${json(queued?.keys ?? [])}))`;
  const rows = predicate.buildRowsSql({
    columns: sql`1`,
    dueBy: now,
    where: joinConditions([predicate.buildDueCondition(now), hasNoJob]),
  });
  const [due] = await session.query<{ count: number }>(
    sql`select count(*)::float8 as count from (${rows}) counted`,
  );
  return exceedsThreshold(session, table, (due?.count as number) - approvedCount, holdAbove);
}
