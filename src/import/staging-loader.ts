import type { Connection } from "../database/connection.ts";
import { getErrorMessage, getSqlState } from "../database/errors.ts";
import { json, sql } from "../database/sql.ts";
import { ConfigError } from "../errors.ts";
import type { ImportSource, SourceRow } from "./source-job.ts";
import { type ImportTarget, MissingOptionError } from "./target.ts";

export interface StagingOptions {
  /** The job's name in the source. */
  job: string;
  onUnusable(location: string, reason: string): void;
  onProgress(readCount: number): void;
}

export interface StagingCounts {
  read: number;
  /** The number of skipped jobs, by job name. */
  others: Record<string, number>;
  unusable: number;
  usable: number;
}

interface StagedRow {
  location: string;
  row: unknown;
}

const MAX_OTHER_NAMES = 100;

/** Classifies the rows of a source, and inserts the usable jobs into the target's temporary table. */
export class StagingLoader {
  readonly #counts: StagingCounts = { read: 0, others: Object.create(null), unusable: 0, usable: 0 };
  readonly #connection: Connection;
  readonly #target: ImportTarget;
  readonly #options: StagingOptions;
  #otherNameCount = 0;

  constructor(connection: Connection, target: ImportTarget, options: StagingOptions) {
    this.#connection = connection;
    this.#target = target;
    this.#options = options;
  }

  async load(source: ImportSource): Promise<StagingCounts> {
    for await (const page of source) {
      const stagedRows: StagedRow[] = [];
      for (const sourceRow of page) {
        const row = await this.#convertRow(sourceRow);
        if (row !== undefined) stagedRows.push({ location: sourceRow.location, row });
      }
      await this.#insertRows(stagedRows);
      this.#counts.read += page.length;
      this.#options.onProgress(this.#counts.read);
    }
    return this.#counts;
  }

  async #convertRow({ name, location, parse }: SourceRow): Promise<unknown> {
    if (name !== undefined && name !== this.#options.job) return this.#countSkipped(name);
    try {
      return (await this.#target.toStagedRow(parse())) ?? this.#countSkipped(`${name} for another model`);
    } catch (error) {
      if (error instanceof MissingOptionError) throw new ConfigError(`${location}: ${error.message}`);
      return this.#reportUnusable(location, error);
    }
  }

  /**
   * Only the server can validate a key against its column type. On a data or constraint error (SQLSTATE class 22
   * or 23), the page is bisected to isolate the invalid rows.
   */
  async #insertRows(stagedRows: StagedRow[]): Promise<void> {
    if (stagedRows.length === 0) return;
    const insert = this.#target.buildStageSql(json(stagedRows.map(({ row }) => row)));
    const { error } = await this.#connection.tryBatch([sql`savepoint page`, insert, sql`release page`]);
    if (!error) {
      this.#counts.usable += stagedRows.length;
      return;
    }
    if (!/^2[23]/.test(getSqlState(error) ?? "")) throw error;
    await this.#connection.batch([sql`rollback to page`, sql`release page`]);
    if (stagedRows.length === 1) return this.#reportUnusable((stagedRows[0] as StagedRow).location, error);
    const middle = stagedRows.length >> 1;
    await this.#insertRows(stagedRows.slice(0, middle));
    await this.#insertRows(stagedRows.slice(middle));
  }

  #countSkipped(name: string): undefined {
    const { others } = this.#counts;
    const key = name in others || this.#otherNameCount++ < MAX_OTHER_NAMES ? name : "(further names)";
    others[key] = (others[key] ?? 0) + 1;
  }

  #reportUnusable(location: string, error: unknown): undefined {
    this.#counts.unusable++;
    this.#options.onUnusable(location, getErrorMessage(error));
  }
}
