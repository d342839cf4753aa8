import type { Database } from "../../database/database.ts";
import { scopeDatabase } from "../../database/schema-scope.ts";
import { NOW, sql } from "../../database/sql.ts";
import { ConfigError } from "../../errors.ts";
import { type BrokenSweep, compileSweep, defineSweep, type SweepDefinition } from "../compiled-sweep.ts";
import { CompiledSweepCache } from "../compiled-sweep-cache.ts";
import { buildFirstRowsSql } from "../inspection/counts.ts";
import { createScanSession, isLockTimeout } from "../locks/lock-timeout.ts";
import type { SweepJob } from "../record-job.ts";
import { CatalogMismatchError } from "../rule/catalog-mismatch.ts";
import type { SweepEntry } from "../rule/rule.ts";
import { discoverSchemas, type TenantSchema } from "./discovery.ts";
import { recordSchemaNames } from "./schema-names.ts";
import { SchemaReader, type SchemaResult } from "./schema-reader.ts";

/** A sweep's rule in one schema. */
export interface SchemaSweep {
  database: Database;
  sweepCache: CompiledSweepCache;
}

const MAX_CACHED_SCHEMA_COUNT = 500;
const MIN_DISCOVERY_TTL_MS = 1000;
/** Record jobs spend at most this share of the time on discovery. */
const MAX_DISCOVERY_DUTY_CYCLE = 1 / 20;
const MAX_VALIDATED_SHAPE_COUNT = 10;

const instances = new WeakMap<CompiledSweepCache, SchemaSweeps>();

/**
 * Returns an entry with `schemas` uncompiled, since it is compiled for each schema. Throws an error that no migration
 * of a schema would repair, such as a syntax error.
 */
export async function validateSchemaSweep(
  database: Database,
  entry: SweepEntry,
  job: SweepJob | undefined,
): Promise<BrokenSweep> {
  const isTemporary = (error: unknown): boolean =>
    error instanceof CatalogMismatchError || isLockTimeout(error);
  const uncompiledSweep = { ...defineSweep(entry, job), error: undefined };
  const schemas = await discoverSchemas(database, createScanSession(database.longRunningPool), entry).catch(
    (error: unknown) => {
      if (isTemporary(error)) return [];
      throw error;
    },
  );
  const shapes = Map.groupBy(
    schemas.filter(({ problem }) => !problem),
    ({ shape }) => shape,
  );
  let configError: ConfigError | undefined;
  for (const [schema] of shapes.values().take(MAX_VALIDATED_SHAPE_COUNT)) {
    const { name, sharedSchemas } = schema as TenantSchema;
    try {
      await compileSweep(scopeDatabase(database, name, sharedSchemas), entry, job);
      return uncompiledSweep;
    } catch (error) {
      if (isTemporary(error)) return uncompiledSweep;
      if (!(error instanceof ConfigError)) throw error;
      configError ??= error;
    }
  }
  if (configError) throw configError;
  return uncompiledSweep;
}

/** The schemas of one entry, and its compiled rule in those that this process has recently worked in. */
export class SchemaSweeps {
  readonly definition: SweepDefinition;
  readonly #database: Database;
  readonly #sweepsByPath = new Map<string, SchemaSweep>();
  /** Names that a discovery did not find, although it began after a job had asked for them. */
  readonly #absentNames = new Set<string>();
  #schemasByName = new Map<string, TenantSchema>();
  #expiresAtMs = 0;
  #refreshPromise: Promise<unknown> | undefined;

  /** The one instance for an entry with `schemas`, whose own cache is `entryCache`. */
  static forEntry(database: Database, entryCache: CompiledSweepCache): SchemaSweeps {
    return instances.getOrInsertComputed(entryCache, () => new SchemaSweeps(database, entryCache.definition));
  }

  private constructor(database: Database, definition: SweepDefinition) {
    this.#database = database;
    this.definition = definition;
  }

  async discover(): Promise<TenantSchema[]> {
    const startedAtMs = performance.now();
    const session = createScanSession(this.#database.longRunningPool);
    const schemas = await discoverSchemas(
      this.#database,
      session,
      this.definition.entry,
      this.definition.name,
    );
    const durationMs = performance.now() - startedAtMs;
    if (schemas.some(({ name, oid }) => this.#schemasByName.get(name)?.oid !== oid))
      await recordSchemaNames(
        this.#database,
        schemas.map(({ name }) => name),
      );
    if (startedAtMs >= this.#expiresAtMs) this.#absentNames.clear();
    this.#schemasByName = new Map(schemas.map((schema) => [schema.name, schema]));
    this.#expiresAtMs = startedAtMs + Math.max(MIN_DISCOVERY_TTL_MS, durationMs / MAX_DISCOVERY_DUTY_CYCLE);
    return schemas;
  }

  /** Undefined if the rule does not select the schema `name`. The result is from a recent discovery. */
  async findSchema(name: string): Promise<TenantSchema | undefined> {
    const isKnown = this.#schemasByName.has(name) || this.#absentNames.has(name);
    if (isKnown && performance.now() < this.#expiresAtMs) return this.#schemasByName.get(name);
    // A discovery in progress may have begun before the schema was created.
    if (!isKnown) await this.#refreshPromise;
    this.#refreshPromise ??= this.discover().finally(() => {
      this.#refreshPromise = undefined;
    });
    await this.#refreshPromise;
    if (!this.#schemasByName.has(name)) this.#absentNames.add(name);
    return this.#schemasByName.get(name);
  }

  getSweep({ name, sharedSchemas, ambiguousTableOids }: TenantSchema): SchemaSweep {
    const path = JSON.stringify([name, sharedSchemas, ambiguousTableOids]);
    let sweep = this.#sweepsByPath.get(path);
    if (!sweep) {
      const database = scopeDatabase(this.#database, name, sharedSchemas, ambiguousTableOids);
      const uncompiledSweep = { ...this.definition, error: undefined };
      sweep = { database, sweepCache: new CompiledSweepCache(database, uncompiledSweep, () => {}) };
    }
    // Inserting again keeps the map in the order of use.
    this.#sweepsByPath.delete(path);
    this.#sweepsByPath.set(path, sweep);
    if (this.#sweepsByPath.size > MAX_CACHED_SCHEMA_COUNT)
      this.#sweepsByPath.delete(this.#sweepsByPath.keys().next().value as string);
    return sweep;
  }

  /** Discovers the schemas, and hashes the newest `rowLimit` due records of each. Null is a schema with none. */
  async probeSchemas(rowLimit: number, throwIfAborted: () => void): Promise<SchemaResult<string | null>[]> {
    const { name, entry } = this.definition;
    const reader = new SchemaReader(this.#database, { pool: "longRunningPool", throwIfAborted });
    return reader.readSchemas(
      await this.discover(),
      async (database) => {
        const predicate = await reader.compileRule(database, name, entry);
        const { key } = predicate.rule;
        const now = sql`(select ${NOW})`;
        const rows = buildFirstRowsSql(predicate, {
          columns: sql`hashtextextended(concat(${key.text} collate "C", ' ', ${predicate.dueMark}), 0) as duesweep_hash`,
          dueBy: now,
          where: predicate.buildDueCondition(now),
          limit: rowLimit,
          newestFirst: true,
        });
        return sql`select sum(duesweep_hash)::text as digest from ${rows} due`;
      },
      async (session, statement) =>
        (await session.query<{ digest: string | null }>(statement))[0]?.digest ?? null,
    );
  }
}
