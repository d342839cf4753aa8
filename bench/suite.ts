import type pg from "pg";

export const PEER_NAMES = [
  "graphile-worker",
  "pg-boss",
  "bullmq-postgres",
  "bullmq-redis",
  "plain-sql",
  "no-queue",
] as const;
export type PeerName = (typeof PEER_NAMES)[number];

/** The command-line options that determine what a case does. `scale` multiplies the others. */
export interface WorkloadOptions {
  scale: number;
  seconds?: number;
  waitingJobs: number[];
  staleStatistics: boolean;
  liveJobs: number;
  finishedJobs: number;
  tableRows: number;
  entries: number;
  samples: number;
}

/** The serializable description of the resources that one run of a case has to itself. */
export interface CaseEnvironment {
  adapterName: "duesweep" | PeerName;
  /** The checkout whose dist/ is measured. */
  buildDirectory: string;
  temporaryDirectory: string;
  /** For the app. It leads through the proxy or PgBouncer if the topology has one. */
  databaseUrl: string;
  directDatabaseUrl: string;
  queueDatabaseUrl?: string;
  redisPort?: number;
}

export interface CaseContext extends CaseEnvironment {
  options: WorkloadOptions;
  /** Direct connections, for loading data and for checks. The pools connect on first use. */
  pool: pg.Pool;
  queuePool: pg.Pool;
  /** Multiplies a count by `options.scale`. The result is at least 1. */
  scaleCount(count: number): number;
}

export interface Measurement {
  /** Distinguishes the measurements of one case. It must be the same in every round. */
  label?: string;
  /** `NaN` reports a failure. */
  value: number;
  unit: "per second" | "ms" | "s" | "MB" | "% of a core" | "";
  /** The command fails if `value` exceeds this in any round of the current build. */
  maxValue?: number;
  note?: string;
}

export interface PeerComparison {
  /** duesweep's median over the best competitor's: a minimum for a rate, a maximum for a duration. */
  targetRatio?: number;
  competitors: PeerName[];
  /** Reported, but excluded from the ratio. */
  references: PeerName[];
}

/** A deviation from the default, which is a direct connection to one database on a tuned server. */
export type Topology = "network-delay" | "pgbouncer" | "queue-database" | "stock-settings";

export interface BenchmarkCase {
  /** Selects the case in `--cases` and `--rounds`. Variants of a case share a name. */
  name: string;
  title: string;
  comparison?: PeerComparison;
  topology?: Topology;
  /** Throws unless the database shows that the work was done. */
  measure(context: CaseContext): Promise<Measurement[]> | AsyncIterable<Measurement>;
}

export interface Suite {
  /** Default: 1. */
  defaultRoundCount?: number;
  /** Limits one run of one case in a child process. */
  timeoutMs: number;
  /** Starts a cluster for each run, not one for the suite. The `stock-settings` topology requires it. */
  usesClusterPerRun?: boolean;
  /** Runs the cases in the main process, with a warm JIT, unless `--baseline` or `--profile` is given. */
  runsInMainProcess?: boolean;
  /** The statements that fill the template database of a case. Cases with equal statements share it. */
  getTemplateSql?(caseName: string, options: WorkloadOptions): string[];
  createCases(options: WorkloadOptions): BenchmarkCase[];
}

export function scaleCount(count: number, scale: number): number {
  return Math.max(Math.round(count * scale), 1);
}
