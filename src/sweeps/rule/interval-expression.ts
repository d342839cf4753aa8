import type { DurationSource } from "../../config/entry.ts";
import { buildIntervalSql, type QueryExecutor, type Sql, sql } from "../../database/sql.ts";
import { ConfigError } from "../../errors.ts";
import { type Column, inspectTable, splitTableName, type Table } from "./catalog.ts";
import { type Expression, inspectExpression, requireType } from "./expression.ts";

/** A sweep's period as SQL over its table. */
export interface IntervalExpression {
  interval: Sql;
  /**
   * Whether the period is read from a row. `interval` is then null for a value that is not positive, or is too
   * large.
   */
  isFromData: boolean;
  tenantJoin?: TenantJoin;
  /** The user's expression, for a per-row period. */
  expression?: Expression;
}

export interface TenantJoin {
  /** One row for each tenant: `duesweep_id` and `duesweep_period`. */
  rows: Sql;
  via: Column;
}

export async function compileInterval(
  session: QueryExecutor,
  table: Table,
  source: DurationSource,
  fieldName: string,
): Promise<IntervalExpression> {
  if (source.kind === "fixed") return { interval: buildIntervalSql(source.period), isFromData: false };
  if (source.kind === "sql")
    return { ...(await inspectInterval(session, table, source.sql, fieldName)), isFromData: true };

  const via = table.getColumn(source.via, '"via"');
  const tenantTable = await inspectTable(session, splitTableName(source.from));
  const { interval: period } = await inspectInterval(session, tenantTable, source.period, '"period"');
  const rows = sql`(
    select ${tenantTable.buildColumnSql({ name: findReferencedColumnName(table, via, tenantTable) })} as duesweep_id, ${period} as duesweep_period
    from ${tenantTable.sql}) duesweep_tenant`;
  const interval = sql`(select duesweep_period from ${rows} where duesweep_id = ${table.buildColumnSql(via)})`;
  return { interval, isFromData: true, tenantJoin: { rows, via } };
}

async function inspectInterval(
  session: QueryExecutor,
  table: Table,
  sourceText: string,
  fieldName: string,
): Promise<{ interval: Sql; expression: Expression }> {
  const hint = ` Give it a unit, as in: (${sourceText}) * interval '1 day'`;
  const expression = requireType(
    await inspectExpression(session, table, sourceText, fieldName),
    "interval",
    fieldName,
    hint,
  );
  // A value such as 9999999 days, meant as "never", would overflow a timestamp and fail the sweep for all tenants.
  const interval = sql`(case when ${expression.sql} > interval '0' and ${expression.sql} <= interval '1000 years' then ${expression.sql} end)`;
  return { interval, expression };
}

function findReferencedColumnName(table: Table, via: Column, tenantTable: Table): string {
  const foreignKey = table.references.find(
    (reference) => reference.column === via.name && reference.table === tenantTable.oid,
  );
  const [firstKeyColumn, ...otherKeyColumns] =
    tenantTable.indexes.find((index) => index.primary)?.columns ?? [];
  const target = foreignKey?.target ?? (otherKeyColumns.length === 0 ? firstKeyColumn : undefined);
  if (target) return target;
  throw new ConfigError(
    `"via" must point at one row of "${tenantTable.name}": by a foreign key, or at a primary key of one column. ` +
      "Otherwise write the period as { sql: ... }.",
  );
}
