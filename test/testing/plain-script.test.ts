import { expect, test } from "vitest";
import { createDatabase } from "../support/database.ts";
import { spawnNode } from "../support/fixtures.ts";
import { describeIfAvailable } from "../support/requirements.ts";

describeIfAvailable("postgres", "a script without a test runner", () => {
  test("stays alive during travel(), and exits after close()", async () => {
    const { url } = await createDatabase();
    const script = `
      import { createDuesweep, embedded } from "${new URL("../../dist/index.js", import.meta.url)}";
      import { testApp } from "${new URL("../../dist/testing/index.js", import.meta.url)}";
      const app = createDuesweep({ database: embedded(), recurring: false });
      const sandbox = await testApp(app, { database: "${url}" });
      await sandbox.travel("2 days");
      console.log("travelled");
      await sandbox.close();`;
    const child = spawnNode(["--input-type=module", "--eval", script]);
    expect(await child.exited, child.stderr).toMatchObject({ code: 0 });
    expect(child.stdout).toBe("travelled\n");
  });
});
