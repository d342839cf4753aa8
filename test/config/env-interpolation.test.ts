import { describe, expect, test } from "vitest";
import { validateSqlExpression } from "../../src/config/sql-expression.ts";
import {
  buildSweepYaml,
  formatVariable,
  getConfigErrorMessage,
  parseConfig,
  parseFirstEntry,
  TASK_YAML,
} from "./helpers.ts";

test("variables are interpolated into strings, numbers and booleans", () => {
  const text = `${buildSweepYaml("due: at", `after: ${formatVariable("DAYS")} days`, `limit: ${formatVariable("LIMIT:-50")}`)}
  catch_up: ${formatVariable("CATCH_UP")}
  queue: ${formatVariable("QUEUE:-low")}`;
  expect(parseFirstEntry(text, { variables: { DAYS: "1", CATCH_UP: "FALSE", QUEUE: "" } })).toMatchObject({
    sweep: { offset: { period: { period: { milliseconds: 86_400_000 } } }, limit: 50 },
    catchUp: false,
    queue: "low",
  });
});

test("a variable's value remains one string and is not interpolated recursively", () => {
  const A = `x\n  enabled: false ${formatVariable("B")} $&`;
  const text = `${TASK_YAML}  args:\n    - ${formatVariable("A")}\n    - $${formatVariable("A")}`;
  expect(parseFirstEntry(text, { variables: { A, B: "b" } })?.args).toEqual([A, formatVariable("A")]);
});

test("an unset variable produces one diagnostic", () => {
  expect(getConfigErrorMessage(`${TASK_YAML}  priority: ${formatVariable("constructor")}`)).toMatch(
    /^recurring.yml:4: cleanup: priority: The variable constructor is not set\.[^\n]*$/,
  );
});

test("a disabled entry may have unset variables", () => {
  const text = `${buildSweepYaml("due: at", `after: ${formatVariable("KEEP")}`)}  enabled: ${formatVariable("ON:-false")}`;
  expect(parseConfig(text).disabled).toEqual(["cleanup"]);
  expect(getConfigErrorMessage(text, { variables: { ON: "true" } })).toContain("KEEP is not set");
});

test.each([
  [`where: ${formatVariable("EMPTY")}`, "EMPTY is empty"],
  [`where: stale ${formatVariable("EMPTY")}`, "EMPTY is empty"],
  [`where: ${formatVariable("UNSET:-")}`, "got empty text"],
  [`after: ${formatVariable("EMPTY")}`, "EMPTY is empty"],
  [`after: ${formatVariable("EMPTY:-")}`, "got empty text"],
  [`after: ${formatVariable("KEEP-30 days")}`, `Expected ${formatVariable("NAME")}`],
  [`where: site = ${formatVariable("SECOND")}`, "second statement"],
  [`before: { sql: "${formatVariable("SECOND")}" }`, "second statement"],
])("rejects %j", (key, message) => {
  expect(
    getConfigErrorMessage(buildSweepYaml("due: at", key), {
      variables: { EMPTY: "", SECOND: "1; select 2" },
    }),
  ).toContain(message);
});

describe("SQL from the file", () => {
  test.each([
    "note <> 'a;b)' and \"odd;(name\" = 'it''s'",
    String.raw`path ~ '\d' or path = E'it\'s;'`,
    "body <> $tag$ ; $$ ) $tag$ and price$ > 0",
    "a /* ; /* ) */ ' */ and (b -- it's; fine\n)",
  ])("accepts %j", (sql) => {
    expect(validateSqlExpression(sql)).toBe(sql);
  });

  test("terminates a trailing line comment with a newline", () => {
    expect(validateSqlExpression("stale -- see above")).toBe("stale -- see above\n");
  });

  test.each([
    ["a;", "second statement"],
    ["a) or (true", "closes nothing"],
    ["(a", "never closed"],
    ["a = 'it''s", "never closed"],
    ['"a', "never closed"],
    ["a /* /* */", "never closed"],
    ["a = $1", "parameter"],
    ["a$$ ; $$", "second statement"],
    ["a -- x\r; b", "second statement"],
    [String.raw`a = '\' ' ; b -- '`, "server's settings"],
    ["-- nothing", "only a comment"],
  ])("rejects %j", (sql, message) => {
    expect(() => validateSqlExpression(sql)).toThrow(message);
  });
});
