// What the reads of a sweep with `schemas` share.

import type { Database } from "../../database/database.ts";
import { scopeDatabase } from "../../database/schema-scope.ts";
import type { QueryExecutor } from "../../database/sql.ts";
import { ConfigError, ignoreConfigError } from "../../errors.ts";
import type { BacklogOptions } from "../../sweeps/inspection/backlog-counts.ts";
import { UnmigratedDuePredicate } from "../../sweeps/inspection/counts.ts";
import type { DuePredicate } from "../../sweeps/rule/predicate.ts";
import type { Rule } from "../../sweeps/rule/rule.ts";
import { discoverSchemas, listSchemas, type TenantSchema } from "../../sweeps/schemas/discovery.ts";
import { formatKeyPrefix, parseKeySchema } from "../../sweeps/schemas/schema-key.ts";
import { SchemaReader, type SchemaResult } from "../../sweeps/schemas/schema-reader.ts";
import { formatSuggestion } from "../../util/spelling-suggestion.ts";
import { validateName, validateRecordKey } from "../../util/validation.ts";
import { QueryTimeoutError } from "../query-scheduler.ts";
import type { ReadContext } from "../read-context.ts";
import type { SchemaBacklog, SchemaSummary } from "../types.ts";

const MAX_LISTED_SCHEMA_COUNT = 10;
const MIN_DISCOVERY_TIME_LIMIT_MS = 5000;
/** Each schema extends a read's time limit by this much. */
const TIME_LIMIT_PER_SCHEMA_MS = 5;

/** The prefix of the keys in `schema`, or an empty one if it is undefined. Throws unless `rule` has `schemas`. */
export function resolveKeyPrefix(name: string, rule: Rule | undefined, schema: string | undefined): string {
  if (schema === undefined) return "";
  validateName('"schema"', schema);
  if (!rule || rule.sweep.schemas) return formatKeyPrefix(schema);
  throw new ConfigError(`The sweep "${name}" has no "schemas", so it takes no "schema" option (--schema).`);
}

/** The stored form of `key`. Without `schema`, a key of a rule with `schemas` must start with its schema. */
export function qualifyKey(
  name: string,
  rule: Rule | undefined,
  key: string,
  schema: string | undefined,
): string {
  if (schema === undefined && !rule?.sweep.schemas) return key;
  const qualifiedKey = resolveKeyPrefix(name, rule, schema) + validateRecordKey(key);
  if (parseKeySchema(qualifiedKey) !== undefined) return qualifiedKey;
  throw new ConfigError(
    `The sweep "${name}" has "schemas", so the key ${key} needs its schema. Add --schema, or write SCHEMA:${key}.`,
  );
}

/** `context` for the schema of `key`. With `requiresSelected`, throws if `rule` does not select that schema now. */
export async function scopeContextByKey(
  context: ReadContext,
  rule: Rule | undefined,
  key: string,
  { requiresSelected = false } = {},
): Promise<ReadContext> {
  const source = rule?.sweep.schemas;
  const name = parseKeySchema(key);
  if (!source || name === undefined) return context;
  const { appDatabase } = context.dependencies;
  const listPromise = listSchemas(appDatabase, createDiscoverySession(context), source);
  const { names = [], sharedSchemas = [] } =
    (await (requiresSelected ? listPromise : ignoreConfigError(listPromise))) ?? {};
  if (requiresSelected && !names.includes(name)) {
    throw new ConfigError(
      `The sweep's "schemas" selects no schema "${name}", so nothing in it is due.${formatSuggestion(name, names)}`,
    );
  }
  return context.withAppDatabase(scopeDatabase(appDatabase, name, sharedSchemas));
}

/** Whether `rule` can be compiled in `database`: in its scope if the rule selects that schema, or else in none. */
export async function fitsScope(
  database: Database,
  session: QueryExecutor,
  { sweep }: Rule,
): Promise<boolean> {
  const { scope } = database;
  if (!sweep.schemas || !scope) return !sweep.schemas && !scope;
  const list = await ignoreConfigError(listSchemas(database, session, sweep.schemas));
  return list?.names.includes(scope.name) ?? false;
}

function createDiscoverySession(context: ReadContext): QueryExecutor {
  return context.restartTimeLimit(MIN_DISCOVERY_TIME_LIMIT_MS).createScope().appTables.session;
}

/** One read of all schemas of a rule. */
export class SchemaRead {
  readonly schemas: TenantSchema[];
  readonly reader: SchemaReader;
  readonly #context: ReadContext;

  static async open(context: ReadContext, rule: Pick<Rule, "sweep">, name?: string): Promise<SchemaRead> {
    const { appDatabase } = context.dependencies;
    const session = createDiscoverySession(context);
    return new SchemaRead(
      context,
      await discoverSchemas(appDatabase, session, rule, context.migrated ? name : undefined),
    );
  }

  private constructor(context: ReadContext, schemas: TenantSchema[]) {
    const timeLimitMs = 2 * context.timeLimitMs + TIME_LIMIT_PER_SCHEMA_MS * schemas.length;
    const deadlineMs = performance.now() + timeLimitMs;
    this.#context = context;
    this.schemas = schemas;
    this.reader = new SchemaReader(context.dependencies.appDatabase, {
      pool: "monitoringPool",
      statementTimeoutMs: Math.ceil(context.timeLimitMs),
      throwIfAborted() {
        if (performance.now() > deadlineMs)
          throw new QueryTimeoutError(
            `The schemas were not read within the time limit of ${timeLimitMs} ms.`,
          );
      },
    });
  }

  async compileRule(database: Database, name: string, rule: Rule): Promise<DuePredicate> {
    const predicate = await this.reader.compileRule(database, name, rule);
    return this.#context.migrated ? predicate : new UnmigratedDuePredicate(predicate.rule);
  }

  /** `SchemaReader.readSchemas`, with the read's time and count limit. */
  readSchemas<Compiled, Value>(
    compile: (database: Database) => Promise<Compiled>,
    read: (options: BacklogOptions, compiled: Compiled) => Promise<Value>,
    schemas: TenantSchema[] = this.schemas,
  ): Promise<SchemaResult<Value>[]> {
    const { nowSql: now, countLimit, lookupLimit } = this.#context;
    return this.reader.readSchemas(schemas, compile, (session, compiled) =>
      read({ session, now, countLimit, lookupLimit }, compiled),
    );
  }
}

export function sumResults<Value>(
  results: SchemaResult<Value>[],
  getCount: (value: Value) => number,
): number {
  return results.reduce((sum, result) => sum + (result.problem ? 0 : getCount(result.value)), 0);
}

/** The schemas in which `getCount` is positive, the largest first. */
export function sortSchemasByCount<Value>(
  results: SchemaResult<Value>[],
  getCount: (value: Value) => number,
): TenantSchema[] {
  return results
    .map((result) => ({ schema: result.schema, count: result.problem ? 0 : getCount(result.value) }))
    .filter(({ count }) => count > 0)
    .sort((left, right) => right.count - left.count)
    .map(({ schema }) => schema);
}

/** Whether the sum of `getCount` is only a lower bound, because a count was capped or could not be taken. */
export function isLowerBound<Value>(
  results: SchemaResult<Value>[],
  getCount: (value: Value) => number,
  countLimit: number,
): boolean {
  return results.some((result) =>
    result.problem
      ? !["missing", "incomplete"].includes(result.problem.kind)
      : getCount(result.value) >= countLimit,
  );
}

export function summarizeSchemas(
  results: SchemaResult<{ due: number | null; lagSeconds?: number | null }>[],
): SchemaSummary {
  const backlogs = results.map(
    ({ schema, value, problem = null }): SchemaBacklog => ({
      name: schema.name,
      due: value?.due ?? null,
      lagSeconds: value?.lagSeconds ?? null,
      problem,
    }),
  );
  const withProblem = backlogs.filter(({ problem }) => problem);
  const withDue = backlogs
    .filter(({ due }) => due)
    .sort((left, right) => Number(right.due) - Number(left.due));
  withProblem.sort((left, right) => Number(isPersistentProblem(right)) - Number(isPersistentProblem(left)));
  return {
    count: results.length,
    problemCount: withProblem.length,
    worst: [withProblem, withDue].flatMap((group) => group.slice(0, MAX_LISTED_SCHEMA_COUNT)),
  };
}

/** Whether the schema's problem needs an operator, or the end of a migration. */
export function isPersistentProblem({ problem }: Pick<SchemaBacklog, "problem">): boolean {
  return problem?.kind === "incomplete" || problem?.kind === "failed";
}

/** A sentence that counts the schemas with a problem, and quotes the first. Undefined if there is none. */
export function describeSchemaProblems({
  count,
  problemCount,
  worst: [first],
}: SchemaSummary): string | undefined {
  if (count === 0) return '"schemas" selects no schema.';
  if (!first?.problem) return undefined;
  return `${problemCount} of ${count} schemas cannot be read or swept now. ${first.name}: ${first.problem.message}`;
}
