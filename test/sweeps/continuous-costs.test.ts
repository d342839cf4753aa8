import { expect, onTestFinished, test, vi } from "vitest";
import { getInternals } from "../../src/app/internals.ts";
import { compileEntries, createPassRun } from "../../src/entries/compile-entries.ts";
import { recordJob } from "../../src/index.ts";
import { enqueueRunsNow } from "../../src/scheduler/enqueue-runs.ts";
import type { CompiledSweep } from "../../src/sweeps/compiled-sweep.ts";
import { CompiledSweepCache } from "../../src/sweeps/compiled-sweep-cache.ts";
import type { LockGate } from "../../src/sweeps/locks/lock-gate.ts";
import { createDueRecordPoller } from "../../src/sweeps/pass/due-record-poller.ts";
import type { ScanRange } from "../../src/sweeps/pass/full-scan-schedule.ts";
import type { TestApp } from "../support/app.ts";
import { listWorkerNodeUrls } from "../support/database.ts";
import { queryOnce } from "../support/query.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { buildDueItemsSql, buildEntryYaml, ITEMS, pastSql, useFixture } from "./fixture.ts";

const RULE = `${ITEMS}, where: count_evaluation(id)`;
const ONCE_RULE = `${RULE}, repeat: once, until: forever`;
const INSERT_MEMORY_SQL = `
  insert into duesweep.sweep_memory (sweep, key, mark, left_due) select 'tidy', id, extract(epoch from due_at), false from items`;
const INSERT_FAILED_JOBS_SQL = `
  insert into duesweep.live_jobs (run_at, priority, stage, queue, lane, name, args, unique_key, progress)
  select now() + interval '1 day', 0, 'failed_for_now', 'default', 'record:tidy', 'note', json_build_object('key', id::text), id,
    json_build_object('mark', extract(epoch from due_at)::text)
  from items`;
const UNLOCKED_GATE = {
  isBlocked: () => false,
  monitor: { monitorScans: () => undefined },
} as unknown as LockGate;

describeIfAvailable("postgres", "a continuous sweep with many records that stay in its range", () => {
  const fixture = useFixture();
  const { createSweepApp, query, readColumn, countRows } = fixture;

  /** Each node of Citus has its own sequence, with its own first value. Only differences are meaningful. */
  async function countEvaluations(): Promise<number> {
    let count = 0;
    for (const url of [fixture.database.url, ...listWorkerNodeUrls(fixture.database)])
      count += Number((await queryOnce(url, "select last_value from evaluations"))[0]?.last_value);
    return count;
  }

  async function createAppWithItems(
    rule: string,
    rowCount: number,
    handledIds: unknown[] = [],
  ): Promise<TestApp> {
    await query(`${buildDueItemsSql(rowCount)} create index on items (due_at); analyze items;
      create sequence evaluations;
      create function count_evaluation(integer) returns boolean language sql return nextval('evaluations') > 0`);
    const job = recordJob("note", "items", async ({ id }, { tx }) => {
      handledIds.push(id);
      await tx.execute(`update items set due_at = null where id = ${id}`);
    });
    const app = await createSweepApp(buildEntryYaml(rule, "job: note", "every year"), [job]);
    await app.migrate();
    return app;
  }

  const enqueuePass = (app: TestApp, range: ScanRange): Promise<void> =>
    enqueueRunsNow(getInternals(app).appContext, [
      { run: createPassRun({ name: "tidy", queue: "default", priority: 0 }, range) },
    ]);

  const waitUntilIdle = (passCount: number) =>
    waitUntil(
      async () =>
        (await countRows("duesweep.passes")) >= passCount &&
        (await countRows("duesweep.live_jobs where stage <> 'failed_for_now'")) === 0,
    );

  test.each([
    ["processed", ONCE_RULE, 11_000, INSERT_MEMORY_SQL],
    ["failed", RULE, 3000, INSERT_FAILED_JOBS_SQL],
  ])(
    "polls without reading the %s records, until a full scan is next",
    async (_, rule, rowCount, insertSql) => {
      const { appContext } = getInternals(await createAppWithItems(rule, rowCount));
      await query(insertSql);
      const sweep = (await compileEntries(appContext)).entries.get("tidy")?.sweep as CompiledSweep;
      const clock = vi.spyOn(performance, "now").mockReturnValue(900);
      const ranges: ScanRange[] = [];
      const errors: unknown[] = [];
      const poller = createDueRecordPoller(
        appContext,
        new CompiledSweepCache(appContext.appDatabase, sweep, () => {}),
        UNLOCKED_GATE,
        async (range) => void ranges.push(range),
        (error) => errors.push(error),
      );
      onTestFinished(async () => {
        await poller.stop();
        clock.mockRestore();
      });
      poller.start();
      await waitUntil(() => ranges.length > 0);
      const initialCount = await countEvaluations();
      await query("insert into items (id, due_at) values (0, now())");
      await waitUntil(() => ranges.length > 1);
      await query(`update items set due_at = ${pastSql("23 hours")} where id = 0`);
      expect(new Set(ranges.slice(1))).toEqual(new Set(["recent"]));
      expect((await countEvaluations()) - initialCount).toBeLessThan(rowCount / 2);

      clock.mockReturnValue(10_900);
      await waitUntil(() => ranges.lastIndexOf("full") > 0);
      expect(errors).toEqual([]);
    },
  );

  test("handles a new record, and a failed one with a new due value, without reading the others", async () => {
    const handledIds: unknown[] = [];
    const app = await createAppWithItems(RULE, 1000, handledIds);
    await query(INSERT_FAILED_JOBS_SQL);
    // A scheduler would enqueue another full pass, at any time.
    await app.start({ scheduler: false });
    await enqueuePass(app, "full");
    await waitUntilIdle(1);
    const [initialCount, passCount] = [await countEvaluations(), await countRows("duesweep.passes")];
    await query(
      "insert into items (id, due_at) values (0, now()); update items set due_at = now() where id = 7",
    );
    await enqueuePass(app, "recent");
    await waitUntilIdle(passCount + 1);
    expect(handledIds.toSorted()).toEqual([0, 7]);
    expect((await countEvaluations()) - initialCount).toBeLessThan(100);
  });

  test.each([
    ["recent", "full"],
    ["full", "recent"],
  ] as const)("coalesces a %s and a %s pass into a full one", async (first, second) => {
    const app = await createAppWithItems(RULE, 1);
    await enqueuePass(app, first);
    await enqueuePass(app, second);
    expect(await readColumn("select args from duesweep.live_jobs")).toEqual([{ at: expect.any(String) }]);
  });
});
