import { getTableColumns } from "drizzle-orm";
import { getTableConfig, type PgColumn, type PgTable } from "drizzle-orm/pg-core";
import pg from "pg";
import type { Database } from "../../database/database.ts";
import { DRIZZLE_TEXT_TYPE_OIDS } from "../../database/driver/drizzle.ts";
import { getErrorMessage } from "../../database/errors.ts";
import { identifier, join, literal, type Row, type Sql, sql, type TypeParser } from "../../database/sql.ts";
import { ConfigError, DuesweepError } from "../../errors.ts";
import type { SweepJob } from "../record-job.ts";
import { inspectTable, splitTableName, type Table } from "./catalog.ts";
import { CatalogMismatchError } from "./catalog-mismatch.ts";
import type { TimeZoneOptions } from "./time-column.ts";

/** Selects and decodes a record's columns as the application's own queries would. */
export interface RowMapper {
  columns: Sql[];
  /** The approximate size of the row's values in bytes. Undefined if all have small, fixed-size types. */
  byteLength?: Sql | undefined;
  /** The parser never throws: `mapRow` does, so that the error is one of the record's attempt. */
  selectParser(type: number): TypeParser;
  mapRow(row: Row): Row;
}

export const EMPTY_ROW_MAPPER: RowMapper = { columns: [], selectParser: () => String, mapRow: () => ({}) };

export async function createRowMapper(
  database: Database,
  job: SweepJob,
  table: Table,
  timeZones: TimeZoneOptions,
): Promise<RowMapper> {
  const nameParts =
    typeof job.table === "string" ? splitTableName(job.table) : getDrizzleTableNameParts(job.table);
  const jobTable = await inspectTable(database.longRunningPool, nameParts);
  if (jobTable.oid !== table.oid) {
    throw new ConfigError(
      `The sweep reads "${table.schema}.${table.name}", but job "${job.name}" handles "${jobTable.schema}.${jobTable.name}".`,
    );
  }
  if (typeof job.table === "string") {
    const fields = table.columns.map(({ name }) => ({
      property: name,
      name,
      decode: (value: unknown) => value,
    }));
    const mapper = createFieldMapper(table, fields, (type) =>
      (database.types ?? pg.types).getTypeParser(type, "text"),
    );
    return addTimeZoneConversion(mapper, table, timeZones);
  }
  const fields = Object.entries<PgColumn>(getTableColumns(job.table)).map(([property, column]) => {
    const hint = ' If it relies on "casing", pass your Drizzle database to createDuesweep.';
    const name = database.drizzle.getColumnName(column);
    if (table.findColumn(name))
      return { property, name, decode: (value: unknown) => database.drizzle.decodeValue(column, value) };
    throw new CatalogMismatchError(
      `The Drizzle table of job "${job.name}" has a column "${name}", which the table "${table.name}" does not have.${hint}`,
    );
  });
  return createFieldMapper(table, fields, (type) =>
    DRIZZLE_TEXT_TYPE_OIDS.has(type) ? String : pg.types.getTypeParser(type),
  );
}

function createFieldMapper(
  table: Table,
  fields: { property: string; name: string; decode(value: unknown): unknown }[],
  selectParser: RowMapper["selectParser"],
): RowMapper {
  const aliasedFields = fields.map((field, index) => ({ ...field, alias: `column_${index}` }));
  return {
    columns: aliasedFields.map((field) => sql`${table.buildColumnSql(field)} as ${identifier(field.alias)}`),
    byteLength: buildByteLengthSql(table, fields),
    selectParser: (type) => guardedParsers.getOrInsertComputed(selectParser(type), guardParser),
    mapRow(row) {
      const record: Row = {};
      for (const { property, name, alias, decode } of aliasedFields) {
        const value = row[alias];
        if (value instanceof ParseFailure) {
          const message = `The type parser of the column "${name}" threw: ${getErrorMessage(value.cause)}`;
          throw new DuesweepError(message, { cause: value.cause });
        }
        record[property] = value === null ? null : decode(value);
      }
      return record;
    },
  };
}

/** The value of a column whose type parser threw. */
class ParseFailure {
  readonly cause: unknown;

  constructor(cause: unknown) {
    this.cause = cause;
  }
}

const guardedParsers = new WeakMap<TypeParser, TypeParser>();

function guardParser(parse: TypeParser): TypeParser {
  return (text) => {
    try {
      return parse(text);
    } catch (error) {
      return new ParseFailure(error);
    }
  };
}

const SMALL_TYPES =
  /^(smallint|integer|bigint|boolean|real|double precision|uuid|date|interval|time(stamp)? with(out)? time zone)$/;
/** `octet_length` reads the size of these types from the header, without decompressing the value. */
const STRING_TYPES = /^(text|character varying|bytea)$/;

function buildByteLengthSql(table: Table, fields: { name: string }[]): Sql | undefined {
  const lengths = fields.flatMap((field) => {
    const type = table.findColumn(field.name)?.type ?? "";
    if (SMALL_TYPES.test(type)) return [];
    const value = STRING_TYPES.test(type)
      ? table.buildColumnSql(field)
      : sql`${table.buildColumnSql(field)}::text`;
    return [sql`coalesce(octet_length(${value}), 0)::bigint`];
  });
  return lengths.length > 0 ? join(lengths, " + ") : undefined;
}

/**
 * pg reads a `timestamp` or a `date` in the process's time zone. This replaces each such Date by the instant
 * that the server computes in the rule's zone, so that it equals `dueAt` at a daylight saving change too.
 */
function addTimeZoneConversion(
  mapper: RowMapper,
  table: Table,
  { columnZone = "UTC", timeZone }: TimeZoneOptions,
): RowMapper {
  const zonesByType = new Map([
    ["timestamp without time zone", columnZone],
    ["date", timeZone],
  ]);
  const zonedColumns = table.columns.flatMap((column, index) => {
    const elementType = column.type.replace(/\[\]$/, "");
    const zone = zonesByType.get(elementType);
    if (zone === undefined) return [];
    const alias = `column_${index}_epoch_ms`;
    const expression =
      elementType === column.type
        ? buildEpochMsSql(table.buildColumnSql(column), zone)
        : sql`array_to_string(array(
            select ${buildEpochMsSql(sql`duesweep_element`, zone)} from unnest(${table.buildColumnSql(column)}) duesweep_element), ',')`;
    return [{ name: column.name, alias, expression: sql`${expression} as ${identifier(alias)}` }];
  });
  return {
    ...mapper,
    columns: [...mapper.columns, ...zonedColumns.map(({ expression }) => expression)],
    mapRow(row) {
      const record = mapper.mapRow(row);
      for (const { name, alias } of zonedColumns) {
        record[name] = replaceDates(record[name], String(row[alias]).split(",").values());
      }
      return record;
    },
  };
}

/**
 * Selects the instant and the wall-clock time in epoch milliseconds, as text separated by a space. NaN for null,
 * and for a value beyond the range of a Date.
 */
function buildEpochMsSql(value: Sql, zone: string): Sql {
  return sql`case when ${value} < '275760-09-13'
    then floor(extract(epoch from ${value}::timestamp at time zone ${literal(zone)}) * 1000) || ' '
      || floor(extract(epoch from ${value}::timestamp) * 1000) else 'NaN' end`;
}

/** Replaces each Date in `value`. Null, Infinity and results of the application's own type parser are unchanged. */
function replaceDates(value: unknown, epochsMs: Iterator<string>): unknown {
  if (Array.isArray(value)) return value.map((element) => replaceDates(element, epochsMs));
  const [epochMs, wallTimeMs] = String(epochsMs.next().value).split(" ");
  return value instanceof Date ? createZonedDate(Number(epochMs), Number(wallTimeMs)) : value;
}

function getDrizzleTableNameParts(table: PgTable): string[] {
  const { schema, name } = getTableConfig(table);
  return schema ? [schema, name] : [name];
}

const LOCAL_GETTER_UNITS = [
  "FullYear",
  "Month",
  "Date",
  "Day",
  "Hours",
  "Minutes",
  "Seconds",
  "Milliseconds",
] as const;

/**
 * A Date at `epochMs` whose local getters return the wall time `wallTimeMs`. pg serializes a Date
 * parameter from its local getters, so a plain Date would be written back as another `date` or `timestamp`
 * wherever the process's time zone differs from the column's. A handler would then match the wrong row.
 */
function createZonedDate(epochMs: number, wallTimeMs: number): Date {
  const date = new Date(epochMs);
  const offsetMs = wallTimeMs - epochMs;
  if (Number.isNaN(offsetMs) || date.getTimezoneOffset() * -60_000 === offsetMs) return date;
  // Once the handler has modified the Date, use the default getters.
  const overrideGetter = (name: `get${string}` & keyof Date, value: number): void => {
    const getValue = (): unknown =>
      date.getTime() === epochMs ? value : Reflect.apply(Date.prototype[name], date, []);
    Object.defineProperty(date, name, { value: getValue });
  };
  const wallTime = new Date(wallTimeMs);
  for (const unit of LOCAL_GETTER_UNITS) overrideGetter(`get${unit}`, wallTime[`getUTC${unit}`]());
  overrideGetter("getTimezoneOffset", offsetMs / -60_000);
  return date;
}
