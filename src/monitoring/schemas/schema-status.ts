import type { RegisteredSweep } from "../../entries/registered-entry.ts";
import { countDueBacklog } from "../../sweeps/inspection/backlog-counts.ts";
import { countUpcoming } from "../../sweeps/inspection/forecast-queries.ts";
import { createScanSession } from "../../sweeps/locks/lock-timeout.ts";
import { compileAction } from "../../sweeps/rule/action.ts";
import type { PartialResultScope } from "../read-context.ts";
import { BACKLOG_FIELDS, type Backlog, countBacklog, createUnknownCounts } from "../sweep-backlog.ts";
import type { SweepForecast } from "../types.ts";
import {
  describeSchemaProblems,
  isLowerBound,
  SchemaRead,
  summarizeSchemas,
  sumResults,
} from "./schema-reads.ts";

const COUNT_FIELDS = ["due", "expired", "unusablePeriods"] as const;

/** The totals of a sweep with `schemas`, and its worst schemas. */
export async function readSchemaBacklog(
  scope: PartialResultScope,
  { name, rule }: RegisteredSweep,
): Promise<Backlog> {
  const { context, gaps } = scope;
  let keyColumns: string[] | null = null;
  const results = await scope.tryRead("schemas", async () => {
    const read = await SchemaRead.open(context, rule, name);
    return read.readSchemas(
      async (database) => {
        const predicate = await read.compileRule(database, name, rule);
        await compileAction(createScanSession(database.monitoringPool), predicate.rule, rule.work);
        keyColumns ??= predicate.rule.key.columns.map((column) => column.name);
        return predicate;
      },
      (options, predicate) => countBacklog(options, predicate, (_, count) => count()),
    );
  });
  if (!results) return { ...createUnknownCounts(), keyColumns, gaps };
  const schemas = summarizeSchemas(results);
  if (results.length > 0 && results.every(({ problem }) => problem?.kind === "incomplete"))
    gaps.push({ part: "rule", reason: "error", message: describeSchemaProblems(schemas) as string });
  const [due = 0, expired = 0, unusablePeriods = 0] = COUNT_FIELDS.map((field) =>
    sumResults(results, (counts) => counts[field] ?? 0),
  );
  const isCapped = (field: (typeof BACKLOG_FIELDS)[number]): boolean =>
    results.some(({ value }) => value?.capped.includes(field)) ||
    (field === "due" && isLowerBound(results, (counts) => counts.due ?? 0, context.countLimit));
  const lagSeconds = results.reduce((max, { value }) => Math.max(max, value?.lagSeconds ?? 0), 0);
  return {
    keyColumns,
    due,
    expired,
    unusablePeriods,
    lagSeconds,
    schemas,
    capped: BACKLOG_FIELDS.filter(isCapped),
    gaps,
  };
}

/** The forecast of a sweep with `schemas`. A count that is only a lower bound marks the buckets as estimated. */
export async function forecastSchemas(
  scope: PartialResultScope,
  { name, rule }: RegisteredSweep,
  edges: Date[],
): Promise<Omit<SweepForecast, "fileDifference">> {
  const { context, gaps } = scope;
  const hasDueTime = rule.sweep.due !== undefined;
  const results = await scope.tryRead("schemas", async () => {
    const read = await SchemaRead.open(context, rule, name);
    return read.readSchemas(
      (database) => read.compileRule(database, name, rule),
      async (options, predicate) => ({
        due: await countDueBacklog(options, predicate),
        upcoming: hasDueTime ? await countUpcoming(options, predicate, edges) : [],
      }),
    );
  });
  if (!results) return { name, due: null, buckets: [], capped: [], gaps };
  const estimated = isLowerBound(
    results,
    ({ upcoming }) => upcoming.reduce((sum, count) => sum + count, 0),
    context.countLimit,
  );
  const buckets = (hasDueTime ? edges.slice(0, -1) : []).map((edge, index) => ({
    at: edge.toISOString(),
    count: sumResults(results, ({ upcoming }) => upcoming[index] ?? 0),
    estimated,
  }));
  const isCapped =
    results.some(({ value }) => value?.due.isCapped) ||
    isLowerBound(results, ({ due }) => due.count, context.countLimit);
  return {
    name,
    due: sumResults(results, ({ due }) => due.count),
    buckets,
    capped: isCapped ? ["due"] : [],
    gaps,
  };
}
