import { expect, onTestFinished, test, vi } from "vitest";
import { getInternals } from "../../src/app/internals.ts";
import { GroupCommitter } from "../../src/sweeps/record/group-commit.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { useFixture } from "./fixture.ts";

describeIfAvailable("postgres", "a group commit", () => {
  const { createSweepApp, query } = useFixture();

  test("waits for more commits only while a transaction is open", async () => {
    const app = await createSweepApp("");
    await app.migrate();
    const committer = new GroupCommitter(getInternals(app).appContext.appDatabase);
    const confirmCommits = (count) =>
      Promise.all(Array.from({ length: count }, () => committer.confirmDurable({ sweep: "purge" })));
    // No delay can elapse from here on.
    vi.useFakeTimers({ toFake: ["setTimeout", "clearTimeout"] });
    onTestFinished(() => void vi.useRealTimers());

    await confirmCommits(5);
    committer.beginTransaction();
    await confirmCommits(5);
    const pending = confirmCommits(1);
    for (let count = 0; count < 10; count++) await query("select");
    expect(await Promise.race([pending, "waiting"])).toBe("waiting");
    committer.endTransaction();
    expect(await pending).toHaveLength(1);
  });
});
