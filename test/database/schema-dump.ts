import type { TestDatabase } from "../support/database.ts";

// Omits what PostgreSQL's versions print differently: the text of views and functions, and the
// not-null constraints that 18 lists by name.
const LIST_OBJECTS_SQL = `
  with relations as (select * from pg_class where relnamespace = 'duesweep'::regnamespace)
  select line from (
    select relname as owner, 0 as section, '' as sort_key, concat_ws(' ',
      case relpersistence when 'u' then 'unlogged' end,
      case relkind when 'r' then 'table' when 'v' then 'view' else 'sequence' end, relname,
      'with (' || array_to_string(reloptions, ', ') || ')') as line
    from relations where relkind in ('r', 'v', 'S')
    union all
    select relname, 1, to_char(attnum, '000'), '  ' || concat_ws(' ', attname, format_type(atttypid, atttypmod),
      (select 'collate ' || collname from pg_collation where oid = attcollation and collname <> 'default'),
      case when attnotnull then 'not null' end, case when attidentity <> '' then 'identity' end,
      'default ' || pg_get_expr(adbin, adrelid))
    from relations join pg_attribute on attrelid = relations.oid and attnum > 0 and not attisdropped
      left join pg_attrdef on (adrelid, adnum) = (attrelid, attnum)
    where relkind in ('r', 'v')
    union all
    select relname, 2, conname, '  ' || pg_get_constraintdef(pg_constraint.oid)
    from relations join pg_constraint on conrelid = relations.oid where contype <> 'n'
    union all
    select relname, 3, indexrelid::regclass::text, '  ' || pg_get_indexdef(indexrelid)
    from relations join pg_index on indrelid = relations.oid where not indisprimary
    union all
    select typname, 0, '', format('enum %s (%s)', typname, string_agg(enumlabel, ', ' order by enumsortorder))
    from pg_type join pg_enum on enumtypid = pg_type.oid where typnamespace = 'duesweep'::regnamespace
    group by typname
    union all
    select proname, 0, pg_get_function_arguments(oid),
      format('function %s(%s) returns %s', proname, pg_get_function_arguments(oid), pg_get_function_result(oid))
    from pg_proc where pronamespace = 'duesweep'::regnamespace
  ) objects order by owner collate "C", section, sort_key collate "C"`;

/** The schema "duesweep" as the catalog describes it. */
export async function dumpSchema(database: TestDatabase): Promise<string> {
  const lines = (await database.query(LIST_OBJECTS_SQL)).map(({ line }) =>
    line.startsWith(" ") ? line : `\n${line}`,
  );
  return `# What the migrations make. Refresh with: npm test -- test/database/migrations.test.ts --update\n${lines.join("\n")}\n`;
}
