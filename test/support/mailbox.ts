// The shared fixture of the guarantee and fault tests: trashed messages, and an audit table of handler runs.
import { sql } from "drizzle-orm";
import { type RecordContext, recordJob } from "../../src/index.ts";
import type { Cluster } from "./cluster.ts";
import { createDatabase, type TestDatabase } from "./database.ts";

export interface Mailbox extends TestDatabase {
  /** Upserts the messages with a `trashed_at` of `daysAgo` days ago. */
  trashMessages(ids: number | number[], daysAgo: number): Promise<void>;
  /** Returns the ids of the remaining messages. */
  listMessageIds(): Promise<number[]>;
  /** Returns the message id of each committed handler run. */
  listEffectIds(): Promise<number[]>;
}

type Hook = (id: number, context: RecordContext) => unknown;

export async function createMailbox(cluster?: Cluster): Promise<Mailbox> {
  const database = await createDatabase(cluster);
  await database.query(`
    create table messages (id integer primary key, trashed_at timestamptz);
    create index on messages (trashed_at);
    create table effects (id integer not null)`);
  const listIds = async (table: string): Promise<number[]> =>
    (await database.query(`select id from ${table} order by id`)).map(({ id }) => id);
  return {
    ...database,
    async trashMessages(ids, daysAgo) {
      await database.query(
        `insert into messages select unnest($1::integer[]), now() - $2 * interval '24 hours'
        on conflict (id) do update set trashed_at = excluded.trashed_at`,
        [[ids].flat(), daysAgo],
      );
    },
    listMessageIds: () => listIds("messages"),
    listEffectIds: () => listIds("effects"),
  };
}

export function buildTrashRule(after = "30 days", { schedule = "0 3 29 2 *", sweep = "" } = {}): string {
  return `
empty_trash:
  schedule: ${schedule}
  sweep: { table: messages, due: trashed_at, after: ${after}, ${sweep} }
  job: incinerate
`;
}

/** Creates a job that inserts into `effects`, awaits `hook` and deletes the message, in one record transaction. */
export function createIncinerateJob(
  hook?: Hook,
  options?: Parameters<typeof recordJob>[3],
): ReturnType<typeof recordJob> {
  return recordJob(
    "incinerate",
    "messages",
    async ({ id }, context) => {
      await context.tx.execute(sql`insert into effects values (${id})`);
      await hook?.(id as number, context);
      await context.tx.execute(sql`delete from messages where id = ${id}`);
    },
    options,
  );
}

/** Returns the integers from 1 to `count`. */
export function createSequence(count: number): number[] {
  return Array.from({ length: count }, (_, index) => index + 1);
}
