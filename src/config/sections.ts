import { formatSuggestion } from "../util/spelling-suggestion.ts";
import { createFileError, type Diagnostic } from "./diagnostics.ts";
import { ENTRY_FIELDS } from "./entry-schema.ts";
import type { EnvironmentVariables } from "./env-interpolation.ts";
import { getChildren, isMapping, type YamlNode } from "./yaml/node.ts";

export interface Environment {
  name: string;
  /** False if no option or variable is set and `name` is the default, `development`. */
  isExplicit: boolean;
}

export function resolveEnvironment(env: string | undefined, variables: EnvironmentVariables): Environment {
  const explicitName = [env, variables.DUESWEEP_ENV, variables.NODE_ENV]
    .map((name) => name?.trim())
    .find(Boolean);
  return { name: explicitName ?? "development", isExplicit: explicitName !== undefined };
}

/**
 * Returns the environment's section. A missing section is an error, because a server without NODE_ENV would
 * otherwise silently run no entries. The exception is an explicit `development` or `test`, which gets an
 * empty section.
 */
export function selectSection(
  { name, isExplicit }: Environment,
  sections: Map<string, YamlNode>,
  path: string,
): YamlNode {
  const section = sections.get(name);
  if (section) return section;
  if (isExplicit && (name === "development" || name === "test")) return { line: 1, value: null };

  const message =
    `There is no section for the environment "${name}"${isExplicit ? "" : " (the default)"}, ` +
    `only for ${[...sections.keys()].join(", ")}.${formatSuggestion(name, sections.keys())} ` +
    `Choose one with --env, DUESWEEP_ENV or NODE_ENV, or add an empty "${name}:" to run nothing.`;
  throw createFileError(path, [{ line: 1, message }]);
}

const ACTION_KEYS = ["job", "class", "command", "action"];

/**
 * Selects the entries for `environment`. The top level of the file holds either entries or environment
 * sections.
 */
export function selectEntries(
  environment: Environment,
  root: YamlNode,
  path: string,
): { entries: [string, YamlNode][]; diagnostics: Diagnostic[] } {
  const topLevelNodes = [...getTopLevelMapping(root, path)];
  const sections = topLevelNodes.filter(([, node]) => isSection(node));
  const nonSections = topLevelNodes.filter(([, node]) => !isSection(node) && !isTemplate(node));
  const isFlat = sections.every(([, node]) => getChildren(node).size === 0) && nonSections.length > 0;
  if (isFlat || sections.length === 0) {
    return { entries: topLevelNodes.filter(([, node]) => !isTemplate(node)), diagnostics: [] };
  }

  const message =
    "This stands beside the environments' sections, where it would never run. Move it into one.";
  const section = selectSection(environment, new Map(sections), path);
  return {
    entries: [...getChildren(section)].filter(([, node]) => !isTemplate(node)),
    diagnostics: nonSections
      .filter(([, node]) => node.anchor !== "used")
      .map(([subject, { line }]) => ({ line, subject, message })),
  };
}

function getTopLevelMapping(root: YamlNode, path: string): Map<string, YamlNode> {
  if (root.value === null || isMapping(root)) return getChildren(root);
  const message =
    'Expected entries by name, as in "cleanup:" with its keys indented below, not a list or a text.';
  throw createFileError(path, [{ line: root.line, message }]);
}

/** Detects a section by its structure, because an environment can have any name. */
function isSection(node: YamlNode): boolean {
  if (!isMapping(node)) return node.value === null || (Array.isArray(node.value) && node.value.length === 0);
  const children = [...getChildren(node)];
  const values = children.filter(([, child]) => !isMapping(child) && child.value !== null);
  if (values.some(([key]) => Object.hasOwn(ENTRY_FIELDS, key))) return false;
  const hasEntry = children.some(([, child]) =>
    ["schedule", ...ACTION_KEYS].some((key) => getChildren(child).has(key)),
  );
  if (hasEntry || children.length === 0) return true;
  return values.length === 0 && !getChildren(node).has("sweep") && node.anchor === undefined;
}

/** A template is an anchored node that exists to be aliased and is not a complete entry. */
function isTemplate(node: YamlNode): boolean {
  const keys = getChildren(node);
  const [hasSchedule, hasAction] = [keys.has("schedule"), ACTION_KEYS.some((key) => keys.has(key))];
  if (node.anchor === "used") return !(hasSchedule && hasAction);
  return node.anchor === "unused" && !hasSchedule && !hasAction;
}
