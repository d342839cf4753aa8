import { join, literal, raw, type Sql, sql } from "../../database/sql.ts";
import { ConfigError } from "../../errors.ts";
import type { Column, Table } from "./catalog.ts";
import { CatalogMismatchError } from "./catalog-mismatch.ts";

/**
 * A record's identity. It is always passed as text, never as a Number or Date, which would lose precision: one
 * column as its text form, and several as a JSON array of text forms.
 */
export class RecordKey {
  readonly columns: Column[];
  readonly columnRefs: Sql[];
  /** Under `schemas`, the text that precedes each key. A key with another prefix matches no row. Otherwise empty. */
  readonly prefix: string;
  /** The key of the current row. */
  readonly text: Sql;
  /** Whether it is a `RowLocationKey`, which changes when its row is updated or moved. */
  readonly isRowLocation: boolean = false;
  /** The index of Citus's distribution column in `columns`. -1 if the table has none. */
  readonly #distributionIndex: number;

  /** The key made of `columnNames`, which must be unique and not null. It defaults to the primary key. */
  static resolve(table: Table, columnNames: string[] | undefined, prefix = ""): RecordKey {
    const columns = columnNames ? resolveUniqueColumns(table, columnNames) : resolvePrimaryKeyColumns(table);
    validateDistributionColumn(table, columns);
    return new RecordKey(table, columns, undefined, prefix);
  }

  constructor(
    table: Table,
    columns: Column[],
    columnRefs: Sql[] = columns.map((column) => table.buildColumnSql(column)),
    prefix = "",
  ) {
    this.prefix = prefix;
    this.columns = columns;
    this.columnRefs = columnRefs;
    this.text = this.buildTextSql(this.columnRefs);
    this.#distributionIndex = columns.findIndex(({ name }) => name === table.distribution?.column);
  }

  /** Citus's distribution column, which is one of `columns`. Undefined if the table has none. */
  get distributionColumn(): Column | undefined {
    return this.columns[this.#distributionIndex];
  }

  /** The text of `distributionColumn` in `key`. Null without that column, and for a key of another format. */
  getDistributionValue(key: string): string | null {
    if (this.#distributionIndex === -1 || !key.startsWith(this.prefix)) return null;
    const text = this.removePrefix(key);
    if (this.columns.length === 1) return text;
    try {
      return JSON.parse(text)[this.#distributionIndex] ?? null;
    } catch {
      // The key was stored under another `key`. The statement that casts it reports the error.
      return null;
    }
  }

  /** Splits `keys` into groups that one statement can lock. Groups are in the order of their first keys. */
  groupByDistributionValue(keys: string[]): string[][] {
    if (this.#distributionIndex === -1) return [keys];
    return [...Map.groupBy(keys, (key) => this.getDistributionValue(key)).values()];
  }

  /** Routes a statement to one shard. `value` is a parameter with the result of `getDistributionValue`. */
  buildShardCondition(value: Sql): Sql {
    const column = this.distributionColumn;
    return column
      ? sql`${this.columnRefs[this.#distributionIndex]} = ${value}::${raw(column.type)}`
      : sql`true`;
  }

  /** The typed column values of `key`, separated by commas. */
  buildValuesSql(key: Sql): Sql {
    return join(this.#buildColumnValues(key), ", ");
  }

  /** The key of a row whose key columns hold `values`. */
  buildTextSql(values: Sql[]): Sql {
    const parts = values.map((value, index) => buildTextCastSql(value, this.columns[index]?.type));
    const partList = join(parts, ", ");
    return this.buildPrefixedSql(
      parts.length === 1 ? partList : sql`array_to_json(array[${partList}])::text`,
    );
  }

  buildPrefixedSql(text: Sql): Sql {
    return this.prefix ? sql`(${literal(this.prefix)} || ${text})` : text;
  }

  removePrefix(key: string): string {
    if (key.startsWith(this.prefix)) return key.slice(this.prefix.length);
    throw new ConfigError(`The key ${key} does not start with its schema, "${this.prefix}".`);
  }

  /** `key` in the canonical form of `text`, whether or not its row exists. */
  buildNormalizedTextSql(key: Sql): Sql {
    return this.buildTextSql(this.#buildColumnValues(key));
  }

  buildEqualsCondition(key: Sql): Sql {
    return sql`(${join(this.columnRefs, ", ")}) = (${this.buildValuesSql(key)})`;
  }

  /** `keys` is a JSON array. */
  buildInCondition(keys: Sql): Sql {
    const buildSelectValuesSql = (source: Sql): Sql =>
      sql`select ${this.buildValuesSql(sql`input.key`)} from ${source} input (key)`;
    const columns = join(this.columnRefs, ", ");
    const keyElements = sql`json_array_elements_text(${keys})`;
    if (this.columns.length === 1) return sql`${columns} = any(array(${buildSelectValuesSql(keyElements)}))`;
    // The planner estimates 10 rows for an array, but 100 for the function, for which it may scan the whole table.
    return sql`(${columns}) in (${buildSelectValuesSql(sql`unnest(array(select ${keyElements}))`)})`;
  }

  #buildColumnValues(prefixedKey: Sql): Sql[] {
    const prefix = literal(this.prefix);
    const key = this.prefix
      ? sql`(case when starts_with(${prefixedKey}::text collate "C", ${prefix}) then substr(${prefixedKey}::text, length(${prefix}) + 1) end)`
      : prefixedKey;
    const buildPartSql = (index: number): Sql =>
      this.columns.length === 1 ? sql`${key}::text` : sql`(${key}::text::json ->> ${raw(String(index))})`;
    return this.columns.map(({ type }, index) => sql`${buildPartSql(index)}::${raw(type)}`);
  }
}

// A plain cast of these types depends on the session's date style and zone.
function buildTextCastSql(value: Sql, type: string | undefined): Sql {
  if (type === "timestamp with time zone") {
    return sql`(to_json(${value} at time zone 'UTC') #>> '{}' || case when isfinite(${value}) then 'Z' else '' end)`;
  }
  const isTime = type === "timestamp without time zone" || type === "date";
  return isTime ? sql`(to_json(${value}) #>> '{}')` : sql`${value}::text`;
}

function validateDistributionColumn({ name, distribution }: Table, keyColumns: Column[]): void {
  if (!distribution?.column || keyColumns.some((column) => column.name === distribution.column)) return;
  throw new CatalogMismatchError(
    `The key of "${name}" lacks its distribution column "${distribution.column}", without which Citus cannot lock ` +
      'a row. Name unique columns that include it in "key".',
  );
}

function resolvePrimaryKeyColumns(table: Table): Column[] {
  const names = table.indexes.find(({ primary }) => primary)?.columns;
  if (names) return names.map((name) => table.getColumn(name as string, "The primary key"));
  throw new CatalogMismatchError(
    `The table "${table.name}" has no primary key. Add one, or name columns that are unique and not null in "key".`,
  );
}

function resolveUniqueColumns(table: Table, columnNames: string[]): Column[] {
  const columns = columnNames.map((name) => table.getColumn(name, '"key"'));
  const isKeyColumn = (name: string | null): boolean => columns.some((column) => column.name === name);
  if (!table.indexes.some((index) => index.unique && !index.partial && index.columns.every(isKeyColumn))) {
    throw new CatalogMismatchError(
      `"key" must identify one row, but the table "${table.name}" has no unique index on (${columnNames.join(", ")}).`,
    );
  }
  const nullableColumn = columns.find(({ notNull }) => !notNull);
  if (!nullableColumn) return columns;
  throw new ConfigError(
    `"key" names "${nullableColumn.name}", which may be null. Such rows could never be swept: make it NOT NULL.`,
  );
}

export interface SweptTable {
  table: Table;
  key: RecordKey;
}
