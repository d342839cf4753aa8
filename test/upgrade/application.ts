// The tables and jobs of the application that is upgraded. Both versions load this module, so it must not
// import duesweep at run time: the caller passes its own version to `defineJobs`.
import { type SQL, sql } from "drizzle-orm";
import type * as duesweep from "../../src/index.ts";

export type Version = "0.1.0" | "current";

/** One committed call of a handler: a row of the table `executions`. */
export interface Execution {
  id: number;
  /** The job's name and its argument, or the swept table and the record's id: `invoices:2`. */
  label: string;
  version: Version;
  idempotencyKey: string | null;
}

export interface HandlerHooks {
  /** Called before an execution is stored. Throwing fails the attempt. */
  beforeExecution?(execution: Omit<Execution, "id">): void;
}

/** Each has the columns of `documents`. `defineJobs` registers a record job `process_TABLE` for each. */
const SWEPT_TABLES = [
  "documents",
  "tokens",
  "uploads",
  "bookings",
  "members",
  "birthdays",
  "tickets",
  "invoices",
  "feeds",
  "drafts",
];

export const CREATE_TABLE_STATEMENTS: string[] = [
  `create table executions (id serial, label text not null, version text not null, "idempotencyKey" text)`,
  "create table tenants (id integer primary key, retention interval not null)",
  "insert into tenants values (1, '1 day')",
  ...SWEPT_TABLES.map(
    (table) => `create table ${table} (
      id integer primary key,
      tenant_id integer not null default 1,
      due_at timestamptz,
      local_due_at timestamp,
      due_on date,
      legal_hold boolean not null default false,
      unique (tenant_id, id)
    )`,
  ),
];

interface Executor {
  execute(statement: SQL): PromiseLike<{ rows: unknown[] }>;
}

export async function queryRows<Row>(db: Executor, statement: string): Promise<Row[]> {
  return (await db.execute(sql.raw(statement))).rows as Row[];
}

/** Inserts the ids `firstId` to `lastId`, 40 days overdue. Both timestamps end in 123456 microseconds. */
export async function insertDueRecords(
  db: Executor,
  table: string,
  firstId: number,
  lastId: number,
): Promise<void> {
  await queryRows(
    db,
    `insert into ${table} (id, due_at, local_due_at, due_on)
     select id, due_at, due_at, due_at
     from generate_series(${firstId}, ${lastId}) id,
       date_trunc('second', now() - interval '40 days') second,
       lateral (select second + interval '0.123456 seconds' as due_at) due`,
  );
}

export function defineJobs(
  { job, recordJob, bulkJob }: typeof duesweep,
  version: Version,
  hooks: HandlerHooks = {},
) {
  // No retry becomes due by itself during a test.
  const backoff = "6 hours";

  async function storeExecution(db: Executor, label: string, idempotencyKey: string | null = null) {
    hooks.beforeExecution?.({ label, version, idempotencyKey });
    await db.execute(
      sql`insert into executions (label, version, "idempotencyKey") values (${label}, ${version}, ${idempotencyKey})`,
    );
  }

  function defineJob(name: string, options?: duesweep.JobOptions<unknown>) {
    return job(name, (args: unknown, { db }) => storeExecution(db, `${name}:${args}`), {
      backoff,
      ...options,
    });
  }

  const namedJobs = {
    plain: defineJob("plain"),
    singleAttempt: defineJob("singleAttempt", { attempts: 1 }),
    rateLimited: defineJob("rateLimited", { rate: { limit: "1 per day" } }),
    serial: defineJob("serial", { concurrency: { limit: 1 } }),
    resumable: job(
      "resumable",
      async (_: unknown, { db, step }) => {
        const openedBy = await step("open", () => storeExecution(db, "resumable:open").then(() => version));
        await step("copy", async ({ cursor = 0n, checkpoint }: duesweep.Step<bigint>) => {
          for (let index = cursor; index < 4n; index++) {
            await storeExecution(db, `resumable:${index}`);
            await checkpoint(index + 1n);
          }
        });
        await storeExecution(db, `resumable:opened by ${openedBy}`);
      },
      { backoff },
    ),
    deleteUploads: bulkJob("deleteUploads", "uploads", async (rows, { tx }) => {
      for (const { id } of rows) {
        await storeExecution(tx, `uploads:${id}`);
        await tx.execute(sql`delete from uploads where id = ${id}`);
      }
    }),
  };

  // The handler deletes the row only if the entry has `args: { delete: true }`.
  const recordJobs = SWEPT_TABLES.map((table) =>
    recordJob(
      `process_${table}`,
      table,
      async ({ id }, { tx, args, idempotencyKey }) => {
        await storeExecution(tx, `${table}:${id}`, idempotencyKey);
        if ((args as { delete?: boolean } | undefined)?.delete)
          await tx.execute(sql`delete from ${sql.identifier(table)} where id = ${id}`);
      },
      { backoff, retryOn: (error) => !(error instanceof RangeError) },
    ),
  );

  return { ...namedJobs, all: [...Object.values(namedJobs), ...recordJobs] };
}

export type Jobs = ReturnType<typeof defineJobs>;

/** Options of `createDuesweep` in a form that can be sent to a child process. */
export interface DatabaseLocation {
  /** A `postgres://` URL, or the directory of an embedded database. */
  database: string;
  queueDatabase?: string;
}

export function buildDatabaseOptions(
  { embedded }: typeof duesweep,
  { database, queueDatabase }: DatabaseLocation,
): Pick<duesweep.DuesweepOptions, "database" | "queueDatabase"> {
  return {
    database: URL.canParse(database) ? database : embedded(database),
    ...(queueDatabase && { queueDatabase }),
  };
}
