import { expect, test } from "vitest";
import { createDuesweep, embedded } from "../../src/index.ts";

const createEmbeddedApp = (options = {}) =>
  createDuesweep({ database: embedded(), recurring: false, ...options });

test("an unknown event name is rejected", () => {
  expect(() => createEmbeddedApp().on("job:faild" as never, () => {})).toThrow('Did you mean "job:failed"?');
});

test.each([
  [[{ run: 1 }], `A middleware's "run" must be a function`],
  [{ run() {} }, '"middleware" must be an array'],
])("the middleware %j is rejected", (middleware, message) => {
  expect(() => createEmbeddedApp({ middleware })).toThrow(message);
});
