import { FORCE_INDEX_SCANS } from "../database/pool.ts";
import type { QueryExecutor, Sql } from "../database/sql.ts";
import { EntryRegistry } from "../entries/entry-registry.ts";
import { ConfigError } from "../errors.ts";
import { parseDuration } from "../schedule/duration.ts";
import {
  type AuditQuery,
  type AuditRow,
  type AuditRule,
  buildAuditPageSql,
  listAuditedNames,
  listAuditRules,
} from "../sweeps/audit/audit-queries.ts";
import { type ShortenAuditResult, shortenAuditEntries } from "../sweeps/audit/audit-retention.ts";
import { normalizeKey } from "../sweeps/inspection/normalize-key.ts";
import { describeRule } from "../sweeps/rule/rule.ts";
import type { KeyAlias } from "../sweeps/schemas/schema-key.ts";
import { parseInstantOption } from "../util/instant.ts";
import { formatSuggestion } from "../util/spelling-suggestion.ts";
import {
  parseOption,
  throwInvalidOption,
  validateName,
  validateOptionKeys,
  validateRecordKey,
} from "../util/validation.ts";
import { type MonitoringDependencies, type PartialResultScope, ReadContext } from "./read-context.ts";
import { resolveKeyAliases } from "./schemas/key-aliases.ts";
import { qualifyKey, resolveKeyPrefix, scopeContextByKey } from "./schemas/schema-reads.ts";
import type { AuditEntry, AuditOptions } from "./types.ts";

export interface ShortenAuditOptions {
  /** The longest time for which an entry is kept after it was written, such as `"1 year"`. */
  to: string;
  /** One record's key. Default: every record. */
  key?: string | undefined;
  /** Counts the entries, and changes none. */
  dryRun?: boolean | undefined;
}

interface AuditSelection {
  context: ReadContext;
  rules: AuditRule[];
  /** The requested key with its schema, not yet normalized. */
  key?: string;
  /** The aliases of `key`. */
  keys?: KeyAlias[];
}

const PAGE_SIZE = 2000;
const PAGE_TIME_LIMIT = "30 seconds";

/** Yields a sweep's audit entries, oldest first. It holds one page, and no connection between pages. */
export async function* streamAuditEntries(
  dependencies: MonitoringDependencies,
  name: string,
  options: AuditOptions,
): AsyncGenerator<AuditEntry> {
  validateOptionKeys("audit()", options, ["key", "schema", "since", "until"]);
  const [since, until] = (["since", "until"] as const).map((option) =>
    options[option] === undefined ? undefined : parseInstantOption(`"${option}"`, options[option]),
  );
  if (since && until && until < since)
    throwInvalidOption('"until"', 'no earlier than "since"', options.until);
  const selection = await resolveSelection(dependencies, name, options.key, options.schema);
  const { context, rules, keys } = selection;
  if (rules.length === 0) return;
  const prefix = resolveKeyPrefix(name, rules.at(-1)?.rule, options.schema);
  const schemaPrefixes =
    prefix && !keys ? await resolveKeyAliases(context.createScope(), prefix, true) : undefined;
  const toEntry = createEntryMapper(rules);
  const ruleIds = rules.map(({ id }) => id);
  const query: AuditQuery = { ruleIds, keys, schemaPrefixes, since, until, limit: PAGE_SIZE };
  const readNextPage = (): Promise<AuditRow[]> => readPage(context.restartTimeLimit().createScope(), query);
  let rows = await readNextPage();
  // Most keys are given in their stored form, and need only that one page.
  if (rows.length === 0 && keys) {
    query.keys = await resolveStoredKeys(selection);
    if (query.keys !== keys) rows = await readNextPage();
  }
  for (;;) {
    for (const row of rows) yield toEntry(row);
    query.after = rows[PAGE_SIZE - 1];
    if (!query.after) return;
    rows = await readNextPage();
  }
}

/** Up to `limit` entries of the record `key`, newest first. `key` is in its canonical form. */
export async function listRecordAuditEntries(
  scope: PartialResultScope,
  name: string,
  key: string,
  limit: number,
): Promise<AuditEntry[]> {
  const rules = await listAuditRules(scope.sweepTables.session, scope.sweepTables.schema, name);
  if (rules.length === 0) return [];
  const keys = await resolveKeyAliases(scope, key);
  const rows = await readPage(scope, {
    ruleIds: rules.map(({ id }) => id),
    keys,
    isNewestFirst: true,
    limit,
  });
  return rows.map(createEntryMapper(rules));
}

export async function shortenAuditLog(
  dependencies: MonitoringDependencies,
  name: string,
  options: ShortenAuditOptions,
): Promise<ShortenAuditResult> {
  validateOptionKeys("shortenAudit()", options, ["to", "key", "dryRun"]);
  const { to, dryRun = false } = options;
  const period = parseOption('"to"', () => parseDuration(to));
  if (typeof dryRun !== "boolean") throwInvalidOption('"dryRun"', "a boolean", dryRun);
  const selection = await resolveSelection(dependencies, name, options.key);
  const { rules } = selection;
  const currentName = rules[0]?.sweep;
  if (currentName === undefined) return { shortened: 0, deleted: 0 };
  if (currentName !== name)
    throw new ConfigError(`"${name}" was renamed. To shorten its audit log, use its name "${currentName}".`);
  const entries = { ruleIds: rules.map(({ id }) => id), keys: await resolveStoredKeys(selection) };
  return shortenAuditEntries(dependencies.appDatabase, entries, { period, isDryRun: dryRun });
}

async function resolveSelection(
  dependencies: MonitoringDependencies,
  name: string,
  inputKey: string | undefined,
  schemaName?: string,
): Promise<AuditSelection> {
  validateName("A sweep's name", name);
  if (inputKey !== undefined) validateRecordKey(inputKey);
  const context = await ReadContext.open(dependencies, { timeLimit: PAGE_TIME_LIMIT });
  const scope = context.createScope();
  const { session, schema } = scope.sweepTables;
  const rules = context.migrated ? await findAuditRules(session, schema, name) : [];
  if (rules.length === 0) await validateIsAudited(scope, name);
  const rule = rules.at(-1)?.rule;
  if (inputKey === undefined || !rule) return { context, rules };
  const key = qualifyKey(name, rule, inputKey, schemaName);
  return { context, rules, key, keys: await resolveKeyAliases(scope, key, rule.sweep.schemas !== undefined) };
}

/** A former name selects the entry that it was renamed to, until a new entry of that name writes to the log. */
export async function findAuditRules(
  session: QueryExecutor,
  schema: Sql,
  name: string,
): Promise<AuditRule[]> {
  const rules = await listAuditRules(session, schema, name);
  if (rules.length > 0) return rules;
  const renamed = (await listAuditedNames(session, schema)).find(({ writtenAs }) => writtenAs === name);
  return renamed ? listAuditRules(session, schema, renamed.sweep) : [];
}

/** For a sweep without an audit log, an empty result would suggest that it has handled no record. */
async function validateIsAudited({ context, sweepTables }: PartialResultScope, name: string): Promise<void> {
  const registry = await EntryRegistry.load(context.dependencies, undefined);
  if (!registry.findEntry(name) && context.migrated) {
    const auditedNames = (await listAuditedNames(sweepTables.session, sweepTables.schema)).map(
      ({ sweep }) => sweep,
    );
    const suggestion = formatSuggestion(name, auditedNames);
    if (suggestion) throw new ConfigError(`There is no audit log of "${name}".${suggestion}`);
  }
  const { rule, fileEntry } = registry.getSweep(name);
  if (rule.auditFor || fileEntry?.auditFor) return;
  throw new ConfigError(`The sweep "${name}" has no audit log. To start one, add "audit_for" to its entry.`);
}

/** Returns `keys` if the log has one of them or the table no longer exists, and otherwise their canonical forms. */
async function resolveStoredKeys({
  context,
  rules,
  key: inputKey,
  keys,
}: AuditSelection): Promise<KeyAlias[] | undefined> {
  if (inputKey === undefined) return undefined;
  const [entry] = await readPage(context.createScope(), {
    ruleIds: rules.map(({ id }) => id),
    keys,
    limit: 1,
  });
  if (entry) return keys;
  const { sweep: name, rule } = rules.at(-1) as AuditRule;
  const { table, key } = rule.sweep;
  const scope = (await scopeContextByKey(context, rule, inputKey)).createScope();
  const predicate = await scope
    .compileRule(name, { sweep: { table, key }, timeZone: rule.timeZone })
    .catch((error: unknown) => {
      if (!(error instanceof ConfigError)) throw error;
    });
  const canonicalKey = predicate
    ? await normalizeKey(scope.appTables.session, predicate.rule, inputKey)
    : inputKey;
  return canonicalKey === inputKey ? keys : resolveKeyAliases(scope, canonicalKey);
}

function readPage(scope: PartialResultScope, query: AuditQuery): Promise<AuditRow[]> {
  const { appDatabase } = scope.context.dependencies;
  return scope
    .createSession(appDatabase, FORCE_INDEX_SCANS)
    .query(buildAuditPageSql(appDatabase.schema, query));
}

function createEntryMapper(rules: AuditRule[]): (row: AuditRow) => AuditEntry {
  const rulesById = new Map(
    rules.map(({ id, writtenAs, rule }) => [id, { name: writtenAs, rule: describeRule(rule) }]),
  );
  return ({ ruleId, key, at, outcome, dueValue, rowCounts, expiresAt }) => {
    const { name, rule } = rulesById.get(ruleId) as Pick<AuditEntry, "name" | "rule">;
    return {
      name,
      key,
      at: at.toISOString(),
      outcome,
      dueValue: dueValue?.toISOString() ?? null,
      rowCounts,
      rule,
      expiresAt: expiresAt.toISOString(),
    };
  };
}
