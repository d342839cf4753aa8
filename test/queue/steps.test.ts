import { expect, test } from "vitest";
import { job } from "../../src/index.ts";
import { createLatch } from "../support/app.ts";
import { collectEvents } from "../support/observe.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { createQueue, FAST_START_OPTIONS, range, waitForAbort } from "./fixture.ts";

describeIfAvailable("postgres", "resumable jobs", () => {
  test("skip the steps that have completed, and resume from the last checkpoint", async () => {
    const log = [];
    const exporter = job(
      "export",
      async (_, { step, attempt }) => {
        const file = await step("open", () => log.push("open") && { at: new Date(7), parts: [] });
        file.parts.push(attempt);
        await step("rows", async ({ cursor = 0n, checkpoint }) => {
          for (let row = cursor; row < 4n; row++) {
            if (row === 2n && attempt === 1) throw new Error("Down.");
            log.push(row);
            await checkpoint(row + 1n);
          }
        });
        log.push(file);
      },
      { backoff: "1 ms" },
    );
    const { app, waitForStates } = await createQueue([exporter]);
    const progress = collectEvents("job:progressed", app);
    await app.enqueue(exporter);
    await app.start();
    await waitForStates("succeeded");

    expect(log).toEqual(["open", 0n, 1n, 2n, 3n, { at: new Date(7), parts: [2] }]);
    expect(progress.filter(({ done }) => done).map(({ step }) => step)).toEqual(["open", "rows"]);
  });

  test("survive more deploys than they have attempts, and repeat nothing", async () => {
    const done = [];
    const exporter = job(
      "export",
      (_, { step }) =>
        step("rows", async ({ cursor = 0, checkpoint }) => {
          for (let row = cursor; deploys < 3; row++) {
            done.push(row);
            await checkpoint(row + 1);
          }
        }),
      { attempts: 1 },
    );
    const { app, listJobs } = await createQueue([exporter]);
    let deploys = 0;
    await app.enqueue(exporter);
    for (; deploys < 3; deploys++) {
      const previousCount = done.length;
      await app.start();
      await waitUntil(() => done.length > previousCount);
      await app.stop();
      expect(await listJobs()).toMatchObject([{ state: "ready" }]);
    }
    await app.run();
    expect(await listJobs()).toMatchObject([{ outcome: "succeeded", attempts: 1 }]);
    expect(done).toEqual(range(done.length));
  });

  test("survive any number of crashes between which they make progress", async () => {
    const cursors = [];
    const crashed = createLatch();
    const exporter = job(
      "export",
      (_, { step }) =>
        step("rows", async ({ cursor = 0, checkpoint }) => {
          cursors.push(cursor);
          await checkpoint(cursor + 1);
          if (cursor === 4) return;
          await simulateCrash();
          // A checkpoint after the lease has expired must not be stored.
          await crashed.opened.then(() => checkpoint(-1));
        }),
      { attempts: 1 },
    );
    const { app, simulateCrash, waitForStates } = await createQueue([exporter]);
    await app.enqueue(exporter);
    await app.start();
    await waitForStates("succeeded");
    crashed.open();
    expect(cursors).toEqual(range(5));
  });

  test("repeat a step that returned early on its signal", async () => {
    let runs = 0;
    const upload = job("upload", (_, { step, signal }) =>
      step("send", async () => {
        if (++runs === 1) await waitForAbort(signal).catch(() => {});
      }),
    );
    const { app, listStates } = await createQueue([upload]);
    await app.enqueue(upload);
    await app.start(FAST_START_OPTIONS);
    await waitUntil(() => runs);
    await app.stop();
    await app.run();
    expect([runs, await listStates()]).toEqual([2, ["succeeded"]]);
  });

  test("keep every step of those that run concurrently", async () => {
    const runs = [];
    const fanOut = job(
      "fanOut",
      async (_, { step, attempt }) => {
        await Promise.all(range(8).map((part) => step(`part ${part}`, () => runs.push(part))));
        if (attempt === 1) throw new Error("Down.");
      },
      { backoff: "1 ms" },
    );
    const { app, waitForStates } = await createQueue([fanOut]);
    await app.enqueue(fanOut);
    await app.start();
    await waitForStates("succeeded");
    expect(runs).toEqual(range(8));
  });

  test("fail on a repeated name, or on a result that cannot be stored", async () => {
    const jobs = [
      job("twice", (_, { step }) => step("a", () => step("a", () => {})), { attempts: 1 }),
      job("fetch", (_, { step }) => step("call", () => new Map()), { attempts: 1 }),
    ];
    const { app, listJobs } = await createQueue(jobs);
    for (const definition of jobs) await app.enqueue(definition);
    await app.run();
    expect((await listJobs()).map(({ error }) => error)).toEqual([
      'Job "twice" has two steps named "a".',
      expect.stringContaining('Job "fetch" cannot store step "call".result: it is a Map'),
    ]);
  });
});
