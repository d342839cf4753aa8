import { and, eq, getTableColumns, is } from "drizzle-orm";
import { getTableConfig, type PgColumn, PgTable } from "drizzle-orm/pg-core";
import type { Db } from "../database/driver/drizzle.ts";
import { DuesweepError } from "../errors.ts";
import { throwInvalidOption } from "../util/validation.ts";

// The `schema` and `records` options of a job.

interface Issue {
  readonly message: string;
  readonly path?: readonly (PropertyKey | { readonly key: PropertyKey })[] | undefined;
}

type ValidationResult<Output> =
  { readonly value: Output; readonly issues?: undefined } | { readonly issues: readonly Issue[] };

/** The part of the Standard Schema interface that we call. Zod, Valibot and ArkType all provide it. */
export interface StandardSchema<Input = unknown, Output = Input> {
  readonly "~standard": {
    readonly validate: (value: unknown) => ValidationResult<Output> | Promise<ValidationResult<Output>>;
    readonly types?: { readonly input: Input; readonly output: Output } | undefined;
  };
}

export class InvalidArgumentsError extends DuesweepError {
  override name = "InvalidArgumentsError";
}

export async function validateArguments(
  jobName: string,
  schema: StandardSchema,
  args: unknown,
): Promise<unknown> {
  const result = await schema["~standard"].validate(args);
  if (!result.issues) return result.value;
  const problems = result.issues.map(({ message, path = [] }) => {
    const keys = path.map((segment) => String(typeof segment === "object" ? segment.key : segment));
    return `${["args", ...keys].join(".")}: ${message}`;
  });
  throw new InvalidArgumentsError(`The arguments of job "${jobName}" are not valid. ${problems.join("; ")}`);
}

type Fields = Record<string, unknown>;

interface Reference {
  argument: string;
  table: PgTable;
  key: [property: string, column: PgColumn][];
}

export class RecordNotFoundError extends DuesweepError {
  override name = "RecordGoneError";
}

/** The properties of a Drizzle table that make up its primary key. */
function getPrimaryKey(table: PgTable): Reference["key"] {
  const composite = getTableConfig(table).primaryKeys[0]?.columns.map(({ name }) => name) ?? [];
  const columns = Object.entries<PgColumn>(getTableColumns(table));
  const declared = composite.flatMap((name) => columns.filter(([, column]) => column.name === name));
  return declared.length > 0 ? declared : columns.filter(([, column]) => column.primary);
}

/** Arguments that are records: stored as their keys, and reloaded for each attempt. */
export class RecordReferences {
  readonly #jobName: string;
  readonly #references: Reference[];

  constructor(jobName: string, tables: Record<string, PgTable | undefined>) {
    this.#jobName = jobName;
    this.#references = Object.entries(tables).map(([argument, table]) => {
      const key = is(table, PgTable) ? getPrimaryKey(table) : [];
      if (table && key.length > 0) return { argument, table, key };
      return throwInvalidOption(
        `"records.${argument}" of job "${jobName}"`,
        "a Drizzle table with a primary key",
        table,
      );
    });
  }

  toKeys(args: unknown): Fields {
    const stored = { ...(args as Fields) };
    for (const reference of this.#listPresentReferences(stored))
      stored[reference.argument] = this.#extractKey(stored, reference);
    return stored;
  }

  async load(db: Db, stored: unknown): Promise<Fields> {
    const args = { ...(stored as Fields) };
    for (const reference of this.#listPresentReferences(args)) {
      const { argument, table, key } = reference;
      const keyValues = this.#extractKey(args, reference);
      const matches = key.map(([property, column]) => eq(column, keyValues[property]));
      const [record] = await db
        .select()
        .from(table)
        .where(and(...matches));
      if (!record) throw new RecordNotFoundError(`The record in args.${argument} no longer exists.`);
      args[argument] = record;
    }
    return args;
  }

  // A key that is missing would match no row, and the job would be discarded as if its record were gone.
  #extractKey(args: Fields, { argument, key }: Reference): Fields {
    const record = args[argument] as Fields;
    const entries = key.map(([property]) => {
      if (record[property] !== undefined && record[property] !== null) return [property, record[property]];
      throw new InvalidArgumentsError(
        `Job "${this.#jobName}" needs args.${argument}.${property}, the record's key. ` +
          `Pass the record, or an object with its ${key.map(([name]) => `"${name}"`).join(" and ")}.`,
      );
    });
    return Object.fromEntries(entries);
  }

  #listPresentReferences(args: Fields): Reference[] {
    return this.#references.filter(({ argument }) => args[argument] !== undefined && args[argument] !== null);
  }
}
