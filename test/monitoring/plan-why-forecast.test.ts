import { expect, test } from "vitest";
import { ConfigError, recordJob } from "../../src/index.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { buildSweepYaml, createAppWithDocuments } from "./documents.ts";

describeIfAvailable("postgres", "plan", () => {
  test("compares the file with the rule last in force, and predicts the result of a run", async () => {
    const { app, database } = await createAppWithDocuments(
      buildSweepYaml("trash", "after: 45 days") + buildSweepYaml("old", "after: 1 year"),
    );
    await app.run();
    await app.writeRecurringFile(buildSweepYaml("trash", "after: 40 days"));
    expect((await app.plan()).sweeps).toMatchObject([
      {
        name: "trash",
        change: "changed",
        differences: [{ key: "after", from: "45 days", to: "40 days" }],
        due: 5,
        dueInForce: 0,
        newlyDue: 5,
        sample: ["45", "44", "43", "42", "41"],
        gaps: [],
      },
      { name: "old", change: "removed", due: 0, rule: null },
    ]);
    expect(await database.query("select from documents")).toHaveLength(45);
    expect((await app.run()).entries).toMatchObject([{ done: 5 }]);
    expect((await app.plan()).sweeps).toMatchObject([{ change: "unchanged", due: 0 }]);
    expect(await app.ruleHistory("trash")).toMatchObject([
      { differences: [{ key: "after", from: "45 days", to: "40 days" }] },
      { rule: { after: "45 days" }, differences: [] },
    ]);
    expect(await app.passes("trash")).toMatchObject([{ handled: 5 }, { handled: 5 }]);
  });

  test("previews a shorter and a longer `after`", async () => {
    const { app } = await createAppWithDocuments(buildSweepYaml("trash", "after: 30 days, hold_above: 30%"));
    await app.run();
    const planWithAfter = async (after, options = {}) =>
      (await app.plan("trash", { after, ...options })).sweeps[0];
    expect(await planWithAfter("28 days")).toMatchObject({
      due: 22,
      dueInForce: 20,
      newlyDue: 2,
      noLongerDue: 0,
      newlyDueSample: ["29", "30"],
      wouldHold: true,
    });
    expect(await planWithAfter("40 days")).toMatchObject({
      due: 10,
      newlyDue: 0,
      noLongerDue: 10,
      wouldHold: false,
    });
    expect(await planWithAfter("28 days", { countUpTo: 21 })).toMatchObject({
      due: 21,
      newlyDue: 2,
      capped: ["due", "newlyDue"],
    });
    await expect(planWithAfter("7")).rejects.toThrow("has no unit");
    await expect(app.plan("trsh")).rejects.toThrow('Did you mean "trash"?');
  });
});

describeIfAvailable("postgres", "why", () => {
  test("reports the deciding condition, also after a deletion", async () => {
    const { app, database } = await createAppWithDocuments(
      buildSweepYaml("trash", "after: 30 days, where: not legal_hold, until: 10 days"),
    );
    await database.query(`
      update documents set legal_hold = id = 32, trashed_at = case id when 1 then null when 2 then 'infinity' else trashed_at end`);
    const getVerdicts = async (...keys) =>
      Promise.all(keys.map(async (key) => (await app.why("trash", key)).verdict));
    expect(await getVerdicts("1", "2", "30", "31", "32", "41", "99")).toEqual([
      "never",
      "never",
      "not_yet",
      "due",
      "excluded",
      "expired",
      "gone",
    ]);
    const excluded = await app.why("trash", "032");
    expect(excluded).toMatchObject({ key: "32", explanation: expect.stringContaining("not legal_hold") });
    expect(excluded.conditions.filter(({ holds }) => !holds)).toEqual([
      { key: "where", text: "not legal_hold", holds: false },
    ]);
    expect(Date.parse(excluded.dueAt) - Date.parse(excluded.dueValue)).toBe(30 * 86_400_000);

    await app.run();
    expect(await app.why("trash", "31")).toMatchObject({
      verdict: "gone",
      history: [{ outcome: "handled", jobId: null }],
    });
    expect(await app.why("trash", "031")).toMatchObject({ key: "31", history: [{ outcome: "handled" }] });
    expect((await app.why("trash", "3")).history).toEqual([]);
    await expect(app.why("trash", "1; drop table documents")).rejects.toThrow(ConfigError);
  });

  test("distinguishes a record that is done from one that was left due", async () => {
    const yaml =
      buildSweepYaml("remind", "after: 49 days, repeat: once, until: forever", "job: nothing") +
      buildSweepYaml("trash", "after: 49 days", "job: nothing");
    const { app } = await createAppWithDocuments(yaml, {
      jobs: [recordJob("nothing", "documents", () => {})],
    });
    await app.run();
    expect((await app.why("remind", "50")).verdict).toBe("done");
    expect((await app.why("trash", "50")).verdict).toBe("left_due");
  });
});

describeIfAvailable("postgres", "forecast", () => {
  test("a record due at midnight belongs to the day that begins", async () => {
    const { app, database } = await createAppWithDocuments(buildSweepYaml("trash", ""));
    await database.query(
      "insert into documents select 100 + n, date_trunc('day', now(), 'UTC') + n * interval '24 hours' from generate_series(2, 3) n",
    );
    expect((await app.forecast("trash", { count: 3 })).sweeps[0].buckets.map(({ count }) => count)).toEqual([
      0, 0, 1,
    ]);
  });

  test("estimates the days that are too large to count, across partitions, and counts the others", async () => {
    const { app, database } = await createAppWithDocuments(
      buildSweepYaml("trash", "where: id % 10 > 0").replace("documents", "events"),
    );
    await database.query(`
      create table events (id integer primary key, trashed_at timestamptz, padding char(400) default '') partition by range (id);
      create table early partition of events for values from (0) to (5000) with (fillfactor = 10);
      create table late partition of events default with (fillfactor = 50);
      insert into events select n, date_trunc('day', now(), 'UTC') + interval '24 hours' *
        case when n <= 30 then 2 when n <= 4030 then 3 else 4 end from generate_series(1, 12030) n`);
    const [{ buckets, gaps }] = (
      await app.forecast("trash", { count: 5, countUpTo: 1000, timeLimit: "1 minute" })
    ).sweeps;
    expect(gaps).toEqual([]);
    expect(buckets.map(({ estimated }) => estimated)).toEqual([false, false, false, true, true]);
    expect(buckets.slice(0, 3).map(({ count }) => count)).toEqual([0, 0, 27]);
    expect(buckets[3].count / 3600).toBeCloseTo(1, 1);
    expect(buckets[4].count / 7200).toBeCloseTo(1, 1);
  });

  test("agrees with plain SQL on days of the app's zone, also past the cap", async () => {
    const { app, database } = await createAppWithDocuments(
      buildSweepYaml("trash", "after: 1 month, where: not legal_hold"),
      {
        timeZone: "Asia/Kolkata",
      },
    );
    await database.query(`
      insert into documents select n, now() - (n - 100) * interval '97 minutes' + interval '10 minutes', n % 7 = 0 from generate_series(100, 700) n`);
    const expected = await database.query(`
      select date_trunc('day', due, 'Asia/Kolkata') as at, count(*)::integer
      from documents, lateral (select (trashed_at at time zone 'UTC' + interval '1 month') at time zone 'UTC' as due) rule
      where not legal_hold and due > now() group by 1 order by 1`);
    for (const countUpTo of [100_000, 100]) {
      const [{ buckets, gaps }] = (
        await app.forecast("trash", { count: 40, countUpTo, timeLimit: "1 minute" })
      ).sweeps;
      expect(gaps).toEqual([]);
      expect(buckets.filter(({ count }) => count > 0)).toEqual(
        expected.map(({ at, count }) => ({ at: at.toISOString(), count, estimated: false })),
      );
    }
    expect((await app.forecast("trash", { by: "hour" })).sweeps[0].buckets).toHaveLength(24);
    await expect(app.forecast("trash", { by: "week" })).rejects.toThrow('"hour" or "day"');
  });
});
