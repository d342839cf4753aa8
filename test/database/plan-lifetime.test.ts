import { expect, onTestFinished, test } from "vitest";
import { StatementCache } from "../../src/database/driver/statement-cache.ts";
import { createDatabase } from "../support/database.ts";
import { describeIfAvailable } from "../support/requirements.ts";

describeIfAvailable("postgres", "a prepared statement's plan", () => {
  test("lives longer with each renewal in continuous use, and is short-lived again after a pause", async () => {
    const client = await (await createDatabase()).createPool().connect();
    onTestFinished(() => client.release(true));
    const cache = StatementCache.forClient(client);
    cache.isPooled = false;
    const originMs = Math.ceil(performance.now());
    const listParseSeconds = (fromSeconds, toSeconds) => {
      const parseSeconds = new Set();
      for (let elapsedMs = fromSeconds * 1000; elapsedMs < toSeconds * 1000; elapsedMs += 10)
        parseSeconds.add((cache.prepare("select 1", originMs + elapsedMs).parsedAtMs - originMs) / 1000);
      return [...parseSeconds];
    };
    expect(listParseSeconds(0, 50)).toEqual([0, 2, 6, 14, 30, 46]);
    expect(listParseSeconds(70, 80)).toEqual([70, 72, 76]);
  });
});
