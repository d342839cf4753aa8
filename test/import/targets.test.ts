import { expect, test } from "vitest";
import { z } from "zod";
import { job } from "../../src/index.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { COLUMN_OPTIONS, createImportFixture } from "./fixture.ts";

const [PAST, SOON, LATER] = ["2020", "2100", "2101"].map((year) => `${year}-01-01T00:00:00.000Z`);
const createBurnJob = (id: unknown, at: unknown = SOON) => ({ name: "burn", args: { id }, at });

describeIfAvailable("postgres", "import into a column", () => {
  test("previews, then fills only null values of rows that match --where, with the latest date", async () => {
    const { database, runImport, getDueDates } = await createImportFixture();
    await database.query(`
      update messages set trashed = false where id = 3; update messages set trashed = null where id = 4;
      update messages set due_at = '${LATER}' where id = 5`);
    const lines = [
      createBurnJob(1),
      createBurnJob("01", LATER),
      createBurnJob(1, PAST),
      createBurnJob(2, PAST),
      createBurnJob(3, PAST),
      createBurnJob(4),
      createBurnJob(5),
      createBurnJob(99),
    ];
    lines.push({ ...createBurnJob(6), name: "mail" });
    const counts = { read: 9, others: { mail: 1 }, duplicates: 2, gone: 1, notMeant: 2 };

    expect(await runImport(lines, COLUMN_OPTIONS)).toMatchObject({
      ...counts,
      alreadySet: 1,
      toWrite: 2,
      dueAtOnce: 1,
      written: null,
    });
    expect(await getDueDates()).toEqual({ 5: LATER });
    expect(await database.query("select from pg_namespace where nspname = 'duesweep'")).toEqual([]);
    expect(await runImport(lines, { ...COLUMN_OPTIONS, apply: true })).toMatchObject({ written: 2 });
    expect(await runImport(lines, { ...COLUMN_OPTIONS, apply: true })).toMatchObject({
      ...counts,
      alreadySet: 3,
      written: 0,
    });
    expect(await getDueDates()).toEqual({ 1: LATER, 2: PAST, 5: LATER });
  });

  test("does not set a date again that was cleared after an import, but sets that of a newer job", async () => {
    const { database, runImport, getDueDates } = await createImportFixture();
    const options = { ...COLUMN_OPTIONS, apply: true };
    await database.query(`update messages set due_at = '${PAST}' where id = 2`);
    await database.query("update messages set trashed = false where id = 4");
    const lines = [1, 2, 3, 4].map((id) => createBurnJob(id, PAST));
    expect(await runImport(lines, options)).toMatchObject({ written: 2 });

    await database.query("update messages set due_at = null, trashed = true");
    expect(await runImport([...lines, createBurnJob(3)], options)).toMatchObject({
      alreadyImported: 2,
      written: 2,
    });
    expect(await getDueDates()).toEqual({ 3: SOON, 4: PAST });
  });

  test("disables the idle-in-transaction timeout only while it reads the source", async () => {
    const { database, runImport } = await createImportFixture();
    const limit = "current_setting('idle_in_transaction_session_timeout')";
    await database.query(`
      create table notes (id int primary key, due_at timestamptz); insert into notes values (1);
      create domain untimed_int as int; alter table notes alter id type untimed_int;
      alter domain untimed_int add check (${limit} = '0') not valid`);
    const options = { ...COLUMN_OPTIONS, column: "notes.due_at", where: `${limit} <> '0'`, apply: true };
    expect(await runImport([createBurnJob(1)], options)).toMatchObject({ problems: [], written: 1 });
  });

  test("reports each unusable line, and writes nothing without skipUnusable", async () => {
    const { runImport, getDueDates } = await createImportFixture();
    const badTimes = [null, "2100-01-01T00:00:00", "2100-02-30T00:00:00Z", 4102444800000, 3600];
    const badKeys = ["x", 1.5, null, "\0", undefined];
    const lines = [
      createBurnJob(1),
      "",
      "{",
      "[]",
      "{}",
      ...badTimes.map((at) => createBurnJob(2, at)),
      ...badKeys.map((id) => createBurnJob(id)),
    ];

    const { problems, written } = await runImport(lines, { ...COLUMN_OPTIONS, apply: true });
    const numbers = problems.map((problem) => Number(/\d+/.exec(problem))).sort((a, b) => a - b);
    expect(numbers).toEqual([3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]);
    expect(problems).toContain('line 11: invalid input syntax for type bigint: "x"');
    expect([written, await getDueDates()]).toEqual([null, {}]);
    await runImport(lines, { ...COLUMN_OPTIONS, apply: true, skipUnusable: true });
    expect(await getDueDates()).toEqual({ 1: SOON });
  });

  test("preserves large integer keys, and supports composite keys and timestamp columns without a time zone", async () => {
    const { database, runImport, getDueDates } = await createImportFixture();
    await database.query(`
      insert into messages values (9007199254740992), (9007199254740993);
      create table "Seats" (room text, seat int, until timestamp, primary key (room, seat));
      insert into "Seats" values ('a', 1), ('a', 2)`);
    await runImport([`{"name":"burn","args":{"id":9007199254740993},"at":"${SOON}"}`], {
      ...COLUMN_OPTIONS,
      apply: true,
    });
    expect(await getDueDates()).toEqual({ "9007199254740993": SOON });

    const seats = { job: "burn", column: '"Seats".until', key: ["1", "0"], where: "true", apply: true };
    await runImport([{ class: "burn", args: [2, "a"], at: SOON }], { ...seats, columnZone: "Asia/Tokyo" });
    expect(await database.query(`select seat, until::text from "Seats" where until is not null`)).toEqual([
      { seat: 2, until: "2100-01-01 09:00:00" },
    ]);
  });

  test("skips a record that is restored while the import waits for its row lock", async () => {
    const { database, runImport, getDueDates } = await createImportFixture();
    await database.query("create table restores (id bigint)");
    const restorer = await database.connect();
    await restorer.query(
      "begin; update messages set due_at = null where id = 1; insert into restores values (1)",
    );
    const where = "not exists (select from restores where id = messages.id)";
    const importPromise = runImport([createBurnJob(1), createBurnJob(2)], {
      ...COLUMN_OPTIONS,
      where,
      apply: true,
    });
    const lockWaitSql =
      "select from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'";
    await waitUntil(async () => (await database.query(lockWaitSql)).length > 0);
    await restorer.query("commit");
    expect(await importPromise).toMatchObject({ written: 1 });
    expect(await getDueDates()).toEqual({ 2: SOON });
  });

  test("rejects options that would update the wrong rows or store the wrong time", async () => {
    const yaml =
      "trash: { schedule: every day, sweep: { table: messages, due: seen_at, after: 1 day }, action: delete }";
    const { database, runImport } = await createImportFixture({ yaml });
    await database.query("alter table messages add seen_at timestamptz, add day date");
    const invalidOptionsByMessage = {
      "closes nothing": { where: "false) or (true" },
      "must have the type boolean": { where: "id" },
      'the sweep "trash" adds an offset': { column: "messages.seen_at" },
      '"day" is date': { column: "messages.day" },
      "one --key for each": { key: ["a", "b"] },
      "no unique index": { keyColumn: ["trashed"] },
    };
    for (const [message, overrides] of Object.entries(invalidOptionsByMessage)) {
      await expect(runImport([createBurnJob(1)], { ...COLUMN_OPTIONS, ...overrides })).rejects.toThrow(
        message,
      );
    }
  });
});

describeIfAvailable("postgres", "import into the queue", () => {
  test("reports a job without a concurrency key as an unusable line", async () => {
    const remind = job("remind", (_: { id: string }) => {}, {
      concurrency: { limit: 1, key: ({ id }) => id },
    });
    const { runImport } = await createImportFixture({ jobs: [remind] });
    const report = await runImport([createBurnJob("a"), createBurnJob(undefined)], {
      job: "burn",
      enqueue: "remind",
    });
    expect(report).toMatchObject({ toWrite: 1, problems: [expect.stringMatching(/^line 2: /)] });
  });

  test("enqueues each job with its run time and only once, even after it has run", async () => {
    const receivedArgs: unknown[] = [];
    const remind = job("remind", (args) => receivedArgs.push(args), {
      schema: z.object({ id: z.number() }),
      queue: "mail",
      concurrency: { limit: 1, key: ({ id }) => String(id) },
    });
    const { app, database, runImport } = await createImportFixture({ jobs: [remind] });
    const createLine = (jid: string, id: unknown, at: unknown) => ({
      class: "Remind",
      jid,
      args: [{ id }],
      at,
    });
    const lines = [
      createLine("a", 1, PAST),
      createLine("b", 1, PAST),
      createLine("c", 2, PAST),
      createLine("c", 2, SOON),
      createLine("d", "x", SOON),
    ];
    const options = { job: "Remind", enqueue: "remind", args: "0", skipUnusable: true };

    expect(await runImport(lines, options)).toMatchObject({
      duplicates: 1,
      toWrite: 3,
      dueAtOnce: 2,
      problems: [expect.stringMatching(/^line 5: .*args\.id/)],
    });
    expect(await database.query("select from pg_namespace where nspname = 'duesweep'")).toEqual([]);
    await app.migrate();
    const reports = await Promise.all([1, 2].map(() => runImport(lines, { ...options, apply: true })));
    expect(reports.map(({ written }) => written).sort()).toEqual([0, 3]);
    await app.run();
    await database.query("delete from duesweep.finished_jobs");
    expect(await runImport(lines, { ...options, apply: true })).toMatchObject({
      alreadyImported: 3,
      written: 0,
    });

    expect(receivedArgs).toEqual([{ id: 1 }, { id: 1 }]);
    expect(await database.query("select queue, state, args, run_at from duesweep.jobs")).toEqual([
      { queue: "mail", state: "scheduled", args: { id: 2 }, run_at: new Date(SOON) },
    ]);
  });
});
