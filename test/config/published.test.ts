import { readFileSync } from "node:fs";
import { expect, test } from "vitest";
import { buildRecurringJsonSchema } from "../../src/config/entry-schema.ts";
import { parseSchedule } from "../../src/schedule/schedule.ts";

const readRepositoryFile = (path: string) => readFileSync(new URL(`../../${path}`, import.meta.url), "utf8");

test("recurring.schema.json is current (node scripts/write-recurring-schema.ts)", () => {
  expect(JSON.parse(readRepositoryFile("recurring.schema.json"))).toEqual(buildRecurringJsonSchema());
});

test("the examples in docs/schedules.md are valid schedules", () => {
  const rows =
    readRepositoryFile("docs/schedules.md")
      .split("## What is rejected")[0]
      ?.match(/^\| [^|]+ \| `.*/gm) ?? [];
  const examples = rows.flatMap((row) => row.match(/(?<=[|,] `)[^`]+/g) ?? []);
  expect(examples.length).toBeGreaterThan(40);
  for (const example of examples) expect(parseSchedule(example).text).toBe(example);
});
