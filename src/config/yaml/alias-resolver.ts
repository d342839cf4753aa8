import {
  type Alias,
  type Document,
  isAlias,
  isMap,
  isNode,
  isScalar,
  isSeq,
  type Scalar,
  type YAMLMap,
} from "yaml";
import { createFileError, type Diagnostic } from "../diagnostics.ts";
import { getChildren, isMapping, type YamlNode } from "./node.ts";

const MAX_DEPTH = 32;
/**
 * A value's size is its length in characters plus one. An alias has the size of the node that it expands to.
 */
const MAX_EXPANDED_SIZE = 4_000_000;

interface AnchorTarget {
  node: YamlNode;
  size: number;
  height: number;
}

/**
 * Resolves aliases and merge keys. The yaml library's own resolution omits line numbers from values and
 * errors.
 */
export class AliasResolver {
  readonly #path: string;
  readonly #getLineAtOffset: (offset: number) => number;
  readonly #createDiagnostic: (line: number, fallbackMessage: string) => Diagnostic;
  readonly #anchors = new Map<string, AnchorTarget>();
  readonly #diagnostics: Diagnostic[] = [];
  #expandedSize = 0;
  #maxDepth = 0;

  constructor(
    path: string,
    getLineAtOffset: (offset: number) => number,
    createDiagnostic: (line: number, fallbackMessage: string) => Diagnostic,
  ) {
    this.#path = path;
    this.#getLineAtOffset = getLineAtOffset;
    this.#createDiagnostic = createDiagnostic;
  }

  resolveDocument(document: Document): { root: YamlNode; diagnostics: Diagnostic[] } {
    return { root: this.#buildNode(document.contents, 1, 0), diagnostics: this.#diagnostics };
  }

  #buildNode(astNode: unknown, line: number, depth: number): YamlNode {
    if (isAlias(astNode)) return { line, value: this.#resolveAlias(astNode, depth) };
    const [sizeBefore, maxDepthBefore] = [this.#expandedSize, this.#maxDepth];
    this.#maxDepth = 0;
    this.#trackExpansion(line, 1 + (isScalar(astNode) ? String(astNode.value).length : 0), depth);
    const node: YamlNode = { line, value: this.#buildValue(astNode, line, depth) };
    if (isNode(astNode) && astNode.anchor) {
      node.anchor = "unused";
      this.#anchors.set(astNode.anchor, {
        node,
        size: this.#expandedSize - sizeBefore,
        height: this.#maxDepth - depth,
      });
    }
    this.#maxDepth = Math.max(this.#maxDepth, maxDepthBefore);
    return node;
  }

  #buildValue(astNode: unknown, line: number, depth: number): YamlNode["value"] {
    if (isMap(astNode)) return this.#buildMapping(astNode, depth);
    if (isSeq(astNode))
      return astNode.items.map((item) => this.#buildNode(item, this.#getLine(item), depth + 1));
    return isScalar(astNode) ? this.#buildScalar(astNode, line) : null;
  }

  #buildMapping(astNode: YAMLMap, depth: number): Map<string, YamlNode> {
    const explicitKeys = new Map<string, YamlNode>();
    const mergedKeys = new Map<string, YamlNode>();
    for (const pair of astNode.items) {
      const line = this.#getLine(pair.key);
      if (!isScalar(pair.key))
        this.#throwFatalError(this.#createDiagnostic(line, "A key must be plain text."));
      const key = pair.key.source ?? "";
      if (key.startsWith("\u00a0")) {
        this.#throwFatalError({
          line,
          message: "A no-break space is used to indent. Indent with ordinary spaces.",
        });
      }
      const node = this.#buildNode(pair.value, line, depth + 1);
      const existing = explicitKeys.get(key);
      this.#trackExpansion(line, key.length, depth);
      if (key === "<<") this.#mergeKeys(node, mergedKeys);
      else if (existing)
        this.#addDiagnostic(
          line,
          `Duplicate key "${key}", first on line ${existing.line}. Rename or remove one.`,
        );
      else explicitKeys.set(key, node);
    }
    return new Map([...mergedKeys, ...explicitKeys]);
  }

  #mergeKeys(node: YamlNode, mergedKeys: Map<string, YamlNode>): void {
    for (const source of Array.isArray(node.value) ? node.value : [node]) {
      if (source.value !== null && !isMapping(source)) {
        this.#addDiagnostic(
          node.line,
          'Only a mapping can be merged. Write "<<: *name", where &name marks a mapping.',
        );
      }
      for (const [key, child] of getChildren(source)) if (!mergedKeys.has(key)) mergedKeys.set(key, child);
    }
  }

  #buildScalar({ value, source, comment, type, tag }: Scalar, line: number): YamlNode["value"] {
    if (typeof value === "number" && !(Math.abs(value) <= Number.MAX_SAFE_INTEGER)) {
      this.#addDiagnostic(line, `The number ${source} cannot be kept exactly. Put quotes around it.`);
    }
    if (type === "PLAIN" && comment?.startsWith(">")) {
      this.#addDiagnostic(
        line,
        'YAML reads " #>" as a comment, which cuts this SQL short. Put quotes around the value.',
      );
    }
    if (tag === "!") {
      this.#addDiagnostic(
        line,
        'YAML drops a leading "!", which would reverse a condition. In SQL, write "not".',
      );
    }
    return value as YamlNode["value"];
  }

  #resolveAlias(alias: Alias, depth: number): YamlNode["value"] {
    const line = this.#getLine(alias);
    const target = this.#anchors.get(alias.source);
    if (!target) {
      const message = `The alias *${alias.source} has no anchor &${alias.source} that ends above it.`;
      this.#throwFatalError(
        this.#createDiagnostic(line, `${message} Add one, or put quotes around the value.`),
      );
    }
    target.node.anchor = "used";
    this.#trackExpansion(line, target.size, depth + target.height);
    return target.node.value;
  }

  #trackExpansion(line: number, size: number, depth: number): void {
    this.#expandedSize += size;
    this.#maxDepth = Math.max(this.#maxDepth, depth);
    if (depth > MAX_DEPTH)
      this.#throwFatalError({ line, message: `Values are nested over ${MAX_DEPTH} levels deep.` });
    if (this.#expandedSize > MAX_EXPANDED_SIZE) {
      this.#throwFatalError({
        line,
        message: `Aliases expand the file past the limit of ${MAX_EXPANDED_SIZE} characters.`,
      });
    }
  }

  #getLine(astNode: unknown): number {
    return this.#getLineAtOffset((isNode(astNode) && astNode.range?.[0]) || 0);
  }

  #addDiagnostic(line: number, message: string): void {
    this.#diagnostics.push({ line, message });
  }

  #throwFatalError(diagnostic: Diagnostic): never {
    throw createFileError(this.#path, [...this.#diagnostics, diagnostic]);
  }
}
