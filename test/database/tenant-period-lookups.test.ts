import { expect, test } from "vitest";
import { queryOnce } from "../support/query.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { buildEntryYaml, ITEMS, pastSql, useFixture } from "../sweeps/fixture.ts";

describeIfAvailable(
  "postgres",
  "a period for each tenant, with an index on the tenant and the due value",
  () => {
    const fixture = useFixture();

    test("is not looked up for each counted row", async () => {
      await queryOnce(
        fixture.database.url,
        `create table tenants as select id, id * interval '1 day' as keep from generate_series(0, 9) id;
       create table items as select id, ${pastSql("108 hours")} as due_at, id % 10 as tenant from generate_series(1, 5000) id;
       alter table tenants add primary key (id); alter table items add primary key (id), add foreign key (tenant) references tenants;
       create index on items (tenant, due_at); analyze items, tenants`,
      );
      const app = await fixture.createSweepApp(
        buildEntryYaml(`${ITEMS}, after: { from: tenants, via: tenant, period: keep }`),
      );
      expect((await app.status()).sweeps).toMatchObject([{ due: 2000, unusablePeriods: 500 }]);
      await app.stop();

      await fixture.waitForStatisticsFlush();
      const [scanCount] = await fixture.readColumn(
        "select (seq_scan + idx_scan)::integer from pg_stat_user_tables where relname = 'tenants'",
      );
      expect(scanCount).toBeGreaterThan(0);
      expect(scanCount).toBeLessThan(100);
    });
  },
);
