import pg from "pg";
import { DuesweepError } from "../errors.ts";
import type { RawResult } from "./driver/batch-query.ts";
import type { Row, Statement, TypeParser } from "./sql.ts";

const parseText: TypeParser = (text) => text;
const { BOOL, INT2, INT4, FLOAT4, FLOAT8, JSON: JSON_TYPE, JSONB, TIMESTAMPTZ } = pg.types.builtins;

const ISO_TIMESTAMPTZ =
  /^(\d{4,})-(\d\d)-(\d\d) (\d\d):(\d\d):(\d\d)(?:\.(\d{1,3})\d*)?([+-])(\d\d)(?::(\d\d))?(?::(\d\d))?( BC)?$/;

// Independent of pg's global type parsers, which the application may have replaced. int8 stays a string.
const DEFAULT_PARSERS = new Map<number, TypeParser>([
  [BOOL, (text) => text === "t"],
  [INT2, Number],
  [INT4, Number],
  [FLOAT4, Number],
  [FLOAT8, Number],
  [JSON_TYPE, JSON.parse],
  [JSONB, JSON.parse],
  [TIMESTAMPTZ, parseTimestamptz],
]);

export function getDefaultParser(typeOid: number): TypeParser {
  return DEFAULT_PARSERS.get(typeOid) ?? parseText;
}

export function parseRows(
  { selectParser = getDefaultParser }: Statement,
  { fields, rows }: RawResult,
): Row[] {
  if (rows.length === 0) return [];
  const parsers = fields.map(({ dataTypeID, name }) => selectParser(dataTypeID, name));
  return rows.map((texts) => {
    const row: Row = {};
    fields.forEach(({ name }, index) => {
      const text = texts[index] as string | null;
      row[name] = text === null ? null : (parsers[index] as TypeParser)(text);
    });
    return row;
  });
}

/**
 * Returns an invalid Date for an infinite value. `new Date(text)` would read another DateStyle as a wrong day,
 * and can't read the offsets with seconds that some session time zones have for old dates.
 */
function parseTimestamptz(text: string): Date {
  if (text.endsWith("infinity")) return new Date(Number.NaN);
  const match = ISO_TIMESTAMPTZ.exec(text);
  if (!match) throw new DuesweepError(`Expected a timestamptz in the ISO DateStyle, but got "${text}".`);
  const getNumber = (group: number): number => Number(match[group] ?? 0);
  const offsetSeconds =
    (match[8] === "-" ? -1 : 1) * (getNumber(9) * 3600 + getNumber(10) * 60 + getNumber(11));
  const date = new Date(0);
  date.setUTCFullYear(match[12] ? 1 - getNumber(1) : getNumber(1), getNumber(2) - 1, getNumber(3));
  date.setUTCHours(
    getNumber(4),
    getNumber(5),
    getNumber(6) - offsetSeconds,
    Number(match[7]?.padEnd(3, "0") ?? 0),
  );
  return date;
}
