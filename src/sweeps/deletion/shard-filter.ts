// Citus runs a statement unchanged on one worker node if every distributed table in it is filtered to the same shard.
// Only then does it accept row locks and recursion, and only there do `tableoid` and `ctid` identify a row. A foreign
// key between distributed tables includes their distribution columns, so all rows of a record have the same value.

import { identifier, json, type QueryExecutor, raw, type Sql, sql } from "../../database/sql.ts";
import type { Distribution } from "../rule/distribution.ts";
import type { RecordKey, SweptTable } from "../rule/record-key.ts";

/** Values of the distribution column that belong to one shard. Undefined if the swept table has no such column. */
export type ShardFilter = { type: string; values: (string | null)[] } | undefined;

/** The rows of `keys` must be in one shard. */
export function createShardFilter(key: RecordKey, keys: string[]): ShardFilter {
  const column = key.distributionColumn;
  return (
    column && { type: column.type, values: [...new Set(keys.map((text) => key.getDistributionValue(text)))] }
  );
}

/** Splits `keys` of a Citus table into one group for each shard. */
export async function groupKeysByShard(
  session: QueryExecutor,
  { table, key }: SweptTable,
  keys: string[],
): Promise<string[][]> {
  const column = key.distributionColumn;
  if (!column) return keys.length > 0 ? [keys] : [];
  const pairs = keys.map((text) => [text, key.getDistributionValue(text)]);
  // It must not read `table`: Citus could then run it on a worker node, where that table has another OID.
  const groups = await session.query<{ keys: string[] }>(sql`
    select json_agg(pair -> 0) as keys from json_array_elements(${json(pairs)}) pair
    group by pg_catalog.get_shard_id_for_distribution_column(${table.oid}::oid, (pair ->> 1)::${raw(column.type)})`);
  return groups.map((group) => group.keys);
}

/** `and` with the condition that routes `table`, which the query calls `alias`. Empty if it needs none. */
export function buildShardClause(
  table: { name: string; distribution?: Distribution | undefined },
  shard: ShardFilter,
  alias: string = table.name,
): Sql {
  const columnName = table.distribution?.column;
  if (!shard || !columnName) return sql``;
  const { type, values } = shard;
  const column = identifier(alias, columnName);
  // Citus prunes shards only by constants, so the parameter has the column's type.
  if (values.length <= 1) return sql`and ${column} = ${values[0] ?? null}::${raw(type)}`;
  const elements = values.map((value) => (value === null ? "null" : `"${value.replace(/["\\]/g, "\\$&")}"`));
  return sql`and ${column} = any(${`{${elements}}`}::${raw(type)}[])`;
}
