import type { ProcessRow } from "../queue/store/process-store.ts";
import type { EntryFile } from "./renames/match.ts";
import { describeDifference, type FingerprintedRule, type Rule } from "./rule/rule.ts";

/**
 * The sweeps in a process's metadata. A process without recurring.yml has null `rules`, and takes no part in rule
 * reconciliation.
 */
export interface RuleMetadata {
  rules: Record<string, FingerprintedRule> | null;
  /** The names of its enabled entries. */
  entries: string[];
  /** Absent for a process of version 0.1.0. */
  file?: EntryFile | undefined;
}

export type ProcessRules = Pick<ProcessRow<RuleMetadata>, "host" | "pid" | "declaration">;

/** One version of a rule, and the processes that declare it. `rule` is null for a removed or disabled entry. */
export interface DeclaredRule {
  fingerprint: string | null;
  rule: Rule | null;
  processes: string[];
}

/** For each sweep that any process declares, the versions of its rule. More than one version is a conflict. */
export function groupDeclaredRules(processes: ProcessRules[]): Map<string, DeclaredRule[]> {
  const participants = processes.flatMap(({ host, pid, declaration: { rules } }) =>
    rules ? [{ label: `${host}:${pid}`, rules: new Map(Object.entries(rules)) }] : [],
  );
  const names = new Set(participants.flatMap(({ rules }) => [...rules.keys()]));
  return new Map(
    [...names].map((name) => {
      const versions: DeclaredRule[] = [];
      for (const { label, rules } of participants) {
        const { fingerprint = null, rule = null } = rules.get(name) ?? {};
        const version = versions.find((candidate) => candidate.fingerprint === fingerprint);
        if (version) version.processes.push(label);
        else versions.push({ fingerprint, rule, processes: [label] });
      }
      return [name, versions];
    }),
  );
}

/** The recurring.yml of each process that has one, oldest process first. */
export function getEntryFiles(processes: ProcessRules[]): EntryFile[] {
  return processes.flatMap(({ declaration: { rules, entries, file } }) =>
    rules ? [file ?? { identities: {}, names: entries }] : [],
  );
}

/** For each sweep with conflicting rules, a description of which processes declare which version. */
export function findRuleConflicts(processes: ProcessRules[]): Map<string, string> {
  const conflicts = [...groupDeclaredRules(processes)].filter(([, versions]) => versions.length > 1);
  return new Map(conflicts.map(([name, versions]) => [name, describeVersions(versions)]));
}

function describeVersions(versions: DeclaredRule[]): string {
  const rules = versions.map(({ rule }) => rule);
  return versions
    .map(({ rule, processes }) => `${processes.join(", ")} has ${describeDifference(rule, rules)}`)
    .join("; ");
}
