import type { RecurringConfig } from "../config/recurring-config.ts";
import { sql } from "../database/sql.ts";
import { type AcceptedRule, readAcceptedRules } from "../sweeps/inspection/history-queries.ts";
import { findRenames, type Renames, readEntries, type StoredEntry } from "../sweeps/renames/entry-store.ts";
import { buildEntryFile } from "../sweeps/renames/match.ts";
import { inspectTable, splitTableName, type Table } from "../sweeps/rule/catalog.ts";
import { isSweep } from "../sweeps/rule/rule.ts";
import type { PartialResultScope } from "./read-context.ts";

/** The stored rules and the renames that a deploy of a recurring.yml would find. */
export interface DeployPreview {
  acceptedRules: AcceptedRule[];
  renames: Renames["matches"];
  predecessors: Renames["predecessors"];
}

export async function previewDeploy(
  scope: PartialResultScope,
  recurring: RecurringConfig | undefined,
): Promise<DeployPreview> {
  if (!scope.context.migrated || !recurring)
    return { acceptedRules: [], renames: new Map(), predecessors: new Map() };
  const { acceptedRules, entries } = await readStoredState(scope);
  const knownNames = new Set(
    entries.filter(({ originalName }) => originalName !== null).map(({ name }) => name),
  );
  const catalogSession = scope.context.catalogCache.wrapSession(scope.appTables.session);
  const tables = new Map<string, Table | undefined>();
  const newSweeps = recurring.entries.filter(isSweep).filter(({ name }) => !knownNames.has(name));
  for (const { name, sweep } of knownNames.size > 0 ? newSweeps : []) {
    // A missing table is reported with the entry's rule.
    tables.set(name, await inspectTable(catalogSession, splitTableName(sweep.table)).catch(() => undefined));
  }
  const file = buildEntryFile(recurring, (name) => tables.get(name));
  const { matches, predecessors } = await findRenames(scope.sweepTables, scope.queueTables, [file], entries);
  return { acceptedRules, renames: matches, predecessors };
}

/** Before the migration that adds `entries`, this derives what that migration will store. */
async function readStoredState({
  sweepTables,
}: PartialResultScope): Promise<{ acceptedRules: AcceptedRule[]; entries: StoredEntry[] }> {
  const { session, schema } = sweepTables;
  const [table] = await session.query(sql`select to_regclass(${`${schema.text}.entries`}) as name`);
  if (table?.name)
    return { acceptedRules: await readAcceptedRules(sweepTables), entries: await readEntries(sweepTables) };
  const acceptedRules = await session.query<AcceptedRule>(sql`
    select name, rule, false as "isRemoved", fingerprint as "agreedFingerprint", null as "holdReason",
      approved::float8 as "approvedCount"
    from ${schema}.sweeps where rule is not null order by name`);
  const entries = acceptedRules.map(({ name, rule: { work, sweep } }) => ({
    name,
    originalName: name,
    formerNames: [],
    signature: { work, table: sweep.table, due: sweep.due },
    isRemoved: false,
    waitReason: null,
  }));
  return { acceptedRules, entries };
}
