import { expect, test } from "vitest";
import { createStreamLogger } from "../../src/util/logger.ts";

function captureLogOutput(message: string, fields: Record<string, unknown>, terminal = {}) {
  let text = "";
  const stream = { ...terminal, write: (line: string) => (text += line) };
  createStreamLogger(stream as never).warn(message, fields);
  return text;
}

test("a field does not overwrite the built-in message or level", () => {
  expect(JSON.parse(captureLogOutput("Deleted", { message: 7n, level: 2, absent: undefined }))).toEqual({
    time: expect.any(String),
    level: "warn",
    message: "Deleted",
    _message: "7",
    _level: 2,
  });
});

test("a circular field is inspected, and the other fields are unaffected", () => {
  const request: Record<string, unknown> = { path: "/" };
  request.self = request;
  expect(
    JSON.parse(captureLogOutput("Failed", { request, error: new Error("late"), retry() {} })),
  ).toMatchObject({
    request: expect.stringContaining("path: '/'"),
    error: "late",
  });
});

test("a terminal without colours gets plain text, with control characters escaped", () => {
  expect(captureLogOutput("Hello\x1b[2J", { key: "a" }, { isTTY: true, hasColors: () => false })).toMatch(
    /^\d\d:\d\d:\d\d warn {2}Hello\\u001b\[2J key="a"\n$/,
  );
});
