import { readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import type pg from "pg";
import type { Duesweep } from "../../../dist/index.js";
import type { RunningProcess } from "../../../test/support/process.ts";
import { connectClient, queryOnce } from "../../../test/support/query.ts";
import { startWorkerProcess, stopWorkerProcess } from "../../fixture/build.ts";
import {
  convertKibibytesToMegabytes,
  countRows,
  queryNumber,
  waitForSqlCondition,
} from "../../fixture/measurement.ts";
import type { CaseContext, Measurement } from "../../suite.ts";
import { createSweepApp } from "./worker.js";

/** An entry named `sweep` on `records`, which runs only at start-up and when triggered. */
export function buildSweepYaml(actionYaml: string, ruleYaml = ""): string {
  return `sweep: { schedule: "0 0 1 1 *", sweep: { table: records, due: due_at, ${ruleYaml} }, ${actionYaml} }`;
}

/** Controls a worker process that sweeps the table `records`. `app` only enqueues and triggers. */
export class SweepDriver {
  readonly context: CaseContext;
  readonly app: Duesweep;
  /** A single connection, so that `#resetSchema` can wait for all others to close. */
  readonly client: pg.Client;
  readonly #recurringPath: string;
  #worker: RunningProcess | undefined;

  static async open(context: CaseContext): Promise<SweepDriver> {
    await queryOnce(context.databaseUrl, "create table latencies (milliseconds float8)");
    return new SweepDriver(context, await connectClient(context.databaseUrl));
  }

  private constructor(context: CaseContext, client: pg.Client) {
    this.context = context;
    this.client = client;
    this.#recurringPath = join(context.temporaryDirectory, "recurring.yml");
    this.app = createSweepApp(context.databaseUrl, this.#recurringPath);
  }

  get workerPid(): number {
    return this.#worker?.pid as number;
  }

  /** `columnsSql` computes `due_at`, `tenant` and `body` from `id`. */
  async createRecords(rowCount: number, columnsSql: string, indexColumns = "(due_at, id)"): Promise<void> {
    await queryOnce(
      this.context.databaseUrl,
      "set maintenance_work_mem = '512MB'",
      "drop table if exists records",
      `create table records (id, due_at, tenant, body) as select id, ${columnsSql} from generate_series(1, ${rowCount}) id`,
      "alter table records add primary key (id)",
      `create index on records ${indexColumns} where due_at is not null`,
      "vacuum (freeze, analyze) records",
      "checkpoint",
    );
  }

  async startWorker(yaml: string): Promise<void> {
    await writeFile(this.#recurringPath, yaml);
    const args = [join(import.meta.dirname, "worker.js"), this.context.databaseUrl, this.#recurringPath];
    this.#worker = await startWorkerProcess(this.context.buildDirectory, args);
  }

  stopWorker(): Promise<void> {
    return stopWorkerProcess(this.#worker as RunningProcess);
  }

  /** The worker's peak resident set size so far. Requires Linux. */
  async readPeakMemoryMb(): Promise<number> {
    const status = await readFile(`/proc/${this.workerPid}/status`, "utf8");
    return convertKibibytesToMegabytes(Number(/VmHWM:\s*(\d+)/.exec(status)?.[1]));
  }

  /** Triggers a pass of the entry `sweep`, and returns its duration in milliseconds. */
  async runPass(): Promise<number> {
    await waitForSqlCondition(
      this.client,
      "not exists (select from duesweep.live_jobs where stage = 'ready' and lane = 'run:sweep')",
    );
    const passCount = await countRows(this.client, "duesweep.passes");
    await this.app.trigger("sweep");
    await waitForSqlCondition(this.client, `count(*) > ${passCount} from duesweep.passes`);
    return this.waitForLastPass();
  }

  /** Waits until any pass has finished, and returns the duration of the latest in milliseconds. */
  async waitForLastPass(): Promise<number> {
    await waitForSqlCondition(this.client, "exists (select from duesweep.passes)");
    return queryNumber(
      this.client,
      "select date_part('epoch', ended_at - started_at) * 1000 from duesweep.passes order by ended_at desc limit 1",
    );
  }

  /** Runs consecutive passes, and returns their durations and their I/O statistics on `records`. */
  async profilePasses(
    yaml: string,
    passCount: number,
  ): Promise<{ durationsMs: number[]; blocksPerPass: Measurement; sequentialScans: Measurement }> {
    await this.client.query("select pg_stat_force_next_flush()");
    await this.#resetSchema();
    await this.client.query("select pg_stat_reset()");
    await this.startWorker(yaml);
    const durationsMs = [await this.waitForLastPass()];
    while (durationsMs.length < passCount) durationsMs.push(await this.runPass());
    await this.stopWorker();
    await this.#resetSchema();
    const blockCount = await queryNumber(
      this.client,
      `select heap_blks_read + heap_blks_hit + idx_blks_read + idx_blks_hit
       from pg_statio_user_tables where relname = 'records'`,
    );
    const scanCount = await queryNumber(
      this.client,
      "select seq_scan from pg_stat_user_tables where relname = 'records'",
    );
    return {
      durationsMs,
      blocksPerPass: { label: "blocks read per pass", value: blockCount / passCount, unit: "" },
      sequentialScans: { label: "sequential scans", value: scanCount, unit: "", maxValue: 0 },
    };
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.#worker?.stop();
    await this.app.stop();
    await this.client.end();
  }

  /** Waits for all other connections to close, because a backend flushes its statistics when it exits. */
  async #resetSchema(): Promise<void> {
    await this.app.stop();
    await waitForSqlCondition(
      this.client,
      "count(*) = 1 from pg_stat_activity where datname = current_database() and backend_type = 'client backend'",
    );
    await this.client.query("drop schema if exists duesweep cascade");
  }
}
