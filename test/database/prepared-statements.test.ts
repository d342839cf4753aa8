import { sql } from "drizzle-orm";
import { bigint, customType, integer, jsonb, pgTable, text, timestamp } from "drizzle-orm/pg-core";
import { expect, onTestFinished, test, vi } from "vitest";
import { createApp } from "../support/app.ts";
import { createPgBouncer } from "../support/fixtures.ts";
import { buildTrashRule, createIncinerateJob, createMailbox, createSequence } from "../support/mailbox.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";

/**
 * Sweeps `messageCount` due messages on one connection, calls `hook` in each record transaction, and returns
 * the logged warnings and errors.
 */
async function runSweep(url, mailbox, messageCount, hook) {
  await mailbox.trashMessages(createSequence(messageCount), 40);
  const jobs = [createIncinerateJob(hook, { backoff: "1 ms" })];
  const app = await createApp({ database: url, jobs, yaml: buildTrashRule() });
  await app.start({ concurrency: 1 });
  await app.trigger("empty_trash");
  await expect.poll(mailbox.listMessageIds).toEqual([]);
  await app.stop();
  return app.logs.filter(({ level }) => level === "warn" || level === "error");
}

describeIfAvailable("postgres", "a handler's prepared statements", () => {
  test("return the same results as the application's own queries", async () => {
    const bytes = customType({ dataType: () => "bytea" });
    const samples = pgTable("samples", {
      id: integer(),
      big: bigint({ mode: "bigint" }),
      at: timestamp({ withTimezone: true }),
      tags: text().array(),
      data: jsonb(),
      raw: bytes(),
      none: text(),
    });
    const sample = {
      big: 2n ** 60n + 1n,
      at: new Date(5),
      tags: ['a"b', "c,d"],
      data: { é: [1, null] },
      raw: Buffer.from([0, 255]),
      none: null,
    };
    const mailbox = await createMailbox();
    await mailbox.query(`
      create table samples (id integer, big bigint, at timestamptz, tags text[], data jsonb, raw bytea, "none" text)`);
    const observations = [];
    await runSweep(mailbox.url, mailbox, 3, async (id, { tx }) => {
      const [inserted] = await tx
        .insert(samples)
        .values({ id, ...sample })
        .returning();
      const { rowCount, command } = await tx.update(samples).set({ none: null });
      const { rows } = await tx.execute(
        sql`select ${new Date(7)}::timestamptz = to_timestamp(0.007) as same`,
      );
      observations.push({ inserted, rowCount, command, rows });
    });
    expect(observations).toEqual(
      createSequence(3).map((id) => ({
        inserted: { id, ...sample },
        rowCount: id,
        command: "UPDATE",
        rows: [{ same: true }],
      })),
    );
  });

  test("are evicted beyond the cache's capacity, and still return correct results", async () => {
    const mailbox = await createMailbox();
    const sums = [];
    let preparedCount = 0;
    const errorLogs = await runSweep(mailbox.url, mailbox, 3, async (id, { tx }) => {
      for (const n of createSequence(250)) {
        sums.push((await tx.execute(sql`select ${id}::integer + ${sql.raw(String(n))} as sum`)).rows[0].sum);
      }
      preparedCount = (await tx.execute("select from pg_prepared_statements")).rowCount;
    });
    expect(sums).toEqual(createSequence(3).flatMap((id) => createSequence(250).map((n) => id + n)));
    expect([preparedCount, errorLogs]).toEqual([200, []]);
  });

  test("return the new columns after a schema change", async () => {
    const mailbox = await createMailbox();
    await mailbox.query("create table notes as select 1 as id");
    const rowsById = new Map();
    await runSweep(mailbox.url, mailbox, 3, async (id, { tx }) => {
      rowsById.set(id, (await tx.execute(sql`select * from notes where id = ${1}`)).rows[0]);
      if (id === 1) await tx.execute("alter table notes add body text default 'new'");
    });
    expect(createSequence(3).map((id) => rowsById.get(id))).toEqual([
      { id: 1 },
      { id: 1, body: "new" },
      { id: 1, body: "new" },
    ]);
  });

  test("fail at most one attempt when a schema change invalidates several of them", async () => {
    const mailbox = await createMailbox();
    await mailbox.query("create table notes as select 1 as id");
    const errorLogs = await runSweep(mailbox.url, mailbox, 2, async (id, { tx }) => {
      for (const n of createSequence(5))
        await tx.execute(sql`select * from notes where id = ${1} limit ${sql.raw(String(n))}`);
      if (id === 1) await tx.execute("alter table notes add body text");
    });
    expect(errorLogs.length).toBeLessThanOrEqual(1);
  });

  test("fail no attempt when only the record's re-check statement is invalidated", async () => {
    const mailbox = await createMailbox();
    await mailbox.query("alter table messages add size integer");
    const attempts = [];
    await runSweep(mailbox.url, mailbox, 2, async (id, { tx, attempt }) => {
      attempts.push(attempt);
      if (id === 1) await tx.execute("alter table messages alter size type bigint");
    });
    expect(attempts).toEqual([1, 1]);
  });
});

describeIfAvailable("pgbouncer", "behind a pooler", () => {
  test("records share prepared statements, and never execute one that another client prepared", async () => {
    const mailbox = await createMailbox();
    const { url } = await createPgBouncer(mailbox.url, { default_pool_size: 3 });
    // Only quick records are prefetched and chained. A slower clock keeps them quick on a loaded machine.
    const readClock = performance.now.bind(performance);
    const startedAtMs = readClock();
    const clock = vi.spyOn(performance, "now");
    clock.mockImplementation(() => startedAtMs + (readClock() - startedAtMs) / 10);
    onTestFinished(() => clock.mockRestore());
    for (const sign of ["+", "-"]) {
      const results = [];
      let maxRunCount = 0;
      const errorLogs = await runSweep(url, mailbox, 200, async (id, { tx }) => {
        const { rows } = await tx.execute(sql`
          select ${id}::integer ${sql.raw(sign)} 1 as result, max(generic_plans + custom_plans)::integer as runs
          from pg_prepared_statements where statement like '%as result%'`);
        results.push(rows[0].result);
        maxRunCount = Math.max(maxRunCount, rows[0].runs);
      });
      expect(results.sort((a, b) => a - b)).toEqual(
        createSequence(200).map((id) => (sign === "+" ? id + 1 : id - 1)),
      );
      expect(errorLogs).toEqual([]);
      expect(maxRunCount).toBeGreaterThan(1);
    }
  });

  // From 1.21 on, PgBouncer can cache prepared statements. It identifies them by their text, and ignores
  // Close.
  test("a statement's text changes periodically", async () => {
    const mailbox = await createMailbox();
    const { url } = await createPgBouncer(mailbox.url);
    const texts = new Set();
    await runSweep(url, mailbox, 1, async (id, { tx }) => {
      const query = sql`select current_query() as text where ${id}::integer > 0`;
      await waitUntil(async () => texts.add((await tx.execute(query)).rows[0].text).size > 1);
    });
    expect(texts.size).toBe(2);
  });
});
