import { expect, test } from "vitest";
import { formatLane, type Lane, parseLane } from "../../src/queue/lanes.ts";

test.each<[string, Lane]>([
  ["", { kind: "default" }],
  ["run:purge", { kind: "run", name: "purge" }],
  ["record:purge", { kind: "record", name: "purge" }],
  ["schedule:report:42", { kind: "schedule", name: "report:42" }],
  ["runs", { kind: "unknown", text: "runs" }],
  ["other:purge", { kind: "unknown", text: "other:purge" }],
])("the stored lane %j is parsed and formatted without loss", (text, lane) => {
  expect(parseLane(text)).toEqual(lane);
  expect(formatLane(lane)).toBe(text);
});
