import type { AppContext } from "../../../src/app/app-context.ts";
import { getInternals } from "../../../src/app/internals.ts";
import { identifier, join, raw, type Sql, sql, textArray } from "../../../src/database/sql.ts";
import type { Duesweep } from "../../../src/index.ts";
import { parseDuration } from "../../../src/schedule/duration.ts";
import { buildCopyRowsSql, buildCopyValuesSql } from "../../../src/sweeps/deletion/archive/copy-sql.ts";
import {
  buildInsertArchivedSql,
  createArchiveId,
  type DeletionRef,
} from "../../../src/sweeps/deletion/archive/deletion-store.ts";
import type { SweepFixture } from "../fixture.ts";

/** One statement of a deletion. `recordKey` is SQL over the table's columns, and selects the rows if it is a key. */
export interface DeletionStep {
  table: string;
  recordKey: string;
  nullify?: { columns: string[]; keyColumns: string[] };
}

export async function getReadyContext(app: Duesweep): Promise<AppContext> {
  const { appContext } = getInternals(app);
  await appContext.waitUntilReady();
  return appContext;
}

/** Runs `steps` for the records `keys` in one statement, and stores their copies under `archiveId`. */
export function buildStepsSql(schema: Sql, archiveId: string, keys: string[], steps: DeletionStep[]): Sql {
  const expressions = steps.map(({ table: name, recordKey, nullify }, index) => {
    const source = raw(`changed_${index}`);
    const target = { schema, archiveId, source, table: { schema: "public", name } };
    const key = sql`(${raw(recordKey)})::text`;
    const isSelected = sql`${key} = any(${textArray(keys)})`;
    const change = nullify
      ? sql`
        update ${identifier(name)} changed
        set ${join(
          nullify.columns.map((column) => sql`${identifier(column)} = null`),
          ", ",
        )}
        from (select ctid as tuple_id, ${key} as record_key, old_row from ${identifier(name)} old_row where ${isSelected}) found
        where changed.ctid = tuple_id returning record_key, old_row, changed as new_row`
      : sql`delete from ${identifier(name)} old_row where ${isSelected} returning ${key} as record_key, old_row`;
    const copy = nullify ? buildCopyValuesSql({ ...target, ...nullify }) : buildCopyRowsSql(target);
    return sql`${source} as (${change}), ${raw(`copied_${index}`)} as (${copy})`;
  });
  return sql`with ${join(expressions, ", ")} select`;
}

/** Deletes a page of records of the sweep `tidy`, and archives them for 7 days. */
export async function archiveRecords(
  app: Duesweep,
  keys: string[],
  ...statements: DeletionStep[][]
): Promise<DeletionRef[]> {
  const { schema, recordPool } = (await getReadyContext(app)).appDatabase;
  const archiveId = createArchiveId();
  await recordPool.runInTransaction([
    ...statements.map((steps) => buildStepsSql(schema, archiveId, keys, steps)),
    buildInsertArchivedSql(schema, {
      sweep: "tidy",
      archiveId,
      keys: textArray(keys),
      archiveFor: parseDuration("7 days"),
    }),
  ]);
  return keys.map((key) => ({ archiveId, key }));
}

/** The text of every row of `tables`, in a fixed order. */
export function dumpTables({ readColumn }: SweepFixture, ...tables: string[]): Promise<unknown[][]> {
  return Array.fromAsync(tables, (table) =>
    readColumn(`select dumped::text from ${table} dumped order by 1`),
  );
}
