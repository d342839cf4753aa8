import { expect, test } from "vitest";
import { formatSuggestion } from "../../src/util/spelling-suggestion.ts";

const KEYS = ["schedule", "time_zone", "after", "job"];

test.each([
  ["shedule", "schedule"],
  ["atfer", "after"],
  ["timeZone", "time_zone"],
  ["JOB", "job"],
])("suggests a key for %s", (input, expected) => {
  expect(formatSuggestion(input, KEYS)).toBe(` Did you mean "${expected}"?`);
});

test.each(["", "x", "queue", "job"])("returns no suggestion for %j", (input) => {
  expect(formatSuggestion(input, KEYS)).toBe("");
});
