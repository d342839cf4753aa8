import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { z } from "zod";
import { job } from "../../src/index.ts";
import { decodeArguments, encodeArguments } from "../../src/queue/args-codec.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { createQueue } from "./fixture.ts";

const SEED = 20_270_102;
const anyString = fc.oneof(
  fc.string({ unit: fc.integer({ min: 0, max: 0xffff }).map((code) => String.fromCharCode(code)) }),
  fc.constantFrom(
    "$date",
    "$bigint",
    "$utf16",
    "$entries",
    "$null",
    "__proto__",
    "toJSON",
    "\0",
    "\ud83d",
    "\\u0000",
    "😀",
  ),
);
const { value: anyArguments } = fc.letrec((tie) => ({
  value: fc.oneof(
    { maxDepth: 4 },
    fc.oneof(anyString, fc.boolean(), fc.constant(null), fc.bigInt(), fc.date({ noInvalidDate: true })),
    fc.double({ noNaN: true, noDefaultInfinity: true }).filter((number) => !Object.is(number, -0)),
    fc.array(tie("value"), { maxLength: 4 }),
    fc.array(fc.tuple(anyString, tie("value")), { maxLength: 4 }).map(Object.fromEntries),
  ),
}));

describe("the encoding of arguments", () => {
  test("round-trips every supported value", async () => {
    const expectRoundTrip = (args) =>
      void expect(decodeArguments(encodeArguments("any", args))).toStrictEqual(args);
    await fc.assert(fc.property(anyArguments, expectRoundTrip), { seed: SEED, numRuns: 2000 });
  });

  test("leaves plain JSON unchanged", () => {
    const args = { id: 7, $ref: "é", tags: ["a", null], nested: { ok: true }, missing: undefined };
    expect(encodeArguments("any", args)).toBe(JSON.stringify(args));
  });

  const circular = {};
  circular.self = circular;
  test.each([
    [{ user: { tags: new Set() } }, "args.user.tags: it is a Set"],
    [[1, undefined], "args.1: it is undefined"],
    [{ total: Number.NaN }, "args.total: it is NaN"],
    [{ done() {} }, "args.done: it is a function"],
    [{ file: Buffer.from("x") }, "args.file: it is a Buffer"],
    [new Date("soon"), "args: it is an invalid Date"],
    [circular, "circular, or nested over 100 deep"],
    ["é".repeat(512 * 1024), "args: it takes 1048578 bytes, and the limit is 1 MiB"],
  ])("rejects a value that would not round-trip (%#)", (args, message) => {
    expect(() => encodeArguments("any", args)).toThrow(message);
  });
});

describeIfAvailable("postgres", "arguments", () => {
  test("round-trip through PostgreSQL, and never break the view", async () => {
    const received = new Map();
    const note = job("note", (args, { id }) => received.set(id, args));
    const { app, listJobs } = await createQueue([note]);
    const sent = [
      undefined,
      null,
      "x".repeat(1024 * 1024 - 2),
      ...(await fc.sample(anyArguments, { seed: SEED, numRuns: 400 })),
    ];
    const results = await app.enqueueMany(note, sent);
    expect(await listJobs()).toHaveLength(sent.length);
    await app.run();
    expect(received.size).toBe(sent.length);
    expect(results.map(({ id }) => received.get(id))).toStrictEqual(sent);
  });

  test("are validated by a schema at enqueue, and again before the handler gets its output", async () => {
    const received = [];
    const schema = z.object({ to: z.string().transform((to) => `<${to}>`), copies: z.number().default(1) });
    const concurrency = { limit: 1, key: ({ to }) => to };
    const mail = job("mail", (args) => received.push(args), { schema, concurrency });
    const { app, database, listJobs } = await createQueue([mail]);
    await expect(app.enqueueMany(mail, [{ to: "a" }, { to: 5 }])).rejects.toThrow(
      /job "mail" are not valid. args.to: /,
    );
    await app.enqueue(mail, { to: "a" });
    await database.query(`select duesweep.enqueue('mail', '{"too": "b"}')`);
    await app.run();

    expect(received).toEqual([{ to: "<a>", copies: 1 }]);
    expect(await listJobs()).toMatchObject([
      { outcome: "succeeded" },
      { state: "failed", attempts: 1, error: expect.stringContaining("args.to") },
    ]);
  });
});
