import { sql } from "drizzle-orm";
import { expect, test } from "vitest";
import { recordJob } from "../../src/index.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { useFixture } from "./fixture.ts";
import { createSeededRandom } from "./random.ts";

interface Item {
  /** In hours from the start of the test. */
  at: number | null;
  held: boolean;
  notices: number;
  noticedFor?: number;
}

const UNTIL_HOURS = 30;

/** A reference model of two sweeps over one table, as documented. Times are whole hours. */
class Model {
  readonly items = new Map<number, Item>();
  nowHours = 0;
  purgeAfterHours = 40;
  noticeAfterHours = 10;

  isDue(item: Item, afterHours: number, untilHours = Number.POSITIVE_INFINITY): boolean {
    const overdueHours = item.at === null ? -1 : this.nowHours - item.at - afterHours;
    return overdueHours >= 0 && overdueHours < untilHours;
  }

  purge(): void {
    for (const [id, item] of this.items)
      if (!item.held && this.isDue(item, this.purgeAfterHours)) this.items.delete(id);
  }

  notice(): void {
    for (const item of this.items.values()) {
      if (item.noticedFor !== item.at) delete item.noticedFor;
      if (item.noticedFor !== undefined || !this.isDue(item, this.noticeAfterHours, UNTIL_HOURS)) continue;
      item.notices++;
      item.noticedFor = item.at as number;
    }
  }
}

describeIfAvailable("postgres", "sweeps and their reference model", () => {
  const fixture = useFixture();
  const { query, countRows } = fixture;
  const jobs = [
    recordJob("purge", "items", ({ id }, { tx }) => tx.execute(sql`delete from items where id = ${id}`)),
    recordJob("notice", "items", ({ id }, { tx }) =>
      tx.execute(sql`update items set notices = notices + 1 where id = ${id}`),
    ),
  ];

  test.each([1, 2, 3])("match after random edits, new periods and lost passes (seed %i)", async (seed) => {
    const { nextInteger, pickItem } = createSeededRandom(seed);
    const model = new Model();
    const [startTime] = await fixture.readColumn("select (now() - interval '30 minutes')::text");
    const buildTimestampSql = (at: number | null) => `timestamptz '${startTime}' + ${at} * interval '1 hour'`;
    await query("create table items (id integer primary key, at timestamptz, held boolean, notices integer)");

    const createModelApp = () =>
      fixture.createSweepApp(
        `purge:
           schedule: every hour
           sweep: { table: items, due: at, after: ${model.purgeAfterHours} hours, where: not held }
           ${pickItem(["job: purge", "action: delete"])}\n` +
          `notice:
           schedule: every hour
           sweep: { table: items, due: at, after: ${model.noticeAfterHours} hours, until: ${UNTIL_HOURS} hours, repeat: once }
           ${pickItem(["job: notice", "action: { set: { notices: { sql: notices + 1 } } }"])}`,
        jobs,
        { clockOffset: `${model.nowHours} hours` },
      );

    // A record never returns to an earlier due value: whether it is handled again would depend on a pass in
    // between.
    const usedDates = new Set<string>();
    const applyRandomEdit = async () => {
      const id = nextInteger(30);
      const item = model.items.get(id) ?? { at: null, held: false, notices: 0 };
      const at = model.nowHours - nextInteger(60) + 5;
      const kind = pickItem(["date", "date", "date", "date", "restore", "hold", "delete"]);
      if (kind === "date" && !usedDates.has(`${id} ${at}`)) item.at = at;
      if (kind === "restore") item.at = null;
      if (kind === "hold") item.held = !item.held;
      usedDates.add(`${id} ${at}`);
      model.items.set(id, item);
      await query(`insert into items values (${id}, ${buildTimestampSql(item.at)}, ${item.held}, 0)
                   on conflict (id) do update set at = excluded.at, held = excluded.held`);
      if (kind !== "delete") return;
      model.items.delete(id);
      await query(`delete from items where id = ${id}`);
    };

    /** Enqueues a job for every row, due or not, as passes under earlier rules and due values might have. */
    const insertStaleJobs = (name: string) =>
      query(`
        insert into duesweep.live_jobs (run_at, priority, stage, queue, lane, name, args, unique_key)
        select now(), 0, 'ready', 'default', 'record:${name}', '${name}', json_build_object('key', id::text), id
        from items`);

    await (await createModelApp()).migrate();
    const totals = { purged: 0, noticed: 0 };
    for (let step = 0; step < 10; step++) {
      for (let editCount = step === 0 ? 30 : 12; editCount > 0; editCount--) await applyRandomEdit();
      model.nowHours += nextInteger(15);
      if (nextInteger(3) === 0) model.purgeAfterHours = 20 + nextInteger(40);
      if (nextInteger(3) === 0) model.noticeAfterHours = 1 + nextInteger(20);

      const app = await createModelApp();
      for (const name of ["notice", "purge"] as const) {
        const scenario = pickItem(["run", "run", "stale jobs", "lost"]);
        if (scenario !== "run") await insertStaleJobs(name);
        if (scenario === "lost") {
          await app.trigger(name);
          await query("truncate duesweep.live_jobs");
          continue;
        }
        const { ok, entries } = await app.run(name);
        expect(ok).toBe(true);
        totals[name === "purge" ? "purged" : "noticed"] += entries[0]?.done ?? 0;
        model[name]();
      }
      await app.stop();

      const expected = [...model.items]
        .sort(([a], [b]) => a - b)
        .map(([id, { notices }]) => ({ id, notices }));
      expect(await query("select id, notices from items order by id"), `step ${step}`).toEqual(expected);
      expect(await countRows("duesweep.live_jobs")).toBe(0);
    }
    expect(Math.min(totals.purged, totals.noticed)).toBeGreaterThan(5);
  });
});
