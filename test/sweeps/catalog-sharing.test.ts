import { expect, onTestFinished, test, vi } from "vitest";
import { getInternals } from "../../src/app/internals.ts";
import { compileEntries } from "../../src/entries/compile-entries.ts";
import { CompiledSweepCache } from "../../src/sweeps/compiled-sweep-cache.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { buildDueItemsSql, ITEMS, range, useFixture } from "./fixture.ts";

describeIfAvailable("postgres", "catalog queries of sweeps on one table", () => {
  const { createSweepApp, query } = useFixture();

  test("are shared by compilations that start together, and not with a later one", async () => {
    await query(buildDueItemsSql(0));
    const entries = range(1, 3).map(
      (id) => `tidy${id}: { schedule: every hour, sweep: { ${ITEMS}, where: id = ${id} }, action: delete }`,
    );
    const { appContext } = getInternals(await createSweepApp(entries.join("\n")));
    const { appDatabase } = appContext;
    const caches = [...(await compileEntries(appContext)).entries.values()].flatMap(({ sweep }) =>
      sweep ? new CompiledSweepCache(appDatabase, sweep, () => {}) : [],
    );
    const spy = vi.spyOn(appDatabase.longRunningPool, "runInTransaction");
    onTestFinished(() => spy.mockRestore());
    const countTableLookups = (): number =>
      spy.mock.calls
        .flatMap(([statements]) => (Array.isArray(statements) ? statements : []))
        .filter(({ text }) => text.includes('"hasCitus"')).length;

    const compilations = caches.slice(0, 2).map((cache) => cache.refresh());
    expect(countTableLookups()).toBe(1);
    // The first lookup has no result yet, but may have been sent.
    await Promise.resolve();
    await Promise.all([...compilations, caches[2]?.refresh()]);
    expect(countTableLookups()).toBe(2);
  });
});
