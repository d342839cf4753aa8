import { DateTime, type DurationLikeObject } from "luxon";
import { expect, test } from "vitest";
import { getInternals } from "../../src/app/internals.ts";
import { sql } from "../../src/database/sql.ts";
import { compileEntries } from "../../src/entries/compile-entries.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { buildEntryYaml, useFixture } from "./fixture.ts";
import { createSeededRandom } from "./random.ts";

const ZONES = [
  "UTC",
  "America/New_York",
  "Europe/London",
  "Australia/Lord_Howe",
  "America/Havana",
  "Pacific/Kiritimati",
];
const COLUMNS = ["instant", "wall", "day"] as const;
const PERIOD_SOURCES = ["fixed", "row", "tenant"] as const;
// The ends of short and long months, leap days, and the daylight saving transitions of `ZONES`.
const BOUNDARY_DAYS = [
  ...[
    "2024-02-28",
    "2024-02-29",
    "2025-02-28",
    "2025-03-01",
    "2025-03-28",
    "2025-03-31",
    "2025-04-30",
    "2024-12-31",
  ],
  ...["2025-03-09", "2025-03-30", "2025-04-05", "2024-10-05", "2024-10-27", "2024-11-03"],
].map((day) => DateTime.fromISO(day, { zone: "UTC" }));

const DST_END_TRANSITIONS = [
  ["America/New_York", "2024-11-03T06:00Z"],
  ["Europe/London", "2024-10-27T01:00Z"],
  ["America/Havana", "2024-11-03T05:00Z"],
] as const;

const formatPeriod = (period: DurationLikeObject) =>
  Object.entries(period)
    .flatMap(([unit, amount]) => (amount ? [`${amount} ${unit}`] : []))
    .join(" ");

describeIfAvailable("postgres", "the index bound of the due condition", () => {
  const fixture = useFixture();

  test.each([1, 2])(
    "selects the same rows as the unindexed formula, at month ends and in any time zone (seed %i)",
    async (seed) => {
      const { nextInteger, pickItem } = createSeededRandom(seed);
      const pickPeriod = () => {
        const period = {
          months: pickItem([0, 0, 1, 1, 2, 6, 12, 13]),
          days: pickItem([0, 0, 1, 3, 30]),
          hours: pickItem([0, 0, 5, 47]),
        };
        return formatPeriod(period) ? period : { ...period, months: 1 };
      };
      await fixture.query(`
      create table tenants (id integer primary key, keep interval); insert into tenants values (1);
      create table items (
        id serial primary key, instant timestamptz, wall timestamp, day date, keep interval, tenant integer default 1);
      ${COLUMNS.map((column) => `create index on items (${column}); create index on items (tenant, ${column});`).join("")}`);
      const app = await fixture.createSweepApp("", [], {
        database: `${fixture.database.url}?options=-ctimezone%3D${pickItem(ZONES.slice(1))}`,
      });
      const { appContext } = getInternals(app);

      let selectiveCaseCount = 0;
      for (let iteration = 0; iteration < 45; iteration++) {
        // Random values would rarely put the oldest unexpired row into the repeated hour at the end of daylight
        // saving time.
        const transition = iteration % 5 === 0 ? pickItem(DST_END_TRANSITIONS) : undefined;
        const [column, source, zone] = transition
          ? ["wall", "fixed" as const, transition[0]]
          : [pickItem(COLUMNS), pickItem(PERIOD_SOURCES), pickItem(ZONES)];
        const period = transition ? { days: 1 + nextInteger(40) } : pickPeriod();
        const [direction, sign] = pickItem([
          ["after", "+"],
          ["after", "+"],
          ["before", "-"],
        ] as const);
        const untilPeriod = transition ? { hours: 5 } : pickItem([undefined, pickPeriod()]);
        const periodYamlBySource = {
          fixed: formatPeriod(period),
          row: "{ sql: keep }",
          tenant: "{ from: tenants, via: tenant, period: keep }",
        };
        const rule = `due: ${column}, ${direction}: ${periodYamlBySource[source]}, until: ${untilPeriod ? formatPeriod(untilPeriod) : "forever"}`;
        await app.writeRecurringFile(
          buildEntryYaml(`table: items, ${rule}, column_zone: ${zone}`, `action: delete\ntime_zone: ${zone}`),
        );

        // Either `now`, or the rows that are just becoming due or expiring, fall on one of `BOUNDARY_DAYS`.
        const boundaryTime = pickItem(BOUNDARY_DAYS).plus({ minutes: 30 * nextInteger(pickItem([16, 48])) });
        const [forwardMethod, backwardMethod] =
          sign === "+" ? (["plus", "minus"] as const) : (["minus", "plus"] as const);
        const now = transition
          ? DateTime.fromISO(transition[1], { zone: "UTC" })
              .minus({ minutes: 15 })
              [forwardMethod](period)
              .plus(untilPeriod ?? 0)
          : pickItem([
              boundaryTime,
              boundaryTime[forwardMethod](period),
              boundaryTime[forwardMethod](period).plus(untilPeriod ?? 0),
            ]);
        const edges = [now[backwardMethod](period), now.minus(untilPeriod ?? 0)[backwardMethod](period)].map(
          (edge) => `('${edge.toISO()}')`,
        );
        await fixture.query(`
        delete from items; update tenants set keep = '${formatPeriod(period)}';
        insert into items (instant, wall, day, keep)
        select at, at at time zone '${zone}', at at time zone '${zone}', '${formatPeriod(period)}'
        from (values ${edges}) edges (edge), lateral (
          select edge::timestamptz + step * interval '30 min' as at from generate_series(-8, 8) step
          union select edge::timestamptz + step * interval '3 hours' from generate_series(-40, 40) step) around`);

        const instant = column === "instant" ? column : `(${column}::timestamp at time zone '${zone}')`;
        const dueAt = `(${instant} at time zone 'UTC') ${sign} keep`;
        const nowSql = `timestamp '${now.toISO()}'`;
        const untilCondition = untilPeriod
          ? `${dueAt} + '${formatPeriod(untilPeriod)}' >= ${nowSql}`
          : "true";
        const expected = await fixture.listIds("items", `${dueAt} <= ${nowSql} and ${untilCondition}`);

        const predicate =
          (await compileEntries(appContext)).entries.get("tidy")?.sweep?.predicate ?? expect.unreachable();
        const dueBy = sql`${now.toISO()}::timestamptz`;
        const listMatchingIds = async (where: typeof dueBy, bound = dueBy) => {
          const rows = predicate.buildRowsSql({ columns: sql`id`, dueBy: bound, where });
          const ids = await appContext.appDatabase.longRunningPool.query(
            sql`select id from (${rows}) due order by id`,
          );
          return ids.map(({ id }) => id);
        };
        const caseDescription = `${rule} in ${zone} at ${now.toISO()}`;
        expect(await listMatchingIds(predicate.buildDueCondition(dueBy)), caseDescription).toEqual(expected);
        expect(await listMatchingIds(predicate.buildRecheckCondition(dueBy)), caseDescription).toEqual(
          expected,
        );
        const expiredQuery = predicate.buildExpiredRowQuery(dueBy);
        expect(await listMatchingIds(expiredQuery.where, expiredQuery.dueBy), caseDescription).toEqual(
          await fixture.listIds("items", `${dueAt} <= ${nowSql} and not (${untilCondition})`),
        );
        if (expected.length > 0 && expected.length < (await fixture.countRows("items"))) selectiveCaseCount++;
      }
      expect(selectiveCaseCount).toBeGreaterThan(40);
    },
  );
});
