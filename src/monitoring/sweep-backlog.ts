// The figures of `status` that come from the swept table. They need neither a running process nor the queue's tables.

import type { RegisteredSweep } from "../entries/registered-entry.ts";
import { type BacklogOptions, countDueBacklog, countExpired } from "../sweeps/inspection/backlog-counts.ts";
import { countUnusablePeriods } from "../sweeps/inspection/counts.ts";
import { compileAction } from "../sweeps/rule/action.ts";
import type { DuePredicate } from "../sweeps/rule/predicate.ts";
import type { PartialResultScope } from "./read-context.ts";
import type { SweepStatus } from "./types.ts";

export const BACKLOG_FIELDS = ["due", "expired", "unusablePeriods", "lagSeconds"] as const;

type BacklogCounts = Pick<SweepStatus, (typeof BACKLOG_FIELDS)[number] | "capped">;
export type Backlog = BacklogCounts & Pick<SweepStatus, "keyColumns" | "schemas" | "gaps">;

export function createUnknownCounts(): BacklogCounts {
  return { due: null, expired: null, unusablePeriods: null, lagSeconds: null, capped: [] };
}

export async function readBacklog(
  scope: PartialResultScope,
  { name, rule }: RegisteredSweep,
): Promise<Backlog> {
  const { appTables, gaps } = scope;
  const predicate = await scope.tryRead("rule", () => scope.compileRule(name, rule));
  if (!predicate) return { ...createUnknownCounts(), keyColumns: null, gaps };
  await scope.tryRead("rule", () => compileAction(appTables.session, predicate.rule, rule.work));
  const counts = await countBacklog(appTables, predicate, (partName, count) =>
    scope.tryRead(partName, count),
  );
  const { isRowLocation, columns } = predicate.rule.key;
  return { ...counts, keyColumns: isRowLocation ? null : columns.map((column) => column.name), gaps };
}

/** `readPart` runs each count. If it returns undefined, that count is null. */
export async function countBacklog(
  options: BacklogOptions,
  predicate: DuePredicate,
  readPart: PartialResultScope["tryRead"],
): Promise<BacklogCounts> {
  const [due, expired, unusablePeriods] = await Promise.all([
    readPart("due", () => countDueBacklog(options, predicate)),
    readPart("expired", () => countExpired(options, predicate)),
    readPart("unusablePeriods", () => countUnusablePeriods(options, predicate)),
  ]);
  const isCapped = {
    due: due?.isCapped,
    expired: expired?.isCapped,
    unusablePeriods: (unusablePeriods ?? 0) >= options.countLimit,
    lagSeconds: due?.isLagCapped,
  };
  return {
    due: due?.count ?? null,
    expired: expired?.count ?? null,
    unusablePeriods: unusablePeriods ?? null,
    // Under `repeat: every_pass` a handled record stays due, so its age is not lag.
    lagSeconds: due ? (predicate.rule.repeat === "every_pass" ? 0 : due.lag) : null,
    capped: BACKLOG_FIELDS.filter((field) => isCapped[field]),
  };
}
