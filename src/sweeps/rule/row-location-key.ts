import type { RecurringEntry, SweepConfig } from "../../config/entry.ts";
import { type QueryExecutor, type Sql, sql } from "../../database/sql.ts";
import type { Column, Table } from "./catalog.ts";
import { CatalogMismatchError } from "./catalog-mismatch.ts";
import { RecordKey } from "./record-key.ts";

/** The parts of a rule that decide whether it needs a key. Without `work`, only `sweep` is considered. */
export type KeyedRule = Partial<Pick<RecurringEntry, "work" | "auditFor">> & {
  sweep: Pick<SweepConfig, "key" | "repeat">;
};

const COLUMNS: Column[] = [
  { name: "tableoid", type: "oid", notNull: true },
  { name: "ctid", type: "tid", notNull: true },
  { name: "version", type: "text", notNull: true },
];

/**
 * Identifies one row version of a table without a key: its partition, its `ctid`, and a version made of the
 * partition's file and `xmin`. `xmin` tells apart a row that reuses the `ctid` after VACUUM, and the file one that
 * takes it in a rewrite such as VACUUM FULL. A row that moves no longer matches, and a later pass finds it again.
 */
class RowLocationKey extends RecordKey {
  override readonly isRowLocation = true;
  readonly #ctid: Sql;

  constructor(table: Table) {
    const [tableoid, ctid, xmin] = ["tableoid", "ctid", "xmin"].map((name) =>
      table.buildColumnSql({ name }),
    ) as [Sql, Sql, Sql];
    const version = sql`(pg_relation_filenode(${tableoid})::text || ':' || ${xmin}::text)`;
    super(table, COLUMNS, [tableoid, ctid, version]);
    this.#ctid = ctid;
  }

  // The first condition gives a TID scan. `is true` keeps the second a hashed subplan: as a join, it could be
  // planned as a nested loop over both lists.
  override buildInCondition(keys: Sql): Sql {
    const keyElements = sql`json_array_elements_text(${keys}) input (key)`;
    return sql`(${this.#ctid} = any(array(select (input.key::json ->> 1)::tid from ${keyElements}))
      and (${this.text} in (select input.key from ${keyElements})) is true)`;
  }
}

/** The rule's key. A plain delete on a table without one gets a `RowLocationKey`. */
export async function resolveRecordKey(
  session: QueryExecutor,
  table: Table,
  rule: KeyedRule,
): Promise<RecordKey> {
  if (rule.sweep.key || table.indexes.some(({ primary }) => primary))
    return RecordKey.resolve(table, rule.sweep.key);
  // A `ctid` is unique only within one shard, and differs between the copies of a reference table.
  if (table.distribution) throw createKeyRequiredError(table, "a sweep of a Citus table");
  const feature = findKeyedFeature(rule) ?? (await findKeyedDependency(session, table));
  if (feature) throw createKeyRequiredError(table, feature);
  return new RowLocationKey(table);
}

export function createKeyRequiredError(table: Table, feature: string): CatalogMismatchError {
  return new CatalogMismatchError(
    `The table "${table.name}" has no primary key, which ${feature} needs. Add one, or name columns that are ` +
      'unique and not null in "key".',
  );
}

function findKeyedFeature({ sweep, work, auditFor }: KeyedRule): string | undefined {
  if (sweep.repeat) return '"repeat"';
  if (auditFor) return '"audit_for"';
  if (!work) return undefined;
  if (work.kind !== "delete") return `"${work.kind}"`;
  const [option] = Object.entries(work).find(([name, value]) => name !== "kind" && value !== undefined) ?? [];
  return option && `"${option.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`)}"`;
}

/** A foreign key's action or a rewrite rule may update due rows, which moves them. A foreign table has no local file. */
async function findKeyedDependency(session: QueryExecutor, table: Table): Promise<string | undefined> {
  const [dependency] = await session.query<{ description: string }>(sql`
    with recursive tree (oid) as (
      select ${table.oid}::oid union select inhrelid from pg_inherits join tree on inhparent = tree.oid)
    select format('a delete under the foreign key "%s"', conname) as description
    from pg_constraint where contype = 'f' and confrelid in (select oid from tree)
    union all
    select format('a delete under the rewrite rule "%s"', rulename) from pg_rewrite where ev_class = ${table.oid}::oid and ev_type = '4'
    union all
    select format('a delete from the foreign table "%s"', relname)
    from pg_class where relkind = 'f' and oid in (select oid from tree)
    limit 1`);
  return dependency?.description;
}
