import type { Duration } from "../schedule/duration.ts";
import type { Rate } from "../schedule/rate.ts";
import type { Schedule } from "../schedule/schedule.ts";
import type { KeyPath } from "./yaml/node.ts";

/** One validated entry of recurring.yml. */
export interface RecurringEntry {
  name: string;
  /** The entry's location, as `file:line`. */
  source: string;
  description?: string;
  /** The entry's former name, or `false` for an entry that takes over no state. */
  renamedFrom?: string | false;
  schedule: Schedule;
  work: EntryAction;
  sweep?: SweepConfig;
  /** The retention of the audit entries that this sweep writes. Undefined writes none. */
  auditFor?: Duration;
  args?: unknown;
  /** The paths, from the entry, of the values in `args` that contain an environment variable. */
  interpolatedArgPaths?: KeyPath[];
  queue?: string;
  priority?: number;
  timeZone: string;
  concurrency?: number;
  catchUp: boolean;
}

export type EntryAction =
  | { kind: "job"; name: string }
  | DeleteAction
  | { kind: "set"; values: Record<string, SetValue>; enqueue?: Record<string, RowJobConfig> }
  /** Solid Queue's default entry for clearing finished jobs. */
  | { kind: "pruneHistory" };

/** Table and column names are as written in recurring.yml. A plain `action: delete` has only `kind`. */
export interface DeleteAction {
  kind: "delete";
  /** The tables whose restricting foreign keys are followed. `true` follows only the declared keys. */
  cascade?: true | string[];
  /** Foreign key columns, as `table.column`. */
  nullify?: string[];
  /** A column or SQL condition for each table. */
  protect?: Record<string, string>;
  /** By table. */
  enqueue?: Record<string, RowJobConfig>;
  archiveFor?: Duration;
}

/** The job that `enqueue` adds for each row. Its arguments are an object of `columns`. */
export interface RowJobConfig {
  job: string;
  columns: string[];
}

export type SetValue = string | number | boolean | null | { sql: string };

/** In a `pattern`, `*` matches any text and `?` one character. */
export type SchemaSource = { kind: "pattern"; pattern: string } | { kind: "sql"; sql: string };

export interface SweepConfig {
  /** The schemas that each have `table`. Undefined for a single table. */
  schemas?: SchemaSource;
  table: string;
  key?: string[];
  due?: string;
  offset?: { direction: "after" | "before"; period: DurationSource };
  where?: string;
  /** Undefined means no expiry. */
  until?: { kind: "fixed"; period: Duration } | { kind: "sql"; sql: string };
  repeat?: "once" | "every_pass";
  /** Under `repeat: once`, the column or SQL that replaces the due value for deduplication. */
  oncePer?: string;
  limit?: number;
  per?: { key: string; limit: number };
  rate?: Rate;
  backlog: number;
  /** In milliseconds. Undefined means the default. */
  maxReplicationLag?: number | "never";
  holdAbove?: { count: number } | { percent: number };
  /** Which edits of the rule are held for approval. Undefined means `auto`. */
  onRuleChange?: "auto" | "hold" | "apply";
  columnZone?: string;
}

export type DurationSource =
  | { kind: "fixed"; period: Duration }
  | { kind: "sql"; sql: string }
  | { kind: "tenant"; from: string; via: string; period: string };
