import { sql } from "drizzle-orm";
import { expect, test } from "vitest";
import { recordJob } from "../../src/index.ts";
import { collectEvents } from "../support/observe.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { buildDueItemsSql, buildEntryYaml, ITEMS, pastSql, useFixture } from "./fixture.ts";

describeIfAvailable("postgres", "a continuous sweep whose records stay due", () => {
  const { createSweepApp, query, listIds, countRows } = useFixture();
  const removeJob = recordJob(
    "remove",
    "items",
    ({ id }, { tx }) => tx.execute(sql`delete from items where id = ${id} and 1 / (id - 1) >= 0`),
    { attempts: 1 },
  );

  test("backs off between passes, and still handles a backdated record", async () => {
    await query(buildDueItemsSql(1));
    const entries = [
      buildEntryYaml(ITEMS, "job: remove", "continuously").replace("tidy", "failing"),
      buildEntryYaml("table: surge, due: due_at, hold_above: 1", "action: delete", "continuously"),
    ];
    await query(`create table surge (id integer primary key, due_at timestamptz);
      insert into surge select generate_series(1, 2), ${pastSql("1 day")}`);
    const sweepApp = await createSweepApp(entries.join(""), [removeJob]);
    const passes = collectEvents("pass:finished", sweepApp);
    await sweepApp.start();
    const backedOffSweepsSql = `(
      select distinct sweep from (
        select sweep, started_at - lag(started_at) over (partition by sweep order by started_at) as gap
        from duesweep.passes) gaps
      where gap > interval '1.9 seconds') spaced`;
    await waitUntil(async () => (await countRows(backedOffSweepsSql)) === 2, { interval: 200 });

    await query(`insert into items values (2, ${pastSql("1 year")})`);
    await expect.poll(() => listIds("items")).toEqual([1]);
    expect(passes.findLast(({ name }) => name === "tidy")?.held).toBe(2);
  });
});
