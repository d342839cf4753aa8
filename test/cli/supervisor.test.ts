import { hostname } from "node:os";
import { expect, test } from "vitest";
import { describeIfAvailable } from "../support/requirements.ts";
import { waitUntil } from "../support/wait-until.ts";
import { createNotesProject, createProject, EMPTY_TRASH_YAML } from "./project.ts";

const QUEUE_YAML = `
dispatchers: [{ batch_size: 500 }]
workers:
  - { queues: [default], threads: 2, polling_interval: 0.1 }
  - { queues: "\${HOSTNAME}" }
`;

async function startSupervisor(...flags: string[]) {
  const project = await createNotesProject({ "config/queue.yml": QUEUE_YAML });
  const supervisor = project.spawn("start", ...flags);
  await supervisor.waitForLine("Started");
  const listProcesses = () =>
    project.database.query(
      "select pid, declaration from duesweep.processes order by declaration ->> 'scheduler' desc, id",
    );
  return { ...project, supervisor, processes: listProcesses };
}

describeIfAvailable("postgres", "the supervisor", () => {
  test("starts what queue.yml lists, forwards a reload, restarts a killed child, and stops all children", async () => {
    const { supervisor, processes: listProcesses, ...project } = await startSupervisor("--metrics", "0");
    const { url } = JSON.parse(await supervisor.waitForLine("/metrics"));
    const getHealthStatus = async () => (await fetch(`${url}/health`)).status;
    const [first, second] = await listProcesses();
    expect(first?.declaration).toMatchObject({ scheduler: true, concurrency: 2, queues: ["default"] });
    expect(second?.declaration).toMatchObject({
      scheduler: false,
      queues: [process.env.HOSTNAME ?? hostname()],
    });
    expect(await getHealthStatus()).toBe(200);

    await project.write("config/recurring.yml", EMPTY_TRASH_YAML.replace("30 days", "7 days"));
    supervisor.signal("SIGHUP");
    await expect.poll(project.listNoteIds).toEqual([3]);

    process.kill(second?.pid, "SIGKILL");
    await supervisor.waitForLine(/will be replaced.*SIGKILL/);
    expect(await getHealthStatus()).toBe(503);
    await waitUntil(async () => (await getHealthStatus()) === 200);
    expect((await listProcesses()).at(-1)).toMatchObject({
      declaration: { queues: second?.declaration.queues },
    });

    supervisor.signal("SIGTERM");
    expect((await supervisor.exited).code).toBe(0);
    expect((await listProcesses()).filter(({ pid }) => pid !== second?.pid)).toEqual([]);
  });

  test("leaves no orphans when it is killed", async () => {
    const { supervisor, processes: listProcesses } = await startSupervisor();
    expect(await listProcesses()).toHaveLength(2);

    supervisor.signal("SIGKILL");
    // The children inherit its stdout, so this resolves only after they have exited too.
    await supervisor.exited;
    expect(await listProcesses()).toEqual([]);
  });
});

test("rejects several processes on an embedded database", async () => {
  const project = await createProject({
    "config/duesweep.mjs": `import { createDuesweep, embedded } from "duesweep";
      export default createDuesweep({ database: embedded(), recurring: false });`,
  });
  expect(await project.run("start", "--processes", "2")).toMatchObject({
    code: 2,
    stderr: expect.stringContaining("serves one process"),
  });
});
