/** The mapping keys and list indexes that lead from a node to one of its descendants. */
export type KeyPath = readonly PropertyKey[];

/** A YAML value with its line number. For a value in a mapping, `line` is the line of its key. */
export interface YamlNode {
  line: number;
  value: string | number | boolean | null | YamlNode[] | Map<string, YamlNode>;
  /** Whether an alias refers to its anchor, if it has one. */
  anchor?: "used" | "unused";
}

export function isMapping(node: YamlNode): boolean {
  return node.value instanceof Map;
}

/** Returns the entries of a mapping, or an empty map for any other node. */
export function getChildren(node: YamlNode): Map<string, YamlNode> {
  return node.value instanceof Map ? node.value : new Map();
}

/** Returns the line of the node at the key path, or of its nearest existing ancestor. */
export function findLine(node: YamlNode, [key, ...rest]: KeyPath): number {
  if (key === undefined) return node.line;
  const child = Array.isArray(node.value) ? node.value[Number(key)] : getChildren(node).get(String(key));
  return child ? findLine(child, rest) : node.line;
}

/** Converts `node` to plain JavaScript values, applying `mapString` to each string value. */
export function toPlainValue(
  node: YamlNode,
  mapString: (text: string, path: KeyPath) => string,
  path: KeyPath = [],
): unknown {
  const { value } = node;
  if (typeof value === "string") return mapString(value, path);
  if (Array.isArray(value))
    return value.map((item, index) => toPlainValue(item, mapString, [...path, index]));
  if (!(value instanceof Map)) return value;
  return Object.fromEntries(
    [...value].map(([key, item]) => [key, toPlainValue(item, mapString, [...path, key])]),
  );
}
