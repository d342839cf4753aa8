import type { RunningProcess } from "../test/support/process.ts";
import { waitUntil } from "../test/support/wait-until.ts";
import type { Environment } from "./environment.ts";
import type { FaultTarget } from "./fault-target.ts";
import { POLL_OPTIONS } from "./workload.ts";

const SELECT_LATEST_BATCH = `
  select account_id, process from audit.erasure_batches
  where ended > now() - interval '1 second' and account_id in (select id from audit.partial_accounts)
  order by ended desc limit 1`;

const SELECT_UNFINISHED_ERASURES = `
  select from duesweep.deletions where expires_at is null or expires_at > now()
  union all
  select from accounts where erase_at is not null and id not in (select account_id from attachments where legal_hold)`;

export async function startEraser(environment: Environment): Promise<RunningProcess> {
  await environment.app.query("insert into audit.eraser_starts default values");
  return environment.launcher.start("eraser", await environment.openProxies());
}

/** Kills the worker that is erasing an account, after some of its batches have committed. */
export async function killErasingWorker({ environment }: FaultTarget): Promise<void> {
  // After a timeout, `race_never_occurred` reports the null.
  const accountId = await waitUntil(() => tryKillErasingWorker(environment), POLL_OPTIONS).catch(() => null);
  const insert = `insert into audit.erasure_kills values (${accountId})`;
  await waitUntil(() => environment.app.query(insert), POLL_OPTIONS);
}

/** Returns the account's id, if it was still partial after the kill. */
async function tryKillErasingWorker({ app, hosts, launcher }: Environment): Promise<number | undefined> {
  const [batch] = await app.query(SELECT_LATEST_BATCH);
  const host = hosts.find(({ worker }) => launcher.getName(worker) === batch?.process);
  if (!batch || !host) return undefined;
  let isPartial = false;
  await host.runExclusive(async () => {
    // An earlier fault on this host may have replaced the worker.
    if (launcher.getName(host.worker) !== batch.process) return;
    await launcher.kill(host.worker);
    const selectAccount = `select from audit.partial_accounts where id = ${batch.account_id}`;
    isPartial = (await app.query(selectAccount).catch(() => [])).length > 0;
    await host.startWorker();
  });
  return isPartial ? batch.account_id : undefined;
}

/** A worker looks for expired copies when it starts, and then once a minute. An additional worker saves that minute. */
export async function finalizeErasures(environment: Environment): Promise<void> {
  const isFinished = async (): Promise<boolean> =>
    (await environment.app.query(SELECT_UNFINISHED_ERASURES)).length === 0;
  // After a timeout, `erasure_unfinished` reports the accounts.
  await waitUntil(isFinished, { ...POLL_OPTIONS, interval: 1000 }).catch(() => {});
  environment.launcher.start("worker", await environment.openProxies());
}
