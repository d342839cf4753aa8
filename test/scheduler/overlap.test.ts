import { job } from "../../src/index.ts";
import { createApp, createLatch } from "../support/app.ts";
import { concurrentTest as test } from "../support/concurrent.ts";
import { createDatabase } from "../support/database.ts";
import { collectEvents, listJobsByName } from "../support/observe.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";

async function startTwoProcesses(report, entryKeys = "") {
  const database = await createDatabase();
  const yaml = `report: { schedule: every second, job: report, ${entryKeys} }`;
  const options = { database: database.url, jobs: [report], yaml };
  const apps = [await createApp(options), await createApp(options)];
  const ticks = collectEvents("tick", ...apps);
  for (const app of apps) await app.start();
  const listStates = async () => (await listJobsByName(database, "report")).map(({ state }) => state);
  return { ticks, listStates };
}

describeIfAvailable("postgres", "the runs of one entry", () => {
  for (const [entryKeys, expectedStates] of [
    ["", ["running", "blocked"]],
    ["concurrency: 2", ["running", "running", "blocked"]],
  ]) {
    test(`with ${entryKeys || "no concurrency set"}, further ticks are coalesced into one blocked run`, async ({
      expect,
    }) => {
      const resumeHandler = createLatch();
      const { ticks, listStates } = await startTwoProcesses(
        job("report", () => resumeHandler.opened),
        entryKeys,
      );
      await waitUntil(async () => (await listStates()).length >= expectedStates.length);
      const initialTickCount = ticks.length;
      await waitUntil(() => ticks.length >= initialTickCount + 2);
      const actualStates = await listStates();
      resumeHandler.open();
      expect(actualStates).toEqual(expectedStates);
    });
  }

  for (const [state, options] of Object.entries({
    failed: { attempts: 1 },
    scheduled: { backoff: "1 hour" },
  })) {
    test(`a run that threw and is now ${state} suppresses no tick`, async ({ expect }) => {
      const { listStates } = await startTwoProcesses(
        job("report", () => Promise.reject(new Error("No.")), options),
      );
      await expect.poll(async () => (await listStates()).slice(0, 3)).toEqual([state, state, state]);
    });
  }
});
