import { pgTable, text } from "drizzle-orm/pg-core";
import { describe, expect, test } from "vitest";
import { ConfigError, embedded, job, recordJob, snooze } from "../../src/index.ts";
import { createApp } from "../support/app.ts";

const handler = () => {};
const mail = job("mail", handler);

describe("an invalid definition is rejected", () => {
  test.each([
    [{ attemps: 3 }, 'job "mail" has no option "attemps". Did you mean "attempts"?'],
    [{ attempts: 0 }, '"attempts" of job "mail" must be an integer from 1 to 1000000, but is 0.'],
    [{ backoff: 5000 }, /"backoff" of job "mail": .*bare number 5000/],
    [{ timeout: "30" }, '"timeout" of job "mail"'],
    [{ retryOn: "ECONNRESET" }, "an error class, a function, or a list of them, but is 'ECONNRESET'"],
    [{ queue: "" }, '"queue" of job "mail" must be a string of 1 to 200 characters'],
    [{ schema: "object" }, "a Standard Schema"],
    [{ records: { user: pgTable("keyless", { name: text() }) } }, "a Drizzle table with a primary key"],
    [{ concurrency: 0 }, '"concurrency" of job "mail" must be an object such as { limit, key }, but is 0.'],
    [{ concurrency: { limit: 0 } }, 'The limit in "concurrency" of job "mail" must be an integer'],
    [{ concurrency: { limit: 1, key: "user" } }, "a function of the arguments"],
    [{ concurrency: { limit: 1, onConflict: "drop" } }, `"wait" or "discard", but is 'drop'`],
    [{ rate: { limit: 100 } }, 'such as "100 per second"'],
    [{ rate: { limit: "1 per year" } }, "31 days at most"],
  ])("%#: %s", (options, message) => {
    expect(() => job("mail", handler, options)).toThrow(ConfigError);
    expect(() => job("mail", handler, options)).toThrow(message);
  });

  test("for its name, its handler or its snooze", () => {
    expect(() => job("", handler)).toThrow("A job's name must be a string");
    expect(() => job("mail")).toThrow('The handler of job "mail" must be a function');
    expect(() => snooze(60)).toThrow(/snooze\(\): .*bare number 60/);
  });
});

describe("an invalid call is rejected before it reaches the database", () => {
  const keyed = job("keyed", handler, { concurrency: { limit: 1, key: ({ id }) => id } });
  test.each([
    [(app) => app.enqueue("mail"), "the value that job() returned, but is 'mail'"],
    [(app) => app.enqueue(recordJob("purge", "notes", handler)), "only a sweep runs it"],
    [(app) => app.enqueue(mail, 1, { dealy: "1 hour" }), 'Did you mean "delay"?'],
    [(app) => app.enqueue(mail, 1, { delay: 1000 }), "bare number 1000"],
    [(app) => app.enqueue(mail, 1, { delay: "1 hour", at: new Date() }), '"delay" or "at", not both'],
    [(app) => app.enqueue(mail, 1, { at: "2030-01-01" }), "a valid Date"],
    [(app) => app.enqueue(mail, 1, { priority: 2 ** 31 }), "to 2147483647, but is 2147483648"],
    [
      (app) => app.enqueue(mail, 1, { unique: true }),
      "key must be a string of 1 to 500 characters, but is true",
    ],
    [(app) => app.enqueue(mail, 1, { unique: "a", debounce: "a" }), '"unique" or "debounce", not both'],
    [(app) => app.enqueue(mail, 1, { tx: null }), '"tx" must be'],
    [(app) => app.enqueue(keyed, { id: 7 }), 'The key in "concurrency" of job "keyed" must be a string'],
    [(app) => app.enqueueMany(mail, "ab"), "must be an array"],
    [(app) => app.enqueueBatch(mail.with(1)), "must be an array"],
    [(app) => app.enqueueBatch([mail]), "from job.with(args)"],
    [(app) => app.enqueueBatch([], { followUp: mail }), '"followUp" must be a job with its arguments'],
    [(app) => app.schedule("mine", "every day", mail), "from job.with(args)"],
    [(app) => app.schedule("mine", "continuously", mail.with(1)), 'Schedule "mine": only a sweep can run'],
    [
      (app) => app.schedule("mine", "every day", mail.with(1, { delay: "1 hour" })),
      'must not have "delay" or "at"',
    ],
    [(app) => app.schedule("mine", "every day", mail.with(1), { catchUp: "no" }), "true or false"],
  ])("%#", async (call, message) => {
    const result = call(await createApp({ database: embedded() }));
    await expect(result).rejects.toThrow(ConfigError);
    await expect(result).rejects.toThrow(message);
  });
});
