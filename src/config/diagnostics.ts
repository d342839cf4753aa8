import { ConfigError } from "../errors.ts";
import { findLine, type KeyPath, type YamlNode } from "./yaml/node.ts";

export interface Diagnostic {
  line: number;
  /** The entry name and key path, if known. */
  subject?: string;
  message: string;
}

/** A validation error within one entry, before its line number is resolved. */
export interface ValidationIssue {
  path: KeyPath;
  message: string;
}

const MAX_REPORTED_DIAGNOSTICS = 200;

/**
 * Combines a file's diagnostics into one error, one per line, in the `path:line:` format that editors and
 * terminals link.
 */
export function createFileError(path: string, diagnostics: Diagnostic[]): ConfigError {
  const lines = diagnostics
    .toSorted((a, b) => a.line - b.line)
    .map(({ line, subject, message }) => `${path}:${line}: ${subject ? `${subject}: ` : ""}${message}`);
  const distinctLines = [...new Set(lines)];
  const overflowLines =
    distinctLines.length > MAX_REPORTED_DIAGNOSTICS
      ? [`${path}: and ${distinctLines.length - MAX_REPORTED_DIAGNOSTICS} more problems`]
      : [];
  return new ConfigError([...distinctLines.slice(0, MAX_REPORTED_DIAGNOSTICS), ...overflowLines].join("\n"));
}

/** Describes a received value in YAML terms, for an error message. */
export function describeValue(value: unknown): string {
  if (value === undefined || value === null) return "nothing";
  if (Array.isArray(value)) return value.length === 0 ? "an empty list" : "a list";
  if (typeof value === "object") return "a mapping";
  if (typeof value !== "string") return String(value);
  return value.trim() === ""
    ? "empty text"
    : JSON.stringify(value.length > 60 ? `${value.slice(0, 60)}…` : value);
}

/**
 * Merges both lists. A path with an interpolation issue keeps only that issue, without a follow-on error that
 * "${N}" is not a number.
 */
export function mergeIssues(
  interpolationIssues: ValidationIssue[],
  validationIssues: ValidationIssue[],
): ValidationIssue[] {
  const paths = interpolationIssues.map(({ path }) => path);
  return [...interpolationIssues, ...omitIssuesAt(paths, validationIssues)];
}

export function omitIssuesAt(paths: KeyPath[], issues: ValidationIssue[]): ValidationIssue[] {
  const omittedPaths = new Set(paths.map(formatKeyPath));
  return issues.filter(({ path }) => !omittedPaths.has(formatKeyPath(path)));
}

/**
 * Converts `issues` to diagnostics, with the line number from `node` and `entryName` as a prefix of the
 * subject.
 */
export function toDiagnostics(issues: ValidationIssue[], node: YamlNode, entryName?: string): Diagnostic[] {
  return issues.map(({ path, message }) => ({
    line: findLine(node, path),
    subject: [entryName, formatKeyPath(path)].filter(Boolean).join(": "),
    message,
  }));
}

function formatKeyPath(path: KeyPath): string {
  return path.map(String).join(".");
}
