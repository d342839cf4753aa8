// The Bloom filter in `handled_pages.key_filter`. An index on the keys would cost a write for each handled record.
// Filters are stored, so the hash functions must never change.

import { crc32 } from "node:zlib";
import { join, type Sql, sql } from "../database/sql.ts";

/** With four hash functions, about 1% of the filters that lack a key match it. */
const BITS_PER_KEY = 10;
/** One odd multiplier of the key's CRC-32 for each hash function. */
const MULTIPLIERS = [0x9e3779b1, 0x85ebca6b, 0xc2b2ae35, 0x27d4eb2f];

export function createKeyFilter(keys: readonly string[]): Buffer {
  const filter = Buffer.alloc(Math.ceil((keys.length * BITS_PER_KEY) / 8) + 1);
  const scale = (filter.length * 8) / 2 ** 32;
  for (const key of keys) {
    const checksum = crc32(key);
    for (const multiplier of MULTIPLIERS) {
      const bitIndex = Math.floor(computeHash(checksum, multiplier) * scale);
      filter[bitIndex >> 3] = (filter[bitIndex >> 3] as number) | (1 << (bitIndex & 7));
    }
  }
  return filter;
}

/** False only if the keys of `filter` do not include `key`. True if `filter` is null. */
export function buildMayContainCondition(filter: Sql, key: string): Sql {
  const conditions = MULTIPLIERS.map((multiplier) => {
    const hash = computeHash(crc32(key), multiplier);
    return sql`get_bit(${filter}, (${hash}::bigint * 8 * octet_length(${filter})) >> 32) = 1`;
  });
  return sql`(${filter} is null or ${join(conditions, " and ")})`;
}

function computeHash(checksum: number, multiplier: number): number {
  return Math.imul(checksum, multiplier) >>> 0;
}
