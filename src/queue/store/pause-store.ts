import type { Database } from "../../database/database.ts";
import { markPrepared, type QueryExecutor, type Sql, sql, textArray } from "../../database/sql.ts";
import { Batcher } from "../../util/batcher.ts";

export interface Pause {
  kind: "queue" | "lane";
  name: string;
  pausedAt: Date;
}

/** Whether the queue or the lane of `row` is paused. */
export function buildPausedCondition(schema: Sql, row: Sql): Sql {
  return sql`exists (
    select from ${schema}.pauses pause
    where (pause.kind, pause.name) in (('queue', ${row}.queue), ('lane', ${row}.lane)))`;
}

/** The negation of `buildPausedCondition` for many rows. It reads the pauses once, into two hash tables. */
export function buildUnpausedCondition(schema: Sql, row: Sql): Sql {
  return sql`(${row}.queue not in (select name from ${schema}.pauses where kind = 'queue')
    and ${row}.lane not in (select name from ${schema}.pauses where kind = 'lane'))`;
}

/** An array that is read once for a statement, however many rows it is compared with. */
export function buildPausedNamesSql(schema: Sql, kind: Pause["kind"]): Sql {
  return sql`array(select name from ${schema}.pauses where kind = ${kind})`;
}

/** The `pauses` table. */
export class PauseStore {
  readonly #database: Database;
  readonly #pauseReader = new Batcher<void, Pause[]>(async (requests) => {
    const pauses = await this.listPauses(this.#database.workerPool);
    for (const { resolve } of requests) resolve(pauses);
  }, Number.POSITIVE_INFINITY);

  constructor(database: Database) {
    this.#database = database;
  }

  async insertPauses(kind: Pause["kind"], names: string[]): Promise<void> {
    const { schema, enqueuePool } = this.#database;
    await enqueuePool.query(sql`
      insert into ${schema}.pauses (kind, name) select ${kind}, unnest(${textArray(names)})
      on conflict do nothing`);
  }

  async deletePauses(kind: Pause["kind"], names: string[]): Promise<void> {
    const { schema, enqueuePool } = this.#database;
    await enqueuePool.query(
      sql`delete from ${schema}.pauses where kind = ${kind} and name = any(${textArray(names)})`,
    );
  }

  listPauses(session: QueryExecutor = this.#database.enqueuePool): Promise<Pause[]> {
    return session.query<Pause>(
      markPrepared(
        sql`select kind, name, paused_at as "pausedAt" from ${this.#database.schema}.pauses order by 1, 2`,
      ),
    );
  }

  /** `isPaused` for a caller that polls, and holds no connection. Concurrent calls share one statement. */
  async pollIsPaused(queueName: string, lane: string): Promise<boolean> {
    const pauses = await this.#pauseReader.add();
    return pauses.some(({ kind, name }) => name === (kind === "queue" ? queueName : lane));
  }

  async isPaused(queueName: string, lane: string): Promise<boolean> {
    const { schema, workerPool: pool } = this.#database;
    const rows = await pool.query(
      markPrepared(sql`
        select from (values (${queueName}::text, ${lane}::text)) job (queue, lane)
        where ${buildPausedCondition(schema, sql`job`)}`),
    );
    return rows.length > 0;
  }
}
