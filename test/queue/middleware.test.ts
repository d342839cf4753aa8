import { expect, test } from "vitest";
import { job } from "../../src/index.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { createQueue } from "./fixture.ts";

describeIfAvailable("postgres", "middleware and events", () => {
  test("middleware wraps enqueue and run, the first outermost, and carries meta between them", async () => {
    const log = [];
    const createMiddleware = (label) => ({
      async enqueue({ name, argsList, meta }, next) {
        meta[label] = new Date(1);
        log.push(`${label} enqueues ${name} ${argsList}`);
        return next();
      },
      async run({ meta, args }, next) {
        log.push([label, args, meta[label]]);
        return next().finally(() => log.push(`${label} done`));
      },
    });
    const note = job("note", () => log.push("handler"));
    const { app } = await createQueue([note], {
      middleware: [createMiddleware("outer"), {}, createMiddleware("inner")],
    });
    await app.enqueue(note, 7);
    await app.run();
    expect(log).toEqual([
      ...["outer enqueues note 7", "inner enqueues note 7"],
      ...[
        ["outer", 7, new Date(1)],
        ["inner", 7, new Date(1)],
      ],
      ...["handler", "inner done", "outer done"],
    ]);
  });

  test("middleware can reject work, but cannot make it succeed", async () => {
    const hooks = {
      skipsNext: async () => {},
      swallowsError: (next) => next().catch(() => {}),
      returnsEarly: async (next) => void next(),
    };
    const middleware = {
      enqueue: ({ argsList }, next) =>
        argsList.includes("refused") ? Promise.reject(new Error("No.")) : next(),
      run: ({ args }, next) => hooks[args](next),
    };
    const failing = job("failing", () => Promise.reject(new Error("Down.")), { attempts: 1 });
    const { app, listJobs } = await createQueue([failing], { middleware: [middleware] });
    await expect(app.enqueue(failing, "refused")).rejects.toThrow("No.");
    await app.enqueueMany(failing, Object.keys(hooks));
    await app.run();
    expect((await listJobs()).map(({ error }) => error)).toEqual([
      "A middleware returned without calling next().",
      "Down.",
      "Down.",
    ]);
  });

  test("a job's events are emitted in order, and a listener that throws does not affect the job", async () => {
    const flaky = job("flaky", () => Promise.reject(new Error("Down.")), { attempts: 2, backoff: "1 ms" });
    const { app } = await createQueue([flaky]);
    const events = [];
    app.on("job:started", () => Promise.reject(new Error("A bug.")));
    app.on("job:started", () => events.push("removed"))();
    for (const name of ["enqueued", "started", "retrying", "failed"]) {
      app.on(`job:${name}`, (event) =>
        events.push([name, event.id ?? event.job.id, event.job?.attempt, event.error?.message]),
      );
    }
    const { id } = await app.enqueue(flaky);
    await app.start();

    await expect
      .poll(() => events)
      .toEqual([
        ["enqueued", id, undefined, undefined],
        ["started", id, 1, undefined],
        ["retrying", id, 1, "Down."],
        ["started", id, 2, undefined],
        ["failed", id, 2, "Down."],
      ]);
    expect(app.logs).toContainEqual({ level: "error", message: "An event listener failed: A bug." });
  });

  test("an outcome is emitted only once it is stored", async () => {
    const noop = job("noop", () => {});
    const { app, database, beginTransaction, waitForLockWaiter } = await createQueue([noop]);
    const events = [];
    app.on("job:finished", ({ outcome }) => events.push(outcome));
    await app.enqueue(noop);
    await database.query(`
      create function stall() returns trigger language plpgsql as 'begin perform pg_advisory_xact_lock(1); return new; end';
      create trigger stall before insert on duesweep.finished_jobs for each row execute function stall()`);
    const lockHolder = await beginTransaction();
    await lockHolder.query("select pg_advisory_xact_lock(1)");
    await app.start();
    await waitForLockWaiter();
    expect(events).toEqual([]);
    await lockHolder.query("commit");
    await expect.poll(() => events).toEqual(["succeeded"]);
  });
});
