import { setTimeout as delay } from "node:timers/promises";
import type { Duesweep } from "../../app/create-duesweep.ts";
import { getInternals } from "../../app/internals.ts";
import type { Database } from "../../database/database.ts";
import { sql } from "../../database/sql.ts";

const RETENTION = sql`interval '7 days'`;
const POLL_INTERVAL_MS = 100;
const MAX_WAIT_MS = 30_000;
const UNFINISHED_MESSAGE =
  "This form was already submitted. Its action is still running, or was interrupted. Check its effect before you repeat it.";

/**
 * Calls `apply` at most once for `token`, across all processes, and returns its message to every caller. If
 * `apply` throws, the token can be used again.
 */
export async function applyOnce(app: Duesweep, token: string, apply: () => Promise<string>): Promise<string> {
  const database = await getQueueDatabase(app);
  const { schema, enqueuePool } = database;
  const deadlineMs = performance.now() + MAX_WAIT_MS;
  while (!(await insertReceipt(database, token))) {
    const message = await selectMessage(database, token);
    if (message) return message;
    if (performance.now() > deadlineMs) return UNFINISHED_MESSAGE;
    await delay(POLL_INTERVAL_MS);
  }
  const message = await apply().catch(async (error: unknown) => {
    // The action's error is the one to report. A receipt that remains only refuses this form again.
    await enqueuePool
      .query(sql`delete from ${schema}.action_receipts where token = ${token}`)
      .catch(() => {});
    throw error;
  });
  // The action has taken effect, so a failure here must not be reported as a failure of the action.
  await enqueuePool
    .query(sql`update ${schema}.action_receipts set message = ${message} where token = ${token}`)
    .catch((error: unknown) => getInternals(app).appContext.reportError("Dashboard action receipt", error));
  return message;
}

/** The message of the action that used `token`. Undefined if none has. */
export async function findReceiptMessage(app: Duesweep, token: string): Promise<string | undefined> {
  const message = await selectMessage(await getQueueDatabase(app), token);
  return message === null ? UNFINISHED_MESSAGE : message;
}

async function getQueueDatabase(app: Duesweep): Promise<Database> {
  const { appContext } = getInternals(app);
  await appContext.waitUntilReady();
  return appContext.queueDatabase;
}

/** Returns false if `token` has a receipt already. Also deletes expired receipts. */
async function insertReceipt({ schema, enqueuePool }: Database, token: string): Promise<boolean> {
  const rows = await enqueuePool.query(sql`
    with pruned as (
      delete from ${schema}.action_receipts where token in (
        select token from ${schema}.action_receipts where created_at < now() - ${RETENTION} and token <> ${token}
        for update skip locked)
    ) insert into ${schema}.action_receipts (token) values (${token}) on conflict do nothing returning token`);
  return rows.length > 0;
}

async function selectMessage(
  { schema, enqueuePool }: Database,
  token: string,
): Promise<string | null | undefined> {
  const [row] = await enqueuePool.query<{ message: string | null }>(
    sql`select message from ${schema}.action_receipts where token = ${token}`,
  );
  return row?.message;
}
