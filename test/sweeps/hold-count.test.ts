import { sql } from "drizzle-orm";
import { expect, test } from "vitest";
import { recordJob } from "../../src/index.ts";
import { createLatch } from "../support/app.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { buildDueItemsSql, buildEntryYaml, ITEMS, pastSql, useFixture } from "./fixture.ts";

describeIfAvailable("postgres", "the count for hold_above", () => {
  const fixture = useFixture();
  const { createSweepApp, query, countRows } = fixture;

  test("omits records whose jobs finish during the count", async () => {
    // Only the count reads its rows with FETCH.
    await query(`${buildDueItemsSql(5)}
      create function pause_count() returns boolean language plpgsql as $$ begin
        if current_query() like 'fetch%' then perform pg_advisory_xact_lock_shared(1); end if;
        return true; end $$`);
    const latch = createLatch();
    const work = recordJob("work", "items", async ({ id }, { tx }) => {
      await latch.opened;
      await tx.execute(sql`delete from items where id = ${id}`);
    });
    const yaml = buildEntryYaml(`${ITEMS}, where: pause_count(), hold_above: 5`, "job: work");
    const app = await createSweepApp(yaml, [work]);
    await app.start();
    await expect.poll(() => countRows("duesweep.passes")).toBe(1);

    const locker = await fixture.database.createPool().connect();
    await locker.query("select pg_advisory_lock(1)");
    await query(`insert into items select generate_series(6, 8), ${pastSql("2 days")}`);
    await app.trigger("tidy");
    const waitingLocks = `pg_locks where locktype = 'advisory' and not granted
      and database = (select oid from pg_database where datname = current_database())`;
    await expect.poll(() => countRows(waitingLocks)).toBe(1);
    latch.open();
    await expect.poll(() => countRows("duesweep.live_jobs where unique_key is not null")).toBe(0);
    locker.release(true);

    await expect
      .poll(() => query("select held from duesweep.passes"))
      .toEqual([{ held: false }, { held: false }]);
    await expect.poll(() => countRows("items")).toBe(0);
  });
});
