import { setTimeout as sleep } from "node:timers/promises";
import { LOOPBACK } from "../test/support/loopback.ts";
import { waitUntil } from "../test/support/wait-until.ts";
import { type Environment, readSql } from "./environment.ts";
import {
  ARCHIVE_PERIOD_SECONDS,
  MAX_CONCURRENCY,
  MAX_PROBE_LATENCY_MS,
  MAX_STARTS_PER_SECOND,
  MEMBERS_PER_TEAM,
  SHARDED_PERIOD_SECONDS,
} from "./workload.ts";

export interface InvariantResult {
  name: string;
  violations: number;
  examples: unknown[];
}

const MAX_STALL_MS = 60_000;
const MIN_POLL_INTERVAL_MS = 2000;
/** The interval as a multiple of one count's duration. In a large run, frequent counts would take the workers' CPU. */
const POLL_INTERVAL_FACTOR = 10;
/** On Citus, the erasures that force races compete for the CPU with two more servers. */
const RACE_TIMEOUT_MS = { plain: 60_000, citus: 240_000 };
const MAX_EXAMPLE_COUNT = 3;

/** Reads the audit tables, once faults and writes have stopped. The queries are in sql/invariants.sql. */
export class InvariantChecker {
  readonly #environment: Environment;

  constructor(environment: Environment) {
    this.#environment = environment;
  }

  /** A short schedule may end before the forced races. After a timeout, `race_never_occurred` lists the rest. */
  async waitForRaces(): Promise<void> {
    const hasAllRaces = async (): Promise<boolean> =>
      (await this.#query("select from audit.missing_races")).length === 0;
    const timeout = RACE_TIMEOUT_MS[this.#environment.isCitus ? "citus" : "plain"];
    // Each poll starts a backend.
    await waitUntil(hasAllRaces, { timeout, interval: 1000 }).catch(() => {});
  }

  /** Creates the views in the app's database, which reads the queue's audit tables through postgres_fdw. */
  async createViews(): Promise<void> {
    const { app, queue, isCitus } = this.#environment;
    await app.query(
      `create extension postgres_fdw;
       create server queue foreign data wrapper postgres_fdw
         options (host '${LOOPBACK}', port '${queue.port}', dbname 'app', fetch_size '10000');
       create user mapping for postgres server queue;
       create schema queue;
       import foreign schema queue_audit from server queue into queue;
       create table audit.parameters as
         select now() as faults_ended_at, ${MAX_CONCURRENCY} as max_concurrency, ${MAX_STARTS_PER_SECOND} as max_starts_per_second,
           interval '${ARCHIVE_PERIOD_SECONDS} seconds' as archive_period, interval '${MAX_PROBE_LATENCY_MS} ms' as max_probe_latency,
           interval '${SHARDED_PERIOD_SECONDS} seconds' as sharded_period, ${MEMBERS_PER_TEAM} as members_per_team`,
      await readSql("invariants"),
      ...(isCitus ? [await readSql("sharded-invariants")] : []),
      "analyze",
    );
  }

  /** Waits a bounded time for the outstanding records and jobs. Any that remain are reported as violations. */
  async waitForRecovery(
    itemTimeoutMs: number,
    onProgress: (outstanding: number) => void,
  ): Promise<{ timeoutMs: number; durationMs: number }> {
    const startedAt = performance.now();
    let minOutstanding = await this.#countOutstanding();
    const timeoutMs = MAX_STALL_MS + minOutstanding * itemTimeoutMs;
    let lastProgressAt = startedAt;
    const pollIntervalMs = Math.max(
      MIN_POLL_INTERVAL_MS,
      (performance.now() - startedAt) * POLL_INTERVAL_FACTOR,
    );
    onProgress(minOutstanding);
    while (
      minOutstanding > 0 &&
      performance.now() < Math.min(startedAt + timeoutMs, lastProgressAt + MAX_STALL_MS)
    ) {
      await sleep(pollIntervalMs);
      const outstanding = await this.#countOutstanding();
      if (outstanding >= minOutstanding) continue;
      minOutstanding = outstanding;
      lastProgressAt = performance.now();
      onProgress(minOutstanding);
    }
    return { timeoutMs, durationMs: performance.now() - startedAt };
  }

  async checkInvariants(): Promise<InvariantResult[]> {
    const views = await this.#query(
      "select viewname from pg_views where schemaname = 'violation' order by 1",
    );
    const results: InvariantResult[] = [];
    for (const { viewname: name } of views) {
      const rows = await this.#query(
        `select count(*) over () as total, to_json(example_row) as example from violation.${name} example_row limit ${MAX_EXAMPLE_COUNT}`,
      );
      results.push({
        name: String(name),
        violations: Number(rows[0]?.total ?? 0),
        examples: rows.map((row) => row.example),
      });
    }
    return results;
  }

  /** Counts what the run exercised, because an idle run would satisfy every invariant. */
  async getMetrics(): Promise<Record<string, unknown>> {
    const [metrics] = await this.#query("select * from audit.metrics");
    const [shardedMetrics] = this.#environment.isCitus
      ? await this.#query("select * from audit.sharded_metrics")
      : [];
    return { ...metrics, ...shardedMetrics };
  }

  /** Lists transactions older than 5 seconds, because a stall is usually a lock wait. */
  async listOpenTransactions(): Promise<unknown[]> {
    const selectOpenTransactions = `
      select pid, state, wait_event, (now() - xact_start)::text as age, left(query, 200) as query
      from pg_stat_activity where usename = 'app' and xact_start < now() - interval '5 seconds'`;
    return (
      await Promise.all(this.#environment.servers.map((server) => server.query(selectOpenTransactions)))
    ).flat();
  }

  async #countOutstanding(): Promise<number> {
    const [row] = await this.#query(`
      select (select count(*) from violation.due_and_unprocessed) + (select count(*) from violation.job_lost)
        + (select count(*) from violation.job_stuck) + (select count(*) from violation.approved_and_not_deleted)
        + (select count(*) from violation.erasure_unfinished) as outstanding`);
    const [sharded] = this.#environment.isCitus
      ? await this.#query("select count(*) from violation.sharded_due_and_unprocessed")
      : [];
    return Number(row?.outstanding) + Number(sharded?.count ?? 0);
  }

  // A foreign table has no statistics, and a nested loop would fetch it once for each row.
  #query(statement: string): Promise<Record<string, unknown>[]> {
    return this.#environment.app.query(
      "set enable_nestloop = off; set jit = off; set work_mem = '128MB'",
      statement,
    );
  }
}
