import { describeValue, type ValidationIssue } from "./diagnostics.ts";
import { type KeyPath, toPlainValue, type YamlNode } from "./yaml/node.ts";

export type EnvironmentVariables = Record<string, string | undefined>;

export interface InterpolationResult {
  value: unknown;
  /** The paths of the values that contain a variable reference. */
  paths: KeyPath[];
  issues: ValidationIssue[];
}

const REFERENCE_PATTERN = /\$\$\{|\$\{(?:([A-Za-z_]\w*)(?::-((?:[^$}]|\$(?!\{))*))?\})?/g;

/**
 * Interpolates `${NAME}` and `${NAME:-default}`. It runs on parsed values in a single pass, so a variable can
 * neither change the YAML structure nor reference another variable. Under the top-level keys in `strictKeys`,
 * an empty variable is treated as unset.
 */
export function interpolateVariables(
  node: YamlNode,
  variables: EnvironmentVariables,
  strictKeys: PropertyKey[] = [],
): InterpolationResult {
  const paths: KeyPath[] = [];
  const issues: ValidationIssue[] = [];

  const interpolateString = (text: string, path: KeyPath): string =>
    text.replace(REFERENCE_PATTERN, (reference, name?: string, fallback?: string) => {
      if (reference === "$${") return "${";
      paths.push(path);
      const value = name !== undefined && Object.hasOwn(variables, name) ? variables[name] : undefined;
      const isEmpty = !value?.trim();
      if (isEmpty && fallback !== undefined) return fallback;
      if (value !== undefined && !(isEmpty && strictKeys.includes(path[0] ?? ""))) return value;
      issues.push({
        path,
        message:
          name === undefined
            ? formatMalformedReferenceMessage(text)
            : formatMissingVariableMessage(name, value),
      });
      return reference;
    });

  return { value: toPlainValue(node, interpolateString), paths, issues };
}

function formatMalformedReferenceMessage(text: string): string {
  return `Expected \${NAME} or \${NAME:-default}, got ${describeValue(text)}. For a literal "\${", write "$\${".`;
}

function formatMissingVariableMessage(name: string, value: string | undefined): string {
  const state = value === undefined ? "not set" : "empty";
  return `The variable ${name} is ${state}. Set it, or give a default with \${${name}:-value}.`;
}
