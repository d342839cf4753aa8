import type { Duesweep } from "../../../dist/index.js";
import { createApp, writeTemporaryFile } from "../../fixture/app.ts";
import { countRows, formatCount, getElapsedMs } from "../../fixture/measurement.ts";
import type { Measurement } from "../../suite.ts";
import { buildSweepYaml, type SweepDriver } from "./sweep-driver.ts";

/** Times each step of a mistaken edit that makes every row due: `plan`, the hold, a rename and the approval. */
export async function* measureHolds(driver: SweepDriver): AsyncGenerator<Measurement> {
  const { client, context } = driver;
  for (const rowCount of new Set([1000, context.scaleCount(100_000), context.scaleCount(1_000_000)])) {
    await client.query("drop schema if exists duesweep cascade");
    await driver.createRecords(rowCount, "now() - interval '1 day' - id * interval '1 second', 0, ''");

    async function timeStep(
      stepName: string,
      yaml: string,
      runStep: (app: Duesweep) => Promise<unknown>,
    ): Promise<Measurement> {
      const recurring = await writeTemporaryFile(context, "holds.yml", yaml);
      const app = await createApp(context, { recurring });
      const startedAt = performance.now();
      await runStep(app);
      const value = getElapsedMs(startedAt);
      await app.stop();
      return { label: `${formatCount(rowCount)} rows, ${stepName}`, value, unit: "ms" };
    }

    const editedYaml = buildSweepYaml("action: delete", "after: 365 s");
    const renamedYaml = editedYaml.replace("sweep:", "renamed:");
    const acceptedYaml = buildSweepYaml("action: delete", "after: 365 days");
    yield await timeStep("a run with none due", acceptedYaml, (app) => app.run());
    yield await timeStep("plan of the edit", editedYaml, (app) => app.plan());
    yield await timeStep("the run that holds", editedYaml, (app) => app.run());
    yield await timeStep("another run while held", editedYaml, (app) => app.run());
    yield await timeStep("a run that renames", renamedYaml, (app) => app.run());
    const deletedCount = rowCount - (await countRows(client, "records"));
    yield {
      label: `${formatCount(rowCount)} rows, deleted while held`,
      value: deletedCount,
      unit: "",
      maxValue: 0,
    };
    yield await timeStep("approve", renamedYaml, (app) => app.approve("renamed"));
    yield await timeStep("the approved run", renamedYaml, (app) => app.run());
    const remainingCount = await countRows(client, "records");
    yield { label: `${formatCount(rowCount)} rows, remaining`, value: remainingCount, unit: "", maxValue: 0 };
  }
}
