import type { Database } from "../../database/database.ts";
import { sql } from "../../database/sql.ts";
import { ignoreConfigError } from "../../errors.ts";
import { inheritMemory } from "../../sweeps/holds/memory-conversion.ts";
import { removesProtection } from "../../sweeps/holds/removed-protection.ts";
import {
  mayHoldEdit,
  type NewlyDueCounts,
  RuleChange,
  requiresHold,
} from "../../sweeps/holds/rule-change.ts";
import { listChangedProtections } from "../../sweeps/holds/wider-deletion.ts";
import {
  type CountOptions,
  countDue,
  countDueOnlyUnder,
  listSampleKeys,
} from "../../sweeps/inspection/counts.ts";
import type { AcceptedRule } from "../../sweeps/inspection/history-queries.ts";
import { buildLiveRecordJobsSql } from "../../sweeps/record-job-queries.ts";
import type { DuePredicate } from "../../sweeps/rule/predicate.ts";
import { type Rule, type SweepEntry, toFingerprintedRule } from "../../sweeps/rule/rule.ts";
import type { TenantSchema } from "../../sweeps/schemas/discovery.ts";
import type { SchemaResult } from "../../sweeps/schemas/schema-reader.ts";
import { countsInEstimate, extrapolateCounts } from "../../sweeps/schemas/schema-review.ts";
import { readDueRecordsTree } from "../reached-tables.ts";
import type { PartialResultScope } from "../read-context.ts";
import type { ReachedTableRows, SweepPlan } from "../types.ts";
import { readSchemasTree } from "./schema-reached-tables.ts";
import {
  isLowerBound,
  SchemaRead,
  sortSchemasByCount,
  summarizeSchemas,
  sumResults,
} from "./schema-reads.ts";

type PlanCounts = Omit<SweepPlan, "name" | "change" | "rule" | "differences" | "renamedFrom" | "waitReason">;

/** A rule in one schema. `other` is the rule that it is compared with, if that selects the schema and fits it. */
interface Comparison {
  predicate: DuePredicate;
  other: DuePredicate | undefined;
  isSelectedByOther: boolean;
}

interface RuleCounts {
  due: number;
  /** Those of `due` that the other rule does not make due. */
  only: number;
}

const SAMPLE_SIZE = 10;

/** The counts of `plan` for a sweep whose planned rule has `schemas`, or whose stored one does. */
export async function planSchemas(
  scope: PartialResultScope,
  name: string,
  change: SweepPlan["change"],
  entry: SweepEntry | undefined,
  stored: AcceptedRule | undefined,
): Promise<PlanCounts> {
  const planned = entry && toFingerprintedRule(entry).rule;
  const previous = change === "unchanged" ? undefined : stored?.rule;
  const counts = planned && (await scope.tryRead("due", () => countRule(scope, name, planned, previous)));
  const previousCounts =
    previous && (await scope.tryRead("dueInForce", () => countRule(scope, name, previous, planned)));
  const { due = null, only = null } = planned ? (counts ?? {}) : { due: 0, only: 0 };
  const holdReason =
    entry &&
    counts &&
    (await scope.tryRead("wouldHold", () => findHoldReason(scope, entry, stored, previous, counts)));
  const samples = await scope.tryRead("sample", async () => ({
    sample: (await counts?.listKeys("due")) ?? [],
    newlyDueSample: (change !== "unchanged" && (await counts?.listKeys("only"))) || [],
  }));
  const isUnchanged = change === "unchanged";
  const capped: PlanCounts["capped"] = [];
  if (counts?.isCapped) capped.push("due", isUnchanged ? "dueInForce" : "newlyDue");
  if (previousCounts?.isCapped) capped.push("dueInForce", "noLongerDue");
  return {
    due,
    dueInForce: isUnchanged ? due : (previousCounts?.due ?? null),
    newlyDue: isUnchanged ? 0 : only,
    noLongerDue: previous ? (previousCounts?.only ?? null) : 0,
    wouldHold: entry && holdReason === undefined ? null : Boolean(holdReason),
    holdReason: holdReason ?? null,
    ...(samples ?? { sample: [], newlyDueSample: [] }),
    reached: (await counts?.readTree()) ?? [],
    ...(counts?.comparison && { schemas: summarizeSchemas(counts.comparison.results) }),
    capped,
    gaps: scope.gaps,
  };
}

interface RuleTotals extends RuleCounts {
  isCapped: boolean;
  /** Undefined for a rule without `schemas`. */
  comparison: RuleComparison | undefined;
  listKeys(field: keyof RuleCounts): Promise<string[]>;
  readTree(): Promise<ReachedTableRows[]>;
}

async function countRule(
  scope: PartialResultScope,
  name: string,
  rule: Rule,
  otherRule: Rule | undefined,
): Promise<RuleTotals> {
  const { context } = scope;
  if (!rule.sweep.schemas) {
    const createScope = (): PartialResultScope => context.restartTimeLimit().createScope();
    const predicate = await createScope().compileRule(name, rule);
    const { count } = await countDue(createScope().appTables, predicate);
    const listKeys = (): Promise<string[]> => listSampleKeys(createScope().appTables, predicate);
    return {
      due: count,
      only: count,
      isCapped: count >= context.countLimit,
      comparison: undefined,
      listKeys,
      readTree: () => readDueRecordsTree(scope, rule, predicate),
    };
  }
  const otherRead =
    otherRule?.sweep.schemas && (await ignoreConfigError(SchemaRead.open(context, otherRule)));
  const comparison = new RuleComparison(
    await SchemaRead.open(context, rule, name),
    name,
    rule,
    otherRule,
    otherRead?.schemas,
  );
  const results = await comparison.countRecords();
  return {
    due: sumResults(results, ({ due }) => due),
    only: sumResults(results, ({ only }) => only),
    isCapped: isLowerBound(results, ({ due }) => due, context.countLimit),
    comparison,
    listKeys: (field) => comparison.listKeys(field),
    readTree: () => readSchemasTree(scope, name, rule, comparison.listSchemasWith("due")),
  };
}

/** A rule with `schemas`, beside another version of it. */
class RuleComparison {
  readonly read: SchemaRead;
  results: SchemaResult<RuleCounts>[] = [];
  readonly #schemas: TenantSchema[];
  readonly #compile: (database: Database) => Promise<Comparison>;

  constructor(
    read: SchemaRead,
    name: string,
    rule: Rule,
    otherRule: Rule | undefined,
    otherSchemas: TenantSchema[] = [],
  ) {
    const otherShapes = new Map(otherSchemas.map((schema) => [schema.name, schema.shape]));
    this.read = read;
    this.#schemas = read.schemas.map((schema) => ({
      ...schema,
      shape: `${schema.shape} ${otherShapes.get(schema.name)}`,
    }));
    this.#compile = async (database) => {
      const isSelectedByOther = otherShapes.has(database.scope?.name as string);
      const predicate = await read.compileRule(database, name, rule);
      const other =
        otherRule && isSelectedByOther
          ? await ignoreConfigError(read.compileRule(database, name, otherRule))
          : undefined;
      return { predicate, other, isSelectedByOther };
    };
  }

  async countRecords(): Promise<SchemaResult<RuleCounts>[]> {
    this.results = await this.readSchemas(this.#schemas, async (options, { predicate, other }) => {
      if (other) return countDueOnlyUnder(options, inheritMemory(predicate, other), other);
      const { count } = await countDue(options, predicate);
      return { due: count, only: count };
    });
    return this.results;
  }

  /** Keys from the schemas with the most records in `field`. */
  async listKeys(field: keyof RuleCounts): Promise<string[]> {
    const results = await this.readSchemas(
      this.listSchemasWith(field).slice(0, SAMPLE_SIZE),
      (options, { predicate, other }) =>
        listSampleKeys(options, inheritMemory(predicate, other), field === "only" ? other : undefined),
    );
    return results.flatMap(({ value = [] }) => value).slice(0, SAMPLE_SIZE);
  }

  listSchemasWith(field: keyof RuleCounts): TenantSchema[] {
    return sortSchemasByCount(this.results, (counts) => counts[field]);
  }

  readSchemas<Value>(
    schemas: TenantSchema[],
    read: (options: CountOptions, comparison: Comparison) => Promise<Value>,
  ): Promise<SchemaResult<Value>[]> {
    return this.read.readSchemas(this.#compile, read, schemas);
  }
}

async function findHoldReason(
  scope: PartialResultScope,
  entry: SweepEntry,
  stored: AcceptedRule | undefined,
  previous: Rule | undefined,
  { due, comparison }: RuleTotals,
): Promise<SweepPlan["holdReason"] | undefined> {
  const { table, holdAbove, onRuleChange } = entry.sweep;
  const agreed = stored?.agreedFingerprint === toFingerprintedRule(entry).fingerprint ? stored : undefined;
  if (agreed?.holdReason === "rule_change" && onRuleChange !== "apply") return "rule_change";
  if (!comparison) return undefined;
  const approvedCount = agreed?.approvedCount ?? 0;
  const schemas = comparison.results.filter(({ problem }) => !problem).map(({ schema }) => schema);
  const { reader } = comparison.read;
  if (previous && approvedCount === 0 && mayHoldEdit(previous, entry)) {
    const counts = await countNewlyDue(comparison, entry, previous);
    const tenantSchemas = comparison.read.schemas.filter(countsInEstimate);
    const estimate = extrapolateCounts(counts, schemas.length, tenantSchemas.length);
    const exceedsShare = (share: { percent: number }): Promise<boolean> =>
      reader.exceedsThreshold(schemas, table, counts.total, share);
    if (await requiresHold(previous, entry, estimate, exceedsShare)) return "rule_change";
    if (listChangedProtections(previous.work, entry.work).length > 0) {
      // As in a review, this includes the schemas that the new rule does not fit yet.
      const results = await comparison.read.readSchemas(
        async () => undefined,
        ({ session }) => removesProtection(session, previous.work, entry),
        tenantSchemas.map((schema) => ({ ...schema, problem: undefined })),
      );
      if (sumResults(results, Number) > 0) return "rule_change";
    }
  }
  if (!holdAbove) return null;
  const { session, database } = scope.context.restartTimeLimit().createScope().queueTables;
  const [jobs] = scope.context.migrated
    ? await session.query<{ count: number }>(
        sql`select count(*)::float8 as count from ${buildLiveRecordJobsSql(database, stored?.name ?? entry.name)}`,
      )
    : [];
  const unreviewedCount = due - approvedCount - (jobs?.count ?? 0);
  return (await reader.exceedsThreshold(schemas, table, unreviewedCount, holdAbove)) ? "hold_above" : null;
}

async function countNewlyDue(
  comparison: RuleComparison,
  entry: SweepEntry,
  previous: Rule,
): Promise<NewlyDueCounts> {
  const results = await comparison.readSchemas(
    comparison.listSchemasWith("due"),
    async ({ session, now, countLimit }, { predicate, other, isSelectedByOther }) => {
      const change = new RuleChange(
        { rule: previous.sweep, predicate: other, work: previous.work },
        entry,
        predicate,
      );
      const [counts] = await session.query<NewlyDueCounts>(
        change.buildNewlyDueCountsSql(
          now,
          sql`limit ${countLimit}`,
          sql`shortened or not ${isSelectedByOther}`,
        ),
      );
      return counts as NewlyDueCounts;
    },
  );
  const sumField = (field: keyof NewlyDueCounts): number => sumResults(results, (counts) => counts[field]);
  return { total: sumField("total"), shortened: sumField("shortened"), reviewable: sumField("reviewable") };
}
