import { createPool } from "./databases.ts";

const TIMEOUT_MS = 2000;

// Without timeouts, the connections that a `silence` fault leaves unresponsive would fill the pool.
const pool = createPool({ max: 2, connectionTimeoutMillis: TIMEOUT_MS, query_timeout: TIMEOUT_MS });

/**
 * Commits a hold on a connection that duesweep does not know. The contract's handler awaits this, so the hold
 * always commits after the first check of the rule and before the handler returns.
 */
export async function commitLegalHold(contractId: number): Promise<void> {
  await pool.query("insert into legal_holds values ($1) on conflict do nothing", [contractId]);
}
