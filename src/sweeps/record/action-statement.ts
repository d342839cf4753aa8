import type { HandlerTransaction } from "../../database/handler-transaction.ts";
import { createKeyRequiredError } from "../rule/row-location-key.ts";
import { encodeKeys } from "./record-batch.ts";
import type { Round } from "./round.ts";

/**
 * Runs the `delete` or `update` of an action on the records of a round, and returns the keys of the affected rows.
 * Adds those that a trigger has suppressed to `interceptedKeys`.
 */
export async function runActionStatement(
  { batch, records, interceptedKeys }: Round,
  transaction: HandlerTransaction,
): Promise<Set<string>> {
  const { action } = batch.sweep.statements[batch.size];
  if (!action) return new Set();
  const keys = records.map(({ row }) => row.key);
  const [affected] = await transaction.execute(action.runAndListKeys(encodeKeys(batch, keys)));
  // On a table with rules the affected rows are unknown. A row that an update has missed is then left due.
  if (!affected && batch.sweep.entry.work.kind !== "delete") return new Set(keys);
  const affectedKeys = new Set(affected?.keys as string[] | null);
  const missedKeys = keys.filter((key) => !affectedKeys.has(key));
  if (missedKeys.length === 0) return affectedKeys;
  for (const { key } of await transaction.execute(action.findIntercepted(encodeKeys(batch, missedKeys))))
    interceptedKeys.add(key as string);
  // An updated row has a new location, so it would count as deleted and then be selected as a new record.
  const { key, table } = batch.sweep.predicate.rule;
  if (key.isRowLocation && affected && interceptedKeys.size < missedKeys.length)
    throw createKeyRequiredError(table, "a trigger that updates the row instead of deleting it");
  return affectedKeys;
}
