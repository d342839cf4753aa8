import { sql } from "drizzle-orm";
import { beforeEach, expect, test } from "vitest";
import type { Tx } from "../../src/database/driver/drizzle.ts";
import { bulkJob, recordJob } from "../../src/index.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { buildDueItemsSql, buildEntryYaml, ITEMS, useFixture } from "./fixture.ts";

describeIfAvailable("postgres", "a cascading delete that waits for the application", () => {
  const fixture = useFixture();
  const { createSweepApp, query, listIds, countRows, listRecordJobs } = fixture;
  let callCount: number;
  const deleteItems = (_: unknown, { tx }: { tx: Tx }): Promise<unknown> => {
    callCount++;
    return tx.execute(sql`delete from items`);
  };
  const jobs = [
    recordJob("one", "items", deleteItems),
    bulkJob("page", "items", deleteItems),
    recordJob("catching", "items", (row, { tx }) =>
      tx.transaction((inner) => deleteItems(row, { tx: inner })).catch(() => {}),
    ),
  ];
  // After its own deadlock check has passed, a backend never becomes PostgreSQL's victim.
  const waitUntilPastDeadlockCheck = (): Promise<unknown> =>
    waitUntil(() =>
      countRows(`pg_locks join pg_stat_activity using (pid) where datname = current_database()
        and waitstart < clock_timestamp() - 1.2 * current_setting('deadlock_timeout')::interval`),
    );
  beforeEach(async () => {
    callCount = 0;
    await query(`${buildDueItemsSql(1)}
      create table children (item integer references items on delete cascade, note text);
      insert into children values (1)`);
  });

  test.each(["action: delete", "job: one", "job: page", "job: catching"])(
    "is rolled back without using an attempt when the application restores the parent (%s)",
    async (work) => {
      const application = await fixture.database.connect();
      await application.query("begin; update children set note = 'edited'");
      const sweeper = await createSweepApp(buildEntryYaml(ITEMS, work, "continuously"), jobs);
      await sweeper.start();
      await waitUntilPastDeadlockCheck();
      await application.query("update items set due_at = null; commit");
      await expect.poll(listRecordJobs).toEqual([]);
      expect([await listIds("items"), await countRows("children")]).toEqual([[1], 1]);
      expect(await countRows("duesweep.jobs where errors is not null")).toBe(0);
    },
  );

  test("keeps waiting if there is no deadlock", async () => {
    const application = await fixture.database.connect();
    await application.query("begin; update children set note = 'edited'");
    const runPromise = (await createSweepApp(buildEntryYaml(ITEMS, "job: one"), jobs)).run();
    await waitUntilPastDeadlockCheck();
    await application.query("commit");
    expect([(await runPromise).entries[0]?.done, callCount]).toEqual([1, 1]);
  });
});
