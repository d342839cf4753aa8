// The steps of docs/scaling-out.md. Each case drains the same backlogs, on a different topology.
import { join } from "node:path";
import type pg from "pg";
import type { Duesweep } from "../../../dist/index.js";
import { installCitus, isCitusInstalled, startCitusCluster } from "../../../test/support/citus-cluster.ts";
import { connectClient, queryOnce } from "../../../test/support/query.ts";
import { writeTemporaryFile } from "../../fixture/app.ts";
import { startWorkerProcess } from "../../fixture/build.ts";
import { measureRate, waitForSqlCondition } from "../../fixture/measurement.ts";
import type { CaseContext, Measurement, Suite } from "../../suite.ts";
import { createScalingApp, HANDLER_DELAY_MS } from "./worker.ts";

interface Deployment {
  /** One app runs on each. */
  databaseUrls: string[];
  workersPerApp?: number;
  /** Whether each tenant has a schema. Otherwise all tenants share one table. */
  usesSchemas?: boolean;
  isDistributed?: boolean;
}

interface RunningApp {
  app: Duesweep;
  client: pg.Client;
}

const TENANT_COUNT = 100;

/** Each is an entry, which takes the records whose `workload` is its name. */
const WORKLOADS = [
  {
    name: "slow",
    label: `a handler that waits ${HANDLER_DELAY_MS} ms`,
    work: "job: purgeAfterDelay",
    recordCount: 2000,
  },
  { name: "handler", label: "a handler that deletes its record", work: "job: purge", recordCount: 15_000 },
  { name: "action", label: "action: delete", work: "action: delete", recordCount: 150_000 },
];

function listTables({ usesSchemas }: Deployment): string[] {
  return usesSchemas
    ? Array.from({ length: TENANT_COUNT }, (_, index) => `tenant_${index}.records`)
    : ["records"];
}

async function startApp(
  context: CaseContext,
  deployment: Deployment,
  database: string,
  cleanup: AsyncDisposableStack,
): Promise<RunningApp> {
  const { usesSchemas, isDistributed, workersPerApp = 1 } = deployment;
  const client = cleanup.adopt(await connectClient(database), (opened) => opened.end());
  for (const table of listTables(deployment)) {
    await client.query(`
      ${usesSchemas ? `create schema ${table.split(".")[0]};` : ""}
      create table ${table} (tenant integer, id integer, due_at timestamptz, workload text, primary key (tenant, id));
      create index on ${table} (due_at, tenant, id) where due_at is not null`);
  }
  if (isDistributed) await client.query("select create_distributed_table('records', 'tenant')");

  const ruleYaml = `table: records, due: due_at${usesSchemas ? ', schemas: "tenant_*"' : ""}`;
  const entries = WORKLOADS.map(
    ({ name, work }) =>
      `${name}: { schedule: "0 0 1 1 *", sweep: { ${ruleYaml}, where: workload = '${name}' }, ${work} }\n`,
  );
  const recurring = await writeTemporaryFile(context, "recurring.yml", entries);
  const settings = {
    database,
    recurring,
    ...(context.queueDatabaseUrl && { queueDatabase: context.queueDatabaseUrl }),
  };
  const args = [join(import.meta.dirname, "worker.ts"), JSON.stringify(settings)];
  for (let index = 0; index < workersPerApp; index++)
    cleanup.adopt(await startWorkerProcess(context.buildDirectory, args), (worker) => worker.stop());
  // A new sweep starts a pass, which must not overlap with the loading of records.
  await waitForSqlCondition(client, `count(distinct sweep) = ${WORKLOADS.length} from duesweep.passes`);
  return { client, app: cleanup.adopt(createScalingApp(settings), (app) => app.stop()) };
}

/** Times each workload from its trigger until its last record is deleted. The tenants' due times interleave. */
async function* measureDeployment(context: CaseContext, deployment: Deployment): AsyncGenerator<Measurement> {
  await using cleanup = new AsyncDisposableStack();
  const apps: RunningApp[] = [];
  for (const url of deployment.databaseUrls) apps.push(await startApp(context, deployment, url, cleanup));
  const tables = listTables(deployment);

  for (const { name, label, recordCount } of WORKLOADS) {
    const tableCount = tables.length * apps.length;
    const rowsPerTable = context.scaleCount(recordCount / tableCount);
    for (const { client } of apps) {
      for (const table of tables) {
        await client.query(`
          insert into ${table} select id % ${TENANT_COUNT}, id, now() - id * interval '1 second', '${name}'
          from generate_series(1, ${rowsPerTable}) id`);
        await client.query(`vacuum (analyze) ${table}`);
      }
    }
    const startedAt = performance.now();
    await Promise.all(
      apps.map(async ({ app, client }) => {
        await app.trigger(name);
        // The newest record is deleted last, so this reads one index entry while the sweep runs.
        for (const table of tables) await waitForSqlCondition(client, `max(due_at) is null from ${table}`);
      }),
    );
    yield { label, ...measureRate(rowsPerTable * tableCount, startedAt) };
  }
}

async function* measureTwoApps(context: CaseContext): AsyncGenerator<Measurement> {
  await queryOnce(
    context.databaseUrl,
    "drop database if exists second with (force)",
    "create database second",
  );
  const databaseUrls = [context.databaseUrl, new URL("second", context.databaseUrl).href];
  yield* measureDeployment(context, { databaseUrls });
}

async function* measureCitus(context: CaseContext): AsyncGenerator<Measurement> {
  const cluster = await startCitusCluster({ shared_buffers: "512MB", max_wal_size: "4GB" });
  try {
    await installCitus(cluster.nodeUrls);
    yield* measureDeployment(context, { databaseUrls: [cluster.coordinator.url], isDistributed: true });
  } finally {
    await cluster.stop();
  }
}

function createMeasure(
  deployment: Omit<Deployment, "databaseUrls">,
): (context: CaseContext) => AsyncGenerator<Measurement> {
  return (context) => measureDeployment(context, { ...deployment, databaseUrls: [context.databaseUrl] });
}

export default {
  timeoutMs: 10 * 60_000,
  createCases: () => [
    { name: "one-worker", title: "one worker process", measure: createMeasure({}) },
    { name: "two-workers", title: "two worker processes", measure: createMeasure({ workersPerApp: 2 }) },
    {
      name: "queue-database",
      title: "a separate queue database",
      topology: "queue-database",
      measure: createMeasure({}),
    },
    {
      name: "tenant-schemas",
      title: `${TENANT_COUNT} schemas`,
      measure: createMeasure({ usesSchemas: true }),
    },
    { name: "two-apps", title: "two apps, each with a database", measure: measureTwoApps },
    ...(isCitusInstalled()
      ? [{ name: "citus", title: "Citus, with two worker nodes", measure: measureCitus }]
      : []),
  ],
} satisfies Suite;
