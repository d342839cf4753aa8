// Whether a worker can run a job, in TypeScript and in SQL.

import { type Sql, sql, textArray } from "../database/sql.ts";
import { isRoutedByJobName } from "./lanes.ts";

export interface WorkerCapabilities {
  /** The names of the jobs that it has handlers for. */
  readonly jobNames: readonly string[];
  /** The lanes in which it runs every job, whatever the name. */
  readonly lanes: ReadonlySet<string>;
}

export function canRunJob({ jobNames, lanes }: WorkerCapabilities, lane: string, jobName: string): boolean {
  return isRoutedByJobName(lane) ? jobNames.includes(jobName) : lanes.has(lane);
}

/**
 * `canRunJob` for the row in scope. `ownsLane` says whether its lane is one of `lanes`. The name also matches in
 * a lane that the worker does not serve, so callers filter the lanes.
 */
export function buildCanRunCondition(capabilities: WorkerCapabilities, ownsLane: Sql): Sql {
  return sql`(${ownsLane} or ${buildKnownNameCondition(capabilities)})`;
}

export function buildKnownNameCondition({ jobNames }: WorkerCapabilities): Sql {
  return sql`name = any(${textArray(jobNames)})`;
}

export function buildOwnsLaneCondition({ lanes }: WorkerCapabilities, lane: Sql): Sql {
  return sql`${lane} = any(${textArray([...lanes])})`;
}

/** Names, `prefix*` or `*`: a list in order of precedence, or a weight for each. */
export type QueueSelection = readonly string[] | Readonly<Record<string, number>>;

/** The queues that a worker serves. */
export class QueueSelector {
  readonly patterns: readonly string[];
  /** Undefined if `patterns` is an order of precedence. */
  readonly weights: Readonly<Record<string, number>> | undefined;

  constructor(selection: QueueSelection) {
    this.weights = Array.isArray(selection) ? undefined : (selection as Record<string, number>);
    this.patterns = this.weights ? Object.keys(this.weights) : (selection as string[]);
  }

  /** A smaller rank is served first. -1 for a queue that is not served. Weighted queues all have rank 0. */
  getRank(queueName: string): number {
    const index = this.patterns.findIndex((pattern) => matchesPattern(pattern, queueName));
    return this.weights ? Math.min(index, 0) : index;
  }

  servesQueue(queueName: string): boolean {
    return this.getRank(queueName) >= 0;
  }

  /** The weight of the queue's own name, or else of the longest pattern that matches it. */
  getWeight(queueName: string): number {
    if (!this.weights) return 1;
    const matches = this.patterns.filter((pattern) => matchesPattern(pattern, queueName));
    const pattern = matches.includes(queueName) ? queueName : matches.sort((a, b) => b.length - a.length)[0];
    return this.weights[pattern as string] ?? 1;
  }

  buildCondition(queue: Sql): Sql {
    const likes = this.patterns.map((pattern) => pattern.replace(/[\\%_]/g, "\\$&").replace(/\*$/, "%"));
    return sql`${queue} like any(${textArray(likes)})`;
  }
}

function matchesPattern(pattern: string, queueName: string): boolean {
  return pattern.endsWith("*") ? queueName.startsWith(pattern.slice(0, -1)) : queueName === pattern;
}
