// Under `schemas`, a record's key starts with its schema, as in `tenant_7:42`. Jobs, `sweep_memory`, progress, holds,
// audit entries, archives and `idempotencyKey` all use that key, so none of them needs a column for the schema.

import { type Sql, sql } from "../../database/sql.ts";

/** A key or a key prefix, and the period in which it identifies a given record or schema. */
export interface KeyAlias {
  key: string;
  /** Inclusive. */
  since?: Date | undefined;
  /** Exclusive. */
  until?: Date | undefined;
}

const PLAIN_NAME = /^[\w$-]+$/;
/** Valid in JavaScript and in PostgreSQL. Its group is the schema's name, or that name as a JSON string. */
export const KEY_PREFIX_PATTERN: string = String.raw`^([A-Za-z0-9_$-]+|"(?:[^"\\]|\\["\\bfnrt]|\\u00[01][0-9a-f])+"):`;
const KEY_PREFIX = new RegExp(KEY_PREFIX_PATTERN);

/** No schema's prefix starts with that of another. */
export function formatKeyPrefix(schemaName: string): string {
  return `${PLAIN_NAME.test(schemaName) ? schemaName : JSON.stringify(schemaName)}:`;
}

/** The schema with which `key` starts. Undefined if it has no such prefix. */
export function parseKeySchema(key: string): string | undefined {
  const name = KEY_PREFIX.exec(key)?.[1];
  return name?.startsWith('"') ? JSON.parse(name) : name;
}

/** The first text after all keys that start with `keyPrefix`. */
export function getKeyRangeEnd(keyPrefix: string): string {
  return `${keyPrefix.slice(0, -1)};`;
}

/** Whether `timestamp` is in the period of `alias`. */
export function buildAliasPeriodCondition(timestamp: Sql, { since, until }: KeyAlias): Sql {
  return sql`${since ? sql`${timestamp} >= ${since}::timestamptz` : sql`true`}
    and ${until ? sql`${timestamp} < ${until}::timestamptz` : sql`true`}`;
}

/** An indexable condition that the stored key `key` starts with `keyPrefix`. An empty prefix matches every key. */
export function buildKeyRangeCondition(key: Sql, keyPrefix: string): Sql {
  if (keyPrefix === "") return sql`true`;
  return sql`((${key}) collate "C" >= ${keyPrefix} and (${key}) collate "C" < ${getKeyRangeEnd(keyPrefix)})`;
}
