import type { EntryRegistry } from "../entries/entry-registry.ts";
import type { RegisteredSweep } from "../entries/registered-entry.ts";
import type { Schedule } from "../schedule/schedule.ts";
import { describeRule, isSweep, type Rule, toFingerprintedRule } from "../sweeps/rule/rule.ts";
import type { FileDifference, RuleDifference } from "./types.ts";

/** Returns how recurring.yml on disk differs from the sweep in force, or null if they match. */
export function compareWithFile(
  { file, fileError, hasConfigInForce }: EntryRegistry,
  { name, origin, rule, schedule, fileEntry }: RegisteredSweep,
): FileDifference | null {
  const shownRuleMessage = `Showing the rule ${origin === "running" ? "in force" : "last in force, as no process is running"}.`;
  if (fileError)
    return {
      kind: "invalid",
      differences: [],
      message: `The file differs for ${name}: it cannot be loaded. ${shownRuleMessage}`,
    };
  if (!file) return null;
  const prefix = `${file.path} differs for ${name}:`;
  if (origin === "file") {
    const message = `${prefix} the sweep is only in the file, and is not in force yet. Showing the file's rule.`;
    return hasConfigInForce ? { kind: "added", differences: [], message } : null;
  }
  if (!fileEntry || !isSweep(fileEntry))
    return {
      kind: "removed",
      differences: [],
      message: `${prefix} the file has no such enabled sweep. ${shownRuleMessage}`,
    };

  const differences = [
    ...diffRules(rule, toFingerprintedRule(fileEntry).rule),
    ...(schedule ? compareSchedules(schedule, fileEntry.schedule) : []),
  ];
  if (differences.length === 0) return null;
  const changes = differences.map(
    ({ key, from, to }) => `"${key}: ${to ?? "(not set)"}" instead of "${from ?? "(not set)"}"`,
  );
  const effect = origin === "running" ? "a restart or reload" : 'the next "start" or "run"';
  const message = `${prefix} it has ${changes.join(", ")}. ${shownRuleMessage} The file takes effect at ${effect} that reads it.`;
  return { kind: "changed", differences, message };
}

/** The entry's `time_zone` is part of the rule, and is compared there. */
function compareSchedules(inForce: Schedule, inFile: Schedule): RuleDifference[] {
  return inForce.text === inFile.text ? [] : [{ key: "schedule", from: inForce.text, to: inFile.text }];
}

/** Returns the keys whose values differ, or an empty list if either rule is missing. */
export function diffRules(before: Rule | null | undefined, after: Rule | null): RuleDifference[] {
  if (!before || !after) return [];
  const [from, to] = [describeRule(before), describeRule(after)];
  return Object.keys({ ...from, ...to })
    .filter((key) => from[key] !== to[key])
    .map((key) => ({ key, from: from[key] ?? null, to: to[key] ?? null }));
}
