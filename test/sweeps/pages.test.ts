import { sql } from "drizzle-orm";
import { describe, expect, test } from "vitest";
import { bulkJob } from "../../src/index.ts";
import { PageSizer } from "../../src/sweeps/pass/page-sizer.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { buildDueItemsSql, buildEntryYaml, ITEMS, useFixture } from "./fixture.ts";

describe("page sizes", () => {
  function listSizes(sizer: PageSizer, pageCount: number, getDurationMs: (size: number) => number): number[] {
    return Array.from({ length: pageCount }, () => {
      const { size } = sizer;
      sizer.recordPage(size, getDurationMs(size));
      return size;
    });
  }
  const getFastDurationMs = (size: number): number => 2 + size / 1000;
  const BULK = { transaction: true };

  test("reach the maximum within a few pages of fast rows", () => {
    expect(listSizes(new PageSizer(undefined), 6, getFastDurationMs)).toEqual([1, 10, 100, 400, 1600, 5000]);
    expect(listSizes(new PageSizer(BULK), 4, getFastDurationMs)).toEqual([10, 100, 400, 1000]);
  });

  test("grow by the cost of their rows, when round trips take most of the target duration", () => {
    expect(listSizes(new PageSizer(undefined), 6, (size) => 12 + size / 100)).toEqual([
      1, 10, 100, 400, 1300, 1300,
    ]);
  });

  test("shrink to one for rows of 3 s, and grow again when rows are fast", () => {
    const sizer = new PageSizer(undefined);
    expect(listSizes(sizer, 5, (size) => 3000 * size)).toEqual([1, 2, 1, 1, 1]);
    expect(listSizes(sizer, 7, getFastDurationMs).at(-1)).toBe(5000);
    expect(listSizes(new PageSizer(BULK), 3, (size) => 3000 * size)).toEqual([10, 1, 1]);
  });

  test("do not shrink for a fixed cost per page", () => {
    expect(listSizes(new PageSizer(BULK), 6, (size) => 3000 + size).slice(-2)).toEqual([100, 100]);
    expect(listSizes(new PageSizer(undefined), 6, (size) => 3000 + size).slice(-2)).toEqual([10, 10]);
  });

  test("are kept for the next pass, up to 100", () => {
    const sizer = new PageSizer(undefined);
    listSizes(sizer, 6, getFastDurationMs);
    sizer.beginPass();
    expect(sizer.size).toBe(100);
  });

  test("of a schema start at those of the previous schema, up to 100", () => {
    const [fast, slow, next] = [new PageSizer(undefined), new PageSizer(undefined), new PageSizer(undefined)];
    listSizes(fast, 6, getFastDurationMs);
    slow.inheritSize(fast);
    expect(listSizes(slow, 2, (size) => 3000 * size)).toEqual([100, 1]);
    next.inheritSize(slow);
    expect(next.size).toBe(1);
  });
});

describeIfAvailable("postgres", "pages", () => {
  const { createSweepApp, query, readColumn, listIds, countRows } = useFixture();
  const countRecordJobs = (): Promise<number> => countRows("duesweep.jobs where lane like 'record:%'");
  const buildTriggerSql = (body: string): string => `
    create function check_item() returns trigger language plpgsql as $$ begin ${body}; return old; end $$;
    create trigger check_item before delete on items for each row execute function check_item();`;
  const createBulkJob = (onPage: (ids: unknown[]) => void) =>
    bulkJob("page", "items", async (rows, { tx }) => {
      const ids = rows.map(({ id }) => id);
      onPage(ids);
      await tx.execute(sql`delete from items where id in ${ids}`);
    });

  test("of slow rows have one record", async () => {
    await query(buildDueItemsSql(6) + buildTriggerSql("perform pg_sleep(0.55)"));
    await (await createSweepApp(buildEntryYaml(ITEMS))).run();
    const sizes = await readColumn("select json_array_length(keys) from duesweep.handled_pages order by 1");
    expect(sizes.slice(0, 2)).toEqual([1, 1]);
    expect(Math.max(...(sizes as number[]))).toBeLessThanOrEqual(2);
  });

  test.each(["text", "jsonb"])("of a bulk job are bounded in bytes (%s)", async (type) => {
    await query(`${buildDueItemsSql(8)} alter table items add body ${type};
      update items set body = to_jsonb(repeat('x', 5000000))`);
    const sizes: number[] = [];
    await (
      await createSweepApp(buildEntryYaml(ITEMS, "job: page"), [
        createBulkJob((ids) => sizes.push(ids.length)),
      ])
    ).run();
    expect([Math.max(...sizes), await countRows("items")]).toEqual([3, 0]);
  });

  test.each(["action: delete", "job: page"])(
    "are split until only the failing records become jobs (%s)",
    async (work) => {
      await query(
        buildDueItemsSql(4000) + buildTriggerSql("if old.id % 500 = 7 then raise 'refused'; end if"),
      );
      const callCounts = new Map<unknown, number>();
      const page = createBulkJob((ids) => {
        for (const id of ids) callCounts.set(id, (callCounts.get(id) ?? 0) + 1);
      });
      await (await createSweepApp(buildEntryYaml(ITEMS, work), [page])).run();
      const failingIds = await listIds("items");
      expect([failingIds.length, await countRecordJobs()]).toEqual([8, 8]);
      for (const id of failingIds) callCounts.delete(id);
      expect(Math.max(0, ...callCounts.values())).toBeLessThanOrEqual(4);
    },
  );

  test("are no longer split if every record fails", async () => {
    await query(`${buildDueItemsSql(500)} create sequence page_count;
      create function refuse() returns trigger language plpgsql as $$ begin
        perform nextval('page_count') where current_query() like '%json_array_elements_text%'; raise 'refused'; end $$;
      create trigger refuse before delete on items execute function refuse()`);
    await (await createSweepApp(buildEntryYaml(ITEMS))).run();
    expect(await countRecordJobs()).toBe(500);
    expect((await readColumn("select last_value::integer from page_count"))[0]).toBeLessThan(60);
  });

  test("without a transaction are not split, so a record's effects repeat once", async () => {
    await query(buildDueItemsSql(5));
    const sizes: number[] = [];
    const handler = async (rows: Record<string, unknown>[]): Promise<void> => {
      if (sizes.push(rows.length) === 1) throw new Error("refused");
      await query("delete from items where id = $1", [rows[0]?.id]);
    };
    await (
      await createSweepApp(buildEntryYaml(ITEMS, "job: page"), [
        bulkJob("page", "items", handler, { transaction: false }),
      ])
    ).run();
    expect([sizes, await countRecordJobs()]).toEqual([[5, 1, 1, 1, 1, 1], 5]);
  });
});
