import { DuesweepError } from "../errors.ts";
import { parseJsonKeepingLargeNumbers } from "../util/exact-json.ts";
import { isStorableText } from "../util/validation.ts";

const MAX_ARGUMENTS_BYTES = 1024 * 1024;
const MAX_NESTING_DEPTH = 100;

// A value that JSON or PostgreSQL cannot represent is stored as an object with one of these keys.
const REVIVERS: Record<string, (stored: never) => unknown> = {
  $date: (iso: string) => new Date(iso),
  $bigint: (digits: string) => BigInt(digits),
  $utf16: (base64: string) => Buffer.from(base64, "base64").toString("utf16le"),
  $entries: (entries: [unknown, unknown][]) =>
    Object.fromEntries(reviveValue(entries) as [string, unknown][]),
  $null: () => null,
};

class SerializationError extends Error {
  readonly path: (string | number)[] = [];
}

/** Returns the JSON to store. `undefined` is stored as `null`. `root` names the value in error messages. */
export function encodeArguments(jobName: string, args: unknown, root = "args"): string {
  if (args === undefined) return "null";
  const text = JSON.stringify(args === null ? { $null: true } : encodeRoot(jobName, args, root));
  if (text.length * 3 <= MAX_ARGUMENTS_BYTES || Buffer.byteLength(text) <= MAX_ARGUMENTS_BYTES) return text;
  throw new DuesweepError(
    `Job "${jobName}" cannot store ${root}: it takes ${Buffer.byteLength(text)} bytes, and the limit is 1 MiB. ` +
      "Keep the data elsewhere and pass its key.",
  );
}

export function decodeArguments(text: string): unknown {
  const stored: unknown = parseJsonKeepingLargeNumbers(text) ?? undefined;
  return text.includes('"$') ? reviveValue(stored) : stored;
}

function encodeRoot(jobName: string, args: unknown, root: string): unknown {
  try {
    return encodeValue(args, 0);
  } catch (error) {
    if (!(error instanceof SerializationError)) throw error;
    const path = [root, ...error.path.slice(0, 8)].join(".");
    throw new DuesweepError(
      `Job "${jobName}" cannot store ${path}: it is ${error.message}. Use plain objects, ` +
        "arrays, strings, finite numbers, booleans, null, Date and BigInt.",
    );
  }
}

/** An object that is plain JSON is returned as it is, not copied. */
function encodeValue(value: unknown, depth: number): unknown {
  switch (typeof value) {
    case "boolean":
      return value;
    case "string":
      return isStorableText(value) ? value : { $utf16: Buffer.from(value, "utf16le").toString("base64") };
    case "number":
      if (Number.isFinite(value)) return value;
      throw new SerializationError(String(value));
    case "bigint":
      return { $bigint: String(value) };
    case "object":
      return value === null ? null : encodeObject(value, depth);
    default:
      throw new SerializationError(value === undefined ? "undefined" : `a ${typeof value}`);
  }
}

function encodeObject(value: object, depth: number): unknown {
  if (depth >= MAX_NESTING_DEPTH)
    throw new SerializationError(`circular, or nested over ${MAX_NESTING_DEPTH} deep`);
  if (Array.isArray(value)) return Array.from(value, (element, index) => encodeChild(element, index, depth));
  if (value instanceof Date) {
    if (Number.isNaN(value.getTime())) throw new SerializationError("an invalid Date");
    return { $date: value.toISOString() };
  }
  const prototype: unknown = Object.getPrototypeOf(value);
  if (prototype !== null && Object.getPrototypeOf(prototype) !== null) {
    throw new SerializationError(`a ${value.constructor?.name ?? "class instance"}`);
  }

  let result = value as Record<string, unknown>;
  let hasUnsafeKey = false;
  for (const key of Object.keys(value)) {
    const child = result[key];
    if (child === undefined) continue;
    hasUnsafeKey ||= Object.hasOwn(REVIVERS, key) || !isStorableText(key);
    const encoded = encodeChild(child, key, depth);
    if (encoded === child) continue;
    if (result === value) result = { ...value };
    result[key] = encoded;
  }
  if (!hasUnsafeKey) return result;
  const entries = Object.entries(result).filter(([, child]) => child !== undefined);
  return { $entries: entries.map(([key, child]) => [encodeValue(key, depth), child]) };
}

function encodeChild(child: unknown, key: string | number, depth: number): unknown {
  try {
    return encodeValue(child, depth + 1);
  } catch (error) {
    if (error instanceof SerializationError) error.path.unshift(key);
    throw error;
  }
}

function reviveValue(stored: unknown): unknown {
  if (typeof stored !== "object" || stored === null) return stored;
  if (Array.isArray(stored)) return stored.map(reviveValue);
  const entries = Object.entries(stored);
  const [key = "", content] = entries[0] ?? [];
  if (entries.length === 1 && Object.hasOwn(REVIVERS, key)) return REVIVERS[key]?.(content as never);
  return Object.fromEntries(entries.map(([name, child]) => [name, reviveValue(child)]));
}
