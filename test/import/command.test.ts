import { expect, test } from "vitest";
import { createNotesProject } from "../cli/project.ts";
import { describeIfAvailable } from "../support/requirements.ts";

describeIfAvailable("postgres", "duesweep import", () => {
  test("requires --where, previews standard input, and reports an unusable line", async () => {
    const { database, run, spawn } = await createNotesProject();
    await database.query("alter table notes add due_at timestamptz");
    const flags = ["import", "-", "--job", "Burn", "--column", "notes.due_at", "--key", "0"];
    expect(await run(...flags)).toMatchObject({
      code: 2,
      stderr: expect.stringContaining("requires --where"),
    });

    const preview = spawn(...flags, "--where", "trashed_at is not null");
    preview.child.stdin.end(
      [1, 3, "x"].map((id) => JSON.stringify({ class: "Burn", args: [id], at: 1.7e9 })).join("\n"),
    );
    const { code, stdout, stderr } = await preview.exited;
    expect([code, stderr]).toEqual([1, 'line 3: invalid input syntax for type integer: "x"\n']);
    expect(stdout).toMatch(
      /1 +--where is not met\n.*\n.*\n +1 +to fill\n +1 +of those, due at once\n\nThis was a preview/,
    );
    expect(await database.query("select from notes where due_at is not null")).toEqual([]);
  });
});
