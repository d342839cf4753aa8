import { expect, test } from "vitest";
import { describeIfAvailable } from "../support/requirements.ts";
import { buildDueItemsSql, buildEntryYaml, ITEMS, pastSql, range, useFixture } from "./fixture.ts";

describeIfAvailable("postgres", "an approval", () => {
  const { createSweepApp, query, listIds, countRows } = useFixture();
  const insertDueRows = (first, last) =>
    query(`insert into items select generate_series(${first}, ${last}), ${pastSql("2 days")}`);

  async function createHeldSweep(sweepKeys = "") {
    await query(buildDueItemsSql(20));
    const sweepApp = await createSweepApp(buildEntryYaml(`${ITEMS}, hold_above: 10, ${sweepKeys}`));
    expect((await sweepApp.run()).entries).toMatchObject([{ held: 20 }]);
    return sweepApp;
  }

  const readHoldId = async (sweepApp) => (await sweepApp.status()).sweeps[0].hold.id;

  test.each([
    ["before", false],
    ["after", true],
  ])("does not cover records that replace the held ones %s a further pass", async (_, hasFurtherPass) => {
    const sweepApp = await createHeldSweep();
    await query("update items set due_at = null");
    await insertDueRows(101, 118);
    if (hasFurtherPass) await sweepApp.run();
    await sweepApp.approve("tidy", { upTo: 20 });
    expect((await sweepApp.run()).entries).toMatchObject([{ held: 18, done: 0 }]);

    expect(await sweepApp.approve("tidy")).toBe(18);
    await sweepApp.run();
    expect(await listIds("items")).toEqual(range(1, 20));
  });

  test.each([{ hold: 2 }, { upTo: 18 }])(
    "with %j does not cover records that had left the hold",
    async (options) => {
      const sweepApp = await createHeldSweep();
      await query("update items set due_at = null");
      await insertDueRows(101, 118);
      await sweepApp.run();
      await query(`update items set due_at = ${pastSql("1 hour")} where id <= 20`);
      expect(await sweepApp.approve("tidy", options)).toBe(18);
      expect((await sweepApp.run()).entries).toMatchObject([{ held: 20, done: 18 }]);
    },
  );

  test("does not block unapproved records that are within hold_above", async () => {
    const sweepApp = await createHeldSweep();
    await insertDueRows(101, 110);
    await sweepApp.approve("tidy");
    expect(await sweepApp.run()).toMatchObject({ ok: true, entries: [{ done: 30 }] });
  });

  test.each([
    [{}, 20],
    [{ hold: 1 }, 20],
    [{ hold: 2 }, 40],
    [{ hold: 3 }, 60],
    [{ upTo: 60 }, 60],
  ])("with %j covers the first %i records of a hold that grew twice", async (options, expectedCount) => {
    const sweepApp = await createHeldSweep();
    for (const first of [21, 41]) {
      await insertDueRows(first, first + 19);
      await sweepApp.run();
    }
    await sweepApp.run();
    expect(await readHoldId(sweepApp)).toBe(3);
    expect(await sweepApp.approve("tidy", options)).toBe(expectedCount);
    await sweepApp.run();
    expect(await listIds("items")).toEqual(range(expectedCount + 1, 60));
  });

  test("is rejected for a hold under a rule that has changed since the review", async () => {
    const sweepApp = await createHeldSweep();
    const hold = await readHoldId(sweepApp);
    await sweepApp.writeRecurringFile(buildEntryYaml(`${ITEMS}, hold_above: 10, after: 1 hour`));
    await expect(sweepApp.approve("tidy")).rejects.toThrow("another rule than the one in recurring.yml");
    await sweepApp.run();
    await expect(sweepApp.approve("tidy", { hold })).rejects.toThrow("is no longer under hold 1");
    await sweepApp.run();
    expect(await countRows("items")).toBe(20);
  });

  test.each(["", "limit: 15"])("does not cover a key that is due a second time (%s)", async (sweepKeys) => {
    const sweepApp = await createHeldSweep(sweepKeys);
    await sweepApp.approve("tidy");
    await sweepApp.run();
    await insertDueRows(1, 15);
    expect((await sweepApp.run()).entries).toMatchObject([{ held: 15 }]);
    expect(await listIds("items")).toEqual(range(1, 15));
  });

  test("has its keys deleted once its sweep is removed", async () => {
    const sweepApp = await createHeldSweep();
    await sweepApp.writeRecurringFile("{}");
    await sweepApp.run();
    expect(await countRows("duesweep.held_records")).toBe(0);
  });

  test("expires for a record that was no longer due at the next pass", async () => {
    const sweepApp = await createHeldSweep();
    await sweepApp.approve("tidy");
    await query("update items set due_at = null");
    await sweepApp.run();
    await query(`update items set due_at = ${pastSql("1 hour")}`);
    expect((await sweepApp.run()).entries).toMatchObject([{ held: 20, done: 0 }]);
  });
});
