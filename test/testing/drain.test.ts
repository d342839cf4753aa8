import { sql } from "drizzle-orm";
import { expect, test } from "vitest";
import { fromNow, job, recordJob } from "../../src/index.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { openTestApp, setUpOnServer } from "./fixture.ts";

const CREATE_NOTES_SQL = "create table notes (id int primary key, due_at timestamptz)";
const mail = job("mail", (_: { to: string; parts?: number[] }) => {});
const drop = recordJob("drop", "notes", ({ id }, { tx }) =>
  tx.execute(sql`delete from notes where id = ${id}`),
);

describeIfAvailable("postgres", "travel and drain", () => {
  test("schedules start at testApp(), even if an earlier test travelled further on the database", async () => {
    const report = job("report", () => {});
    const yaml = "report: { schedule: every day at 9am, job: report }";
    const { app, t, database } = await setUpOnServer({ jobs: [report], yaml });
    await t.travel("1 year");
    await t.drain();
    await t.drain();
    t.assertPerformed(report, { count: 1 });
    await t.close();

    const next = await openTestApp(app, { database: database.url });
    await next.travel("1 day");
    await next.drain();
    next.assertPerformed(report, { count: 1 });
  });

  test("travel makes a delayed job due, and failed assertions list the actual jobs", async () => {
    const { t } = await setUpOnServer({ jobs: [mail] });
    await t.travel(new Date("2100-01-31T00:00:00Z"));
    await t.enqueue(mail, { to: "ann", parts: [1, 2] }, { delay: "1 month" });
    await t.assertEnqueued(mail, { args: { to: "ann" }, delay: "28 days", queue: "default" });
    await t.assertNotEnqueued(mail, { args: { parts: [1] } });
    await t.assertNotEnqueued(mail, { delay: "29 days" });
    await expect(t.assertEnqueued(mail, { args: { to: "bob" } })).rejects.toThrow(
      /'bob'.*found 0.*\n.*'ann'/,
    );
    await expect(t.assertNotEnqueued("mail")).rejects.toThrow("found 1");
    await expect(t.assertNotEnqueued("mial")).rejects.toThrow('no job "mial"');

    await t.travel("27 days");
    await t.drain();
    expect(() => t.assertPerformed(mail)).toThrow("(none)");
    await t.travel("1 day");
    await t.drain();
    t.assertPerformed(mail, { args: { to: "ann" }, count: 1 });
    expect(() => t.assertNotPerformed(mail)).toThrow("'ann'");
    await expect(t.travel(new Date())).rejects.toThrow("only goes forward");
    await expect(t.travel("2200-01-01")).rejects.toThrow("must be a Date");
    await expect(t.db.transaction(() => t.travel("1 day"))).rejects.toThrow("in progress");
  });

  test("a failed attempt throws with its cause, and the retry waits for travel", async () => {
    const handlerError = new Error("boom");
    const flaky = job(
      "flaky",
      (_: { n: number }, { attempt }) => attempt > 2 || Promise.reject(handlerError),
      {
        backoff: "1 hour",
      },
    );
    const { t } = await setUpOnServer({ jobs: [flaky] });
    await t.enqueue(flaky, { n: 7 });
    await expect(t.drain()).rejects.toMatchObject({
      cause: handlerError,
      message: expect.stringContaining("flaky { n: 7 }: boom"),
    });
    await t.travel("1 hour");
    expect((await t.drain({ allowFailures: true })).jobs.failed).toBe(1);
    await t.travel("1 hour");
    await t.drain();
    expect(t.performed(flaky)).toMatchObject([{ attempt: 3 }]);
  });

  test("a continuous sweep handles records that become due during the drain", async () => {
    const next = recordJob("next", "notes", ({ id }, { tx }) =>
      tx.execute(
        sql`update notes set due_at = case when id = ${id}::int + 1 then now() end where id >= ${id}`,
      ),
    );
    const yaml = "chain: { schedule: continuously, sweep: { table: notes, due: due_at }, job: next }";
    const { t } = await setUpOnServer(
      { jobs: [next], yaml },
      `${CREATE_NOTES_SQL}; insert into notes values (1, now()), (2, null)`,
    );
    await t.drain();
    expect(t.performed(next).map(({ args }) => args)).toEqual([{ key: "1" }, { key: "2" }]);
  });

  test("a continuous sweep whose records stay due gets one pass", async () => {
    const look = recordJob("look", "notes", () => {});
    const yaml = "all: { schedule: continuously, sweep: { table: notes, repeat: every_pass }, job: look }";
    const { t } = await setUpOnServer(
      { jobs: [look], yaml },
      `${CREATE_NOTES_SQL}; insert into notes values (1)`,
    );
    await t.drain();
    t.assertPerformed(look, { count: 1 });
  });

  test("drain does not wait for a rate limit, and assertDue lists the due records", async () => {
    const yaml =
      "slow: { schedule: every day, sweep: { table: notes, due: due_at, rate: 1 per hour }, job: drop }";
    const { t } = await setUpOnServer({ jobs: [drop], yaml }, CREATE_NOTES_SQL);
    await t.db.execute(
      sql`insert into notes values (1, ${fromNow("1 day")}), (2, ${fromNow("2 days")}), (3, null)`,
    );
    await t.travel("3 days");
    await expect(t.assertDue("slow", [2, 3])).rejects.toThrow(
      "3 (expected, but not due)\n  1 (due, but not expected)\n  2 (due)",
    );
    await t.drain();
    await t.assertDue("slow", [2]);
    await t.travel("61 minutes");
    await t.drain();
    await t.assertDue("slow", []);
  });

  test.each(["job: drop", "action: delete"])(
    "a rate-limited pass does not block drain under %s",
    async (work) => {
      const sweep = "{ table: notes, due: due_at, rate: 2 per hour, backlog: 1 }";
      const { t } = await setUpOnServer(
        { jobs: [drop, mail], yaml: `slow: { schedule: yearly, sweep: ${sweep}, ${work} }` },
        `${CREATE_NOTES_SQL}; insert into notes select generate_series(1, 5), now()`,
      );
      await t.enqueue(mail, { to: "ann" });
      for (const remainingKeys of [[3, 4, 5], [5], []]) {
        expect((await t.drain()).ok).toBe(true);
        await t.drain();
        await t.assertDue("slow", remainingKeys);
        await t.travel("61 minutes");
      }
      t.assertPerformed(mail);
    },
  );

  test("negative assertions do not pass because of a mistyped match", async () => {
    const yaml = "all: { schedule: every day, sweep: { table: notes, due: due_at }, job: drop }";
    const { t } = await setUpOnServer(
      { jobs: [drop], yaml },
      `${CREATE_NOTES_SQL}; insert into notes values (1, now())`,
    );
    await t.enqueue(mail, { to: "ann" });
    await t.drain();
    expect(() => t.assertNotPerformed(drop, { args: { key: 1 } })).toThrow("found 1");
    expect(() => t.assertNotPerformed(drop, { queue: undefined })).toThrow("found 1");
    expect(() => t.assertNotPerformed(mail)).toThrow('Add it to "jobs"');
    await t.assertEnqueued(mail);
  });

  test("an interrupted job resumes from its checkpoint without using an attempt", async () => {
    const completedSteps: unknown[] = [];
    const long = job("long", async (_, { step }) => {
      await step("first", () => completedSteps.push("first"));
      await step<void, number>("pages", async ({ cursor = 0, checkpoint }) => {
        for (let page = cursor + 1; page <= 3; page++) await checkpoint(completedSteps.push(page) && page);
      });
    });
    const { t } = await setUpOnServer({ jobs: [long] });
    await t.enqueue(long);
    await t.interrupt(long, "pages");
    expect(completedSteps).toEqual(["first"]);
    await t.interrupt(long, "pages", { checkpoint: 2 });
    expect(completedSteps).toEqual(["first", 1, 2]);
    await t.drain();
    expect(completedSteps).toEqual(["first", 1, 2, 3]);
    expect(t.performed()).toMatchObject([{ attempt: 1 }]);

    await t.enqueue(long);
    await expect(t.interrupt(long, "page")).rejects.toThrow(
      /never reached step "page".*\n {2}first\n {2}pages/,
    );
  });
});
