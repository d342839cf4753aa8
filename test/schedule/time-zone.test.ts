import { expect, test } from "vitest";
import { normalizeTimeZone } from "../../src/schedule/time-zone.ts";

test.each([
  [" europe/MADRID ", "Europe/Madrid"],
  ["utc", "UTC"],
  ["Etc/UTC", "UTC"],
  ["US/Eastern", "America/New_York"],
  ["Asia/Kolkata", "Asia/Kolkata"],
  ["Europe/Kiev", "Europe/Kyiv"],
])("normalizes %j to %s", (name, canonical) => {
  expect(normalizeTimeZone(name)).toBe(canonical);
});

test.each([
  ["Europe/Madird", 'Did you mean "Europe/Madrid"?'],
  ["New York", 'Did you mean "America/New_York"?'],
  ["EST", 'Did you mean "America/New_York"?'],
  ["CET", 'Did you mean "Europe/Paris"?'],
  ["+02:00", "is an offset"],
  ["UTC+2", "is an offset"],
  ["local", "Write an IANA name"],
  ["", "Write an IANA name"],
])("rejects %j", (name, message) => {
  expect(() => normalizeTimeZone(name)).toThrow(message);
});
