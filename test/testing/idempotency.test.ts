import { sql } from "drizzle-orm";
import { expect, test } from "vitest";
import { bulkJob, type JobContext, job, type Middleware, recordJob } from "../../src/index.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { setUpOnServer } from "./fixture.ts";

const CREATE_TABLES_SQL = `
  create table orders (id int primary key, paid boolean, total int, due_at timestamptz);
  create table charges (id serial primary key, order_id int unique, at timestamptz default now(), token text);
  create table lines (id uuid default gen_random_uuid(), charge_id int references charges);
  insert into orders values (1, false, 0, now())`;
const INCREMENT_TOTAL = sql`update orders set total = total + 1`;
const MARK_PAID = sql`update orders set paid = true, due_at = null where not paid returning id`;
const INSERT_CHARGE = sql`with c as (insert into charges (order_id) values (1) returning id) insert into lines (charge_id) select id from c`;
const receipt = job("receipt", () => {});
const createPayJob = (callback: (context: JobContext) => unknown) =>
  job("pay", (_, context) => callback(context));

describeIfAvailable("postgres", "assertIdempotent", () => {
  test("accepts idempotent handlers, and restores the data", async () => {
    const { t, app, database } = await setUpOnServer({}, CREATE_TABLES_SQL);
    const payJobs = [
      createPayJob(({ db, enqueue }) =>
        db.transaction(async (tx) => {
          if ((await tx.execute(MARK_PAID)).rowCount === 0) return;
          await tx.execute(INSERT_CHARGE);
          await enqueue(receipt, undefined, { tx });
        }),
      ),
      createPayJob(async ({ db }) => {
        await db
          .execute(INSERT_CHARGE)
          .catch((error) => (error.cause.code === "23505" ? 0 : Promise.reject(error)));
        await Promise.all([app.db.execute(MARK_PAID), app.enqueue(receipt, undefined, { unique: "1" })]);
      }),
    ];
    for (const pay of payJobs) await t.assertIdempotent(pay, undefined);
    expect(await database.query("select paid from orders union all select true from charges")).toEqual([
      { paid: false },
    ]);
    expect(await t.enqueued()).toEqual([]);
  });

  test("names the failing scenario and the rows that differ", async () => {
    const { t, app } = await setUpOnServer({}, CREATE_TABLES_SQL);
    const checkHandler = (callback: Parameters<typeof createPayJob>[0], ignore?: string[]) =>
      t.assertIdempotent(createPayJob(callback), undefined, { ignore });

    await expect(checkHandler(() => app.db.execute(INCREMENT_TOTAL))).rejects.toThrow(
      /Run twice.*\n.*- orders.*"1".*\n.*\+ orders.*"2"/,
    );
    await expect(checkHandler(({ enqueue }) => enqueue(receipt))).rejects.toThrow(
      '+ duesweep.jobs { name: "receipt"',
    );
    await expect(checkHandler(({ db }) => db.execute(INSERT_CHARGE))).rejects.toThrow(
      "Run twice, it throws: duplicate key",
    );
    await expect(
      checkHandler(async ({ db }) => (await db.execute(MARK_PAID)).rowCount && db.execute(INCREMENT_TOTAL)),
    ).rejects.toThrow("Interrupted before statement 2 of 2 (update orders set total = total + 1)");
    await expect(
      checkHandler(({ db, step }) => step("add", async () => void (await db.execute(INCREMENT_TOTAL)))),
    ).rejects.toThrow('(the end of step "add")');
    const insertRandomToken = ({ db }: JobContext) =>
      db.execute(
        sql`insert into charges (order_id, token) values (1, ${Math.random()}) on conflict do nothing`,
      );
    await expect(checkHandler(insertRandomToken)).rejects.toThrow('named in "ignore"');
    await checkHandler(insertRandomToken, ["charges.token"]);
  });

  test("runs handlers inside run middleware, with the meta of enqueue middleware", async () => {
    const calls = new Set<string>();
    const middleware: Middleware = {
      enqueue(request, next) {
        request.meta.tenant = "acme";
        return next();
      },
      run({ name, attempt, meta }, next) {
        calls.add(`${name} ${attempt} ${meta.tenant}`);
        return next();
      },
    };
    const jobs = [recordJob("mark", "orders", (_, { tx }) => tx.execute(MARK_PAID))];
    const yaml = "mark: { schedule: every hour, sweep: { table: orders, due: due_at }, job: mark }";
    const { t } = await setUpOnServer({ jobs, yaml, middleware: [middleware] }, CREATE_TABLES_SQL);
    await t.assertIdempotent(
      createPayJob(({ db }) => db.execute(MARK_PAID)),
      undefined,
    );
    await t.assertIdempotent("mark");
    expect([...calls]).toEqual(["pay 1 acme", "pay 2 acme", "mark 1 undefined", "mark 2 undefined"]);
  });

  test("runs a sweep's handler under its transaction, if it has one", async () => {
    const addAndMarkPaid = async (_: unknown, { tx }: Pick<JobContext, "db"> & { tx: JobContext["db"] }) => {
      await tx.execute(INCREMENT_TOTAL);
      await tx.execute(MARK_PAID);
    };
    const jobs = [
      recordJob("locked", "orders", addAndMarkPaid),
      bulkJob("paged", "orders", addAndMarkPaid),
      recordJob("loose", "orders", addAndMarkPaid, { transaction: false }),
    ];
    const yaml = jobs
      .map(
        ({ name }) =>
          `${name}: { schedule: every hour, sweep: { table: orders, due: due_at }, job: ${name} }`,
      )
      .join("\n");
    const { t } = await setUpOnServer({ jobs, yaml }, CREATE_TABLES_SQL);
    await t.assertIdempotent("locked");
    await t.assertIdempotent("paged");
    await expect(t.assertIdempotent("loose")).rejects.toThrow("Interrupted before statement 2 of 2");
    await t.db.execute(MARK_PAID);
    await expect(t.assertIdempotent("locked")).rejects.toThrow("needs a due record");
  });
});
