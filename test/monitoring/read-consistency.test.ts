import { expect, test } from "vitest";
import { createApp } from "../support/app.ts";
import { withClockAt } from "../support/clock.ts";
import { createDatabase } from "../support/database.ts";
import { describeIfAvailable } from "../support/requirements.ts";

const LONG_TIME_LIMIT = { timeLimit: "1 minute" };
const timeZone = "Europe/Madrid";
// The next four days include the end of February.
const NOW = "2031-02-26T10:00:00Z";
const LAST_MINUTES_OF_FOURTH_DAY = "2031-03-01T22:50:00Z";
const TABLES = `
  create table boards as select n as id, (array['1 month', '10 days', null, '0'])[n]::interval as keep from generate_series(1, 4) n;
  alter table boards add primary key (id);
  create table cards as
    select n as id, at, at::date as day, at at time zone 'Asia/Tokyo' as wall, n % 4 + 1 as board_id, n % 5 = 0 as kept,
      at + (n % 2 * 2 - 1) * interval '90 days' as deadline, (n % 3) * interval '9 days' as keep
    from generate_series(1, 60) n,
      lateral (select case when n % 13 > 0 then '2031-01-20T00:17Z'::timestamptz + n * interval '19 hours' end as at) dated;
  alter table cards add primary key (id), add foreign key (board_id) references boards;
  create index on cards (board_id, at)`;

describeIfAvailable("postgres", "status, plan, why and forecast", () => {
  test.each([
    "due: at, after: 1 month, where: not kept",
    "due: at, before: 2 days, until: 20 days",
    "due: day, after: 3 days",
    "due: wall, column_zone: Asia/Tokyo, until: { sql: deadline }",
    "due: at, after: { sql: keep }",
    "due: at, after: { from: boards, via: board_id, period: keep }",
  ])("predict the records that passes delete under %s", async (keys) => {
    const database = await createDatabase();
    await database.query(TABLES);
    const yaml = `purge: { schedule: every hour, action: delete, sweep: { table: cards, ${keys} } }`;
    const createAppAt = (instant) =>
      createApp({ database: withClockAt(database.url, instant), yaml, timeZone });
    const runAndListDeletedIds = async (app) => {
      const before = await database.query("select id::text from cards order by cards.id");
      await app.run();
      const remainingIds = new Set((await database.query("select id::text from cards")).map(({ id }) => id));
      return before.map(({ id }) => id).filter((id) => !remainingIds.has(id));
    };

    const app = await createAppAt(NOW);
    const [
      {
        sweeps: [status],
      },
      {
        sweeps: [plan],
      },
      {
        sweeps: [forecast],
      },
    ] = await Promise.all([
      app.status(LONG_TIME_LIMIT),
      app.plan("purge", LONG_TIME_LIMIT),
      app.forecast("purge", { count: 4, ...LONG_TIME_LIMIT }),
    ]);
    const explanations = await Promise.all(
      Array.from({ length: 60 }, (_, n) => app.why("purge", `${n + 1}`, LONG_TIME_LIMIT)),
    );
    const due = explanations.filter(({ verdict }) => verdict === "due");
    const soon = explanations.filter(
      ({ verdict, dueAt }) => verdict === "not_yet" && dueAt < LAST_MINUTES_OF_FOURTH_DAY,
    );

    const first = await runAndListDeletedIds(app);
    const second = await runAndListDeletedIds(await createAppAt(LAST_MINUTES_OF_FOURTH_DAY));
    expect(Math.min(first.length, second.length)).toBeGreaterThan(0);
    expect([status.due, plan.due, forecast.due]).toEqual([first.length, first.length, first.length]);
    expect(first).toEqual(expect.arrayContaining(plan.sample));
    expect(plan.sample[0]).toBe(first[0]);
    expect(due.map(({ key }) => key)).toEqual(first);
    expect(soon.map(({ key }) => key)).toEqual(second);
    expect(forecast.buckets.reduce((sum, { count }) => sum + count, 0)).toBe(second.length);
    const oldest = Math.min(...due.map(({ dueAt }) => Date.parse(dueAt)));
    expect(status.lagSeconds / 3600).toBeCloseTo((Date.parse(NOW) - oldest) / 3600_000, 1);
  });
});
