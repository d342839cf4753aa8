import { expect, test } from "vitest";
import { createRecordingJob } from "./deletion-fixture.ts";
import { buildDueItemsSql, buildEntryYaml, ITEMS, useFixture } from "./fixture.ts";

const { createSweepApp, query } = useFixture();

test.each([
  ["immediate", ""],
  ["deferred", "archive_for: 1 day"],
])("a JSON column reaches its %s job with its keys and digits", async (_, option) => {
  const data = { created: { $date: "2030-01-01" }, size: { $bigint: "large" }, text: { $json: "1" } };
  await query(`${buildDueItemsSql(1)} alter table items add data jsonb, add other json`);
  await query(`update items set data = $1::jsonb || '{"id": 9007199254740993}'`, [data]);
  const { removeFile, calls } = createRecordingJob();
  const enqueue = "enqueue: { items: { job: removeFile, columns: [data, other, due_at] } }";
  const yaml = buildEntryYaml(ITEMS, `action: { delete: { ${enqueue}, ${option} } }`);
  const app = await createSweepApp(yaml, [removeFile]);
  await app.run();
  await query("update duesweep.deletions set expires_at = now()");
  await app.run();
  expect(calls).toEqual([
    { data: { ...data, id: "9007199254740993" }, other: null, due_at: expect.any(Date) },
  ]);
});
