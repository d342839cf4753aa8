import { listRestorable, type RestorableFilter } from "../sweeps/deletion/archive/restorable.ts";
import { formatCount } from "../util/format.ts";
import { validateInteger, validateName } from "../util/validation.ts";
import { type PartialResultScope, type ReadContext, readRegistry } from "./read-context.ts";
import { resolveKeyAliases } from "./schemas/key-aliases.ts";
import { resolveKeyPrefix } from "./schemas/schema-reads.ts";
import type { RestorableRecord } from "./types/archive.ts";
import type { SchemaOption } from "./types.ts";

const DEFAULT_LIMIT = 50;
const MAX_LIMIT = 1000;

export async function listRestorableRecords(
  context: ReadContext,
  name: string,
  { limit = DEFAULT_LIMIT, schema }: { limit?: number } & SchemaOption,
): Promise<RestorableRecord[]> {
  validateName("A sweep's name", name);
  validateInteger('"limit"', limit, 1, MAX_LIMIT);
  const keyPrefix = resolveKeyPrefix(name, undefined, schema);
  const scope = context.createScope();
  const records = context.migrated
    ? await readRecords(scope, name, { keyPrefixes: await resolveKeyAliases(scope, keyPrefix, true), limit })
    : [];
  // Copies outlive their entry, so the name is unknown only if it has none.
  if (records.length === 0)
    resolveKeyPrefix(name, (await readRegistry(context, undefined)).registry.getSweep(name).rule, schema);
  return records;
}

/** The record's latest restorable deletion. */
export async function findRestorableRecord(
  scope: PartialResultScope,
  name: string,
  key: string,
): Promise<RestorableRecord | null> {
  const [record] = await scope.tryReadList("archive", async () =>
    readRecords(scope, name, { keys: await resolveKeyAliases(scope, key), limit: 1 }),
  );
  return record ?? null;
}

export function describeRestorable(record: RestorableRecord): string {
  switch (record.state) {
    case "archived":
      return `Its deletion at ${record.deletedAt} is restorable until ${record.expiresAt}.`;
    case "in_progress":
      return `Its deletion in batches started at ${record.deletedAt}, and has not finished. It has deleted or updated ${formatCount(record.rowCount, "row")} so far.`;
    case "partial":
      return `It is partial: its deletion could not be rolled back, because ${record.reason}. Its copies are kept until it is restored.`;
  }
}

async function readRecords(
  { sweepTables }: PartialResultScope,
  name: string,
  filter: RestorableFilter,
): Promise<RestorableRecord[]> {
  return (await listRestorable(sweepTables, name, filter)).map((row) => ({
    ...row,
    deletedAt: row.deletedAt.toISOString(),
    expiresAt: row.expiresAt?.toISOString() ?? null,
  }));
}
