import { type Sql, sql } from "./sql.ts";

/**
 * A `with` clause that emulates a skip scan: `found` gets one row for each distinct index prefix, at one index
 * probe each. `first` selects the first row. `next` selects the row that follows the row `found`.
 */
export function buildSkipScanSql(first: Sql, next: Sql): Sql {
  return sql`
    with recursive found as (
      (${first})
      union all
      select next.* from found, lateral (${next}) next
    )`;
}
