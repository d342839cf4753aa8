import { expect, onTestFinished, test, vi } from "vitest";
import { getInternals } from "../../src/app/internals.ts";
import { recordJob } from "../../src/index.ts";
import { buildLogPageSql } from "../../src/sweeps/pass-history.ts";
import type { TestApp } from "../support/app.ts";
import { queryOnce } from "../support/query.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { getReadyContext } from "../sweeps/archive/fixture.ts";
import { buildEntryYaml, ITEMS, range, useFixture } from "../sweeps/fixture.ts";

const ROW_COUNT = 20_000;
const OPTIONS = { timeLimit: "1 minute" };

describeIfAvailable("postgres", "the cost of a read", () => {
  const fixture = useFixture();
  const { createSweepApp, countRows, readColumn } = fixture;
  const runSql = (text: string) => queryOnce(fixture.database.url, text);

  async function readTotal(app: TestApp, totalSql: string): Promise<number> {
    await app.stop();
    await fixture.waitForStatisticsFlush();
    return Number((await readColumn(totalSql))[0]);
  }

  async function measureIncrease(
    app: TestApp,
    totalSql: string,
    read: () => Promise<unknown>,
  ): Promise<number> {
    const initialTotal = await readTotal(app, totalSql);
    await read();
    return (await readTotal(app, totalSql)) - initialTotal;
  }

  const buildRowsReadSql = (table: string): string => `
    select seq_tup_read + (select sum(idx_tup_read) from pg_stat_all_indexes where relname = '${table}')
    from pg_stat_all_tables where relname = '${table}'`;

  async function createAppWithItems(yaml: string, dueSql = "now()", rowCount = 0): Promise<TestApp> {
    await runSql(`
      create table tenants as select id, interval '1 day' as keep from generate_series(0, 9) id;
      create table items with (autovacuum_enabled = off) as
        select id, ${dueSql} as due_at, id % 10 as tenant from generate_series(1, ${rowCount}) id;
      alter table tenants add primary key (id); alter table items add primary key (id);
      create index on items (tenant, due_at); analyze items, tenants`);
    const app = await createSweepApp(yaml);
    await app.migrate();
    return app;
  }

  test("why reads only its own record's finished jobs", async () => {
    const app = await createAppWithItems(buildEntryYaml(ITEMS));
    await runSql(`
      insert into duesweep.finished_jobs (id, run_at, finished_at, attempts, outcome, queue, lane, name, args)
      select id, now(), now(), 1, 'succeeded', 'default', 'record:tidy', 'purge', json_build_object('key', id::text)
      from generate_series(1, 2000) id`);
    const rowCount = await measureIncrease(app, buildRowsReadSql("finished_jobs"), async () => {
      expect((await app.why("tidy", "7", OPTIONS)).history).toMatchObject([
        { jobId: "7", outcome: "handled" },
      ]);
    });
    expect(rowCount).toBeLessThan(100);
  });

  test("why reads the keys of few pages, and of every page that has no filter", async () => {
    const app = await createAppWithItems(buildEntryYaml(ITEMS));
    const pages = range(0, 99).map((page) => range(1, 500).map((index) => String(page * 500 + index)));
    const { schema, longRunningPool } = (await getReadyContext(app)).appDatabase;
    await longRunningPool.runInTransaction(pages.map((keys) => buildLogPageSql(schema, "tidy", keys)));
    await runSql(
      "insert into duesweep.handled_pages (sweep, handled_at, keys) values ('tidy', now(), '[\"0\"]')",
    );
    const keys = ["0", "1", "500", "501", "31234", "50000"];
    const toastScanCount = await measureIncrease(
      app,
      `select idx_scan from pg_stat_all_tables
       where relid = (select reltoastrelid from pg_class where relname = 'handled_pages')`,
      async () => {
        for (const key of keys) expect((await app.why("tidy", key, OPTIONS)).history).toHaveLength(1);
        expect((await app.why("tidy", "50001", OPTIONS)).history).toEqual([]);
      },
    );
    expect(toastScanCount).toBeLessThan(pages.length / 2);
  });

  test("status caps its counts, and a list of jobs reads only the newest", async () => {
    const app = await createAppWithItems(buildEntryYaml(ITEMS), "now() - interval '1 day'", ROW_COUNT);
    await runSql(`
      insert into duesweep.live_jobs (run_at, priority, stage, queue, lane, name, args)
      select now(), 0, 'ready', 'default', '', 'send', 'null' from generate_series(1, ${ROW_COUNT}); analyze duesweep.live_jobs`);
    expect(await app.status(OPTIONS)).toMatchObject({
      sweeps: [{ due: 10_000, capped: ["due"] }],
      queues: [{ ready: 10_000 }],
    });
    const listJobs = () => app.jobs({ state: "ready" }, OPTIONS);
    expect(await measureIncrease(app, buildRowsReadSql("live_jobs"), listJobs)).toBeLessThan(ROW_COUNT / 2);
  });

  test("status under repeat: once counts only the oldest and the newest of many processed rows", async () => {
    const job = recordJob("notify", "items", () => {});
    await runSql(`
      create table items with (autovacuum_enabled = off) as
        select id, date_trunc('hour', now()) - id * interval '1 hour' as due_at from generate_series(1, ${ROW_COUNT}) id;
      alter table items add primary key (id); create index on items (due_at); analyze items`);
    const yaml = buildEntryYaml(`${ITEMS}, repeat: once, until: forever`, "job: notify");
    const app = await createSweepApp(yaml + yaml.replace("tidy", "late").replace("forever", "1 hour"), [job]);
    await app.migrate();
    await runSql(`
      insert into duesweep.sweep_memory (sweep, key, mark, left_due)
      select name, id, extract(epoch from due_at), false from items, unnest(array['tidy', 'late']) name
      where id not in (2, 3, 4, 15000)`);
    const readSweep = async (name: string, options = {}) =>
      (await app.status({ ...OPTIONS, ...options, sweeps: [name] })).sweeps[0];

    const rowCount = await measureIncrease(app, buildRowsReadSql("sweep_memory"), async () => {
      expect(await readSweep("tidy")).toMatchObject({ due: 3, capped: ["due", "lagSeconds"] });
    });
    expect(rowCount).toBeLessThan(12_000);
    expect(await readSweep("late")).toMatchObject({ due: 0, expired: 3, capped: ["expired"] });
    expect(await readSweep("tidy", { countUpTo: 2 * ROW_COUNT })).toMatchObject({ due: 4, capped: [] });
    await runSql(`delete from duesweep.sweep_memory where key = '${ROW_COUNT}'`);
    const sweep = await readSweep("tidy");
    expect(sweep?.capped).toEqual(["due"]);
    expect(sweep?.lagSeconds).toBeGreaterThanOrEqual(ROW_COUNT * 3600);
    await runSql("truncate duesweep.sweep_memory");
    expect(await app.metrics(OPTIONS)).toContain(`duesweep_sweep_due_records{sweep="tidy"} ${ROW_COUNT}\n`);
  });

  test.each(["2 months", "2 months, repeat: once", "{ sql: deadline }"])(
    "status counts expired rows without reading the due ones, under until: %s",
    async (until) => {
      const dueSql = "now() - case when id <= 3 then interval '1 year' else interval '52 days' end";
      const app = await createAppWithItems(buildEntryYaml(`${ITEMS}, until: ${until}`), dueSql, ROW_COUNT);
      await runSql(`
        alter table items add deadline timestamptz generated always as (
          (due_at at time zone 'UTC' + interval '2 months') at time zone 'UTC') stored;
        create index on items (due_at); create index on items (deadline); analyze items`);
      const rowCount = await measureIncrease(app, buildRowsReadSql("items"), async () => {
        expect((await app.status({ ...OPTIONS, countUpTo: 100 })).sweeps).toMatchObject([{ expired: 3 }]);
      });
      expect(rowCount).toBeLessThan(ROW_COUNT * 0.75);
    },
  );

  test("forecast skips the due rows under a per-tenant period", async () => {
    const yaml = buildEntryYaml(`${ITEMS}, after: { from: tenants, via: tenant, period: keep }`);
    const app = await createAppWithItems(yaml, "now() - interval '1 year'", ROW_COUNT);
    const forecast = () => app.forecast("tidy", { ...OPTIONS, countUpTo: 100 });
    expect(await measureIncrease(app, buildRowsReadSql("items"), forecast)).toBeLessThan(ROW_COUNT / 10);
  });

  test("the time to parse recurring.yml does not count towards the time limit", async () => {
    const app = await createAppWithItems(buildEntryYaml(ITEMS));
    const { appContext } = getInternals(app);
    const readRecurring = appContext.readRecurring.bind(appContext);
    const readClock = performance.now.bind(performance);
    let offsetMs = 0;
    const clock = vi.spyOn(performance, "now").mockImplementation(() => readClock() + offsetMs);
    onTestFinished(() => clock.mockRestore());
    vi.spyOn(appContext, "readRecurring").mockImplementation(() => {
      offsetMs += 120_000;
      return readRecurring();
    });
    expect(await app.status(OPTIONS)).toMatchObject({ gaps: [], sweeps: [{ due: 0, gaps: [] }] });
    expect(offsetMs).toBeGreaterThan(0);
  });

  test("a run of many sweeps does not read every function for each", async () => {
    const sweepCount = 30;
    const yaml = range(1, sweepCount).map((id) =>
      buildEntryYaml(`${ITEMS}, where: id = ${id}`).replace("tidy", `tidy${id}`),
    );
    const app = await createAppWithItems(yaml.join(""));
    const functionCount = await countRows("pg_proc");
    const rowCount = await measureIncrease(app, buildRowsReadSql("pg_proc"), async () => {
      expect((await app.run()).ok).toBe(true);
    });
    expect(rowCount).toBeLessThan(functionCount * 10);
  });
});
