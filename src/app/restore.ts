import type { Database } from "../database/database.ts";
import { sql } from "../database/sql.ts";
import { EntryRegistry } from "../entries/entry-registry.ts";
import type { RegisteredSweep } from "../entries/registered-entry.ts";
import type { RegistryDependencies } from "../entries/sources.ts";
import { DuesweepError, ignoreConfigError } from "../errors.ts";
import { fitsScope, qualifyKey, resolveKeyPrefix } from "../monitoring/schemas/schema-reads.ts";
import type { SchemaOption } from "../monitoring/types.ts";
import { formatRecordLane } from "../queue/lanes.ts";
import type { PauseStore } from "../queue/store/pause-store.ts";
import { AuditWriter } from "../sweeps/audit/audit-writer.ts";
import { compilePredicate } from "../sweeps/compiled-sweep.ts";
import {
  findRenamedDeletions,
  hasSchema,
  type LocatedDeletion,
  locateDeletions,
} from "../sweeps/deletion/archive/renamed-schema.ts";
import {
  type ArchiveSession,
  listRestorable,
  type RestoreSelection,
  selectDeletions,
} from "../sweeps/deletion/archive/restorable.ts";
import { type RestoreReport, Restorer } from "../sweeps/deletion/archive/restorer.ts";
import { normalizeKey } from "../sweeps/inspection/normalize-key.ts";
import type { DuePredicate } from "../sweeps/rule/predicate.ts";
import type { SweptTable } from "../sweeps/rule/record-key.ts";
import type { Rule } from "../sweeps/rule/rule.ts";
import { formatKeyPrefix, parseKeySchema } from "../sweeps/schemas/schema-key.ts";
import { parseInstantOption } from "../util/instant.ts";
import { validateName, validateOptionKeys, validateRecordKey } from "../util/validation.ts";
import { findSweptTable, scopeToSchema } from "./swept-table.ts";

/** One record's key, several keys, or every record that was deleted at or after an instant. */
export type RestoreTarget = string | readonly string[] | { since: Date | string };

interface RestoreDependencies extends RegistryDependencies {
  pauseStore: PauseStore;
}

/** The sweep whose records are restored. */
interface RestoreSource {
  name: string;
  rule: Rule | undefined;
  registry: EntryRegistry;
  database: Database;
  archive: ArchiveSession;
}

interface DeletionSelection {
  deletions: LocatedDeletion[];
  /** The requested keys that have no restorable deletion. */
  missingKeys: string[];
}

const NO_COPIES_REASON =
  'it has no copies. It was not deleted under "archive_for", its period has ended, or it was already restored';

export async function restoreRecords(
  dependencies: RestoreDependencies,
  name: string,
  target: RestoreTarget,
  options: SchemaOption,
): Promise<RestoreReport> {
  validateOptionKeys("restore()", options, ["schema"]);
  const { appDatabase: database } = dependencies;
  const archive = { session: database.longRunningPool, schema: database.schema };
  const inputSelection = parseTarget(target);
  const registry = await EntryRegistry.load(dependencies, undefined);
  // Copies outlive their entry, so the name is unknown only if it has none.
  if ((await listRestorable(archive, validateName("A sweep's name", name), { limit: 1 })).length === 0)
    registry.getSweep(name);
  const rule = registry.findEntry(name)?.rule ?? (await readLastRule(dependencies, name));
  const source = { name, rule, registry, database, archive };
  const { deletions, missingKeys } =
    "keys" in inputSelection
      ? await findDeletionsByKey(source, inputSelection.keys, options.schema)
      : await findDeletionsSince(source, inputSelection.since, options.schema);
  const groups = Map.groupBy(deletions, ({ key, currentSchema }) =>
    rule?.sweep.schemas ? JSON.stringify([parseKeySchema(key), currentSchema]) : "",
  );
  const reports: RestoreReport[] = [];
  for (const group of groups.values()) reports.push(await restoreGroup(dependencies, source, group));
  const report: RestoreReport = {
    restored: reports.flatMap(({ restored }) => restored),
    failed: [
      ...reports.flatMap(({ failed }) => failed),
      ...missingKeys.map((key) => ({ key, reason: NO_COPIES_REASON })),
    ],
    warnings: [...new Set(reports.flatMap(({ warnings }) => warnings))],
  };
  const [failure] = report.failed;
  if (typeof target === "string" && failure) throw new DuesweepError(formatRestoreFailure(name, failure));
  return report;
}

/** Finds the latest deletion of each key. A key may have its schema's name at the deletion, or its current name. */
async function findDeletionsByKey(
  source: RestoreSource,
  inputKeys: readonly string[],
  schemaOption: string | undefined,
): Promise<DeletionSelection> {
  const { name, rule, database, archive } = source;
  const qualifiedKeys = inputKeys.map((key) => qualifyKey(name, rule, key, schemaOption));
  // A key that has copies is in its stored form, and needs no statement of its own.
  const storedKeys = new Set(
    (await selectDeletions(archive, name, { keys: qualifiedKeys })).map(({ key }) => key),
  );
  const hasCopies = async (key: string): Promise<boolean> =>
    (await selectDeletions(archive, name, { keys: [key] })).length > 0;
  const keys = new Set<string>();
  const keysBySchema = Map.groupBy(qualifiedKeys, (key) => rule?.sweep.schemas && parseKeySchema(key));
  for (const [schemaName, schemaKeys] of keysBySchema) {
    const scopedDatabase = await scopeToSchema(database, rule, schemaName);
    const sweptTable = rule && (await findSweptTable(scopedDatabase, rule));
    for (const key of schemaKeys)
      keys.add(
        sweptTable && !storedKeys.has(key)
          ? await normalizeKey(scopedDatabase.longRunningPool, sweptTable, key, hasCopies)
          : key,
      );
  }
  const candidates = await selectLatestDeletions(source, { keys: [...keys] }, schemaOption);
  const deletions = Map.groupBy(candidates, ({ key }) => key)
    .values()
    .map(([latest]) => latest as LocatedDeletion)
    .toArray();
  const missingKeys = [...keys.difference(new Set(deletions.map(({ key }) => key)))];
  if (!rule?.sweep.schemas || missingKeys.length === 0) return { deletions, missingKeys };
  const renamedDeletions = await findRenamedDeletions(archive, name, missingKeys);
  return {
    deletions: [...deletions, ...renamedDeletions.values()],
    missingKeys: missingKeys.filter((key) => !renamedDeletions.has(key)),
  };
}

async function findDeletionsSince(
  source: RestoreSource,
  since: Date,
  schemaOption: string | undefined,
): Promise<DeletionSelection> {
  const { name, rule } = source;
  const keyPrefix = resolveKeyPrefix(name, rule, schemaOption);
  const deletions = await selectLatestDeletions(source, { since }, schemaOption);
  const isSelected = ({ key, currentSchema }: LocatedDeletion): boolean =>
    // A key without a schema predates the rule's `schemas`, so its schema is unknown.
    currentSchema !== undefined && (key.startsWith(keyPrefix) || currentSchema === schemaOption);
  return { deletions: rule?.sweep.schemas ? deletions.filter(isSelected) : deletions, missingKeys: [] };
}

/** While a schema is named `schemaOption`, omits the deletions of other tenants that have had that name. */
async function selectLatestDeletions(
  { name, rule, archive }: RestoreSource,
  selection: RestoreSelection,
  schemaOption: string | undefined,
): Promise<LocatedDeletion[]> {
  if (!rule?.sweep.schemas) return selectDeletions(archive, name, selection);
  const deletions = await locateDeletions(archive, name, selection);
  if (schemaOption === undefined || !(await hasSchema(archive, schemaOption))) return deletions;
  return deletions.filter(({ currentSchema }) => currentSchema === schemaOption);
}

/** Under `schemas`, `deletions` have the same schema in their keys, and the same `currentSchema`. */
async function restoreGroup(
  dependencies: RestoreDependencies,
  source: RestoreSource,
  deletions: LocatedDeletion[],
): Promise<RestoreReport> {
  const { name, rule } = source;
  const { key, currentSchema } = deletions[0] as LocatedDeletion;
  const database = await scopeToSchema(source.database, rule, parseKeySchema(key));
  const currentDatabase =
    currentSchema === database.scope?.name
      ? database
      : await scopeToSchema(source.database, rule, currentSchema);
  const sweptTable = rule && (await findSweptTable(currentDatabase, rule));
  const dueGuard = sweptTable && {
    key: sweptTable.key,
    storedKeyPrefix: database.scope ? formatKeyPrefix(database.scope.name) : "",
    predicates: await compileGuardPredicates(
      dependencies,
      { ...source, database: currentDatabase },
      sweptTable,
    ),
  };
  const auditWriter = rule && AuditWriter.create(database.schema, name, rule);
  return new Restorer({ database, dueGuard, auditWriter }, deletions).restoreAll();
}

export function formatRestoreFailure(name: string, { key, reason }: RestoreReport["failed"][number]): string {
  return `The record ${key} of "${name}" was not restored: ${reason}.`;
}

function parseTarget(target: RestoreTarget): RestoreSelection {
  if (typeof target !== "object" || target === null || Array.isArray(target))
    return { keys: [target].flat().map((key) => validateRecordKey(key)) };
  validateOptionKeys("restore()", target, ["since"]);
  return { since: parseInstantOption('"since"', (target as { since?: unknown }).since) };
}

/** The rule under which an entry that has been removed last ran. */
async function readLastRule({ appDatabase }: RestoreDependencies, name: string): Promise<Rule | undefined> {
  const [row] = await appDatabase.longRunningPool.query<{ rule: Rule | null }>(sql`
    select coalesce(rule, accepted_rule) as rule from ${appDatabase.schema}.sweeps where name = ${name}`);
  return row?.rule ?? undefined;
}

/** Compiles the unpaused sweeps on the table that could undo the restore: `name` itself, and any that deletes. */
async function compileGuardPredicates(
  { appDatabase, pauseStore }: RestoreDependencies,
  { name, registry, database }: RestoreSource,
  { table }: SweptTable,
): Promise<DuePredicate[]> {
  const mayUndoRestore = (sweep: RegisteredSweep): boolean =>
    sweep.name === name || sweep.rule.work.kind === "delete";
  const predicates: DuePredicate[] = [];
  for (const sweep of registry.listSweeps().filter(mayUndoRestore)) {
    if (await pauseStore.isPaused(sweep.queue ?? "default", formatRecordLane(sweep.name))) continue;
    const ruleDatabase = sweep.rule.sweep.schemas ? database : appDatabase;
    if (!(await fitsScope(ruleDatabase, database.longRunningPool, sweep.rule))) continue;
    const predicate = await ignoreConfigError(
      compilePredicate(ruleDatabase, { ...sweep.rule, name: sweep.name }),
    );
    if (predicate?.rule.table.oid === table.oid) predicates.push(predicate);
  }
  return predicates;
}
