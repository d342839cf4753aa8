import { formatCompactSeconds } from "../../util/format.ts";
import type { Status } from "../types.ts";

/** One sentence for each throttled sweep, or one that says that the lag cannot be read. */
export function listReplicationWarnings({
  replication,
  sweeps,
}: Pick<Status, "replication" | "sweeps">): string[] {
  if (!replication) return [];
  const { standby, lagSeconds } = replication;
  if (lagSeconds === null)
    return [
      "No sweep can be throttled, because the role cannot see the replication lag. Grant it pg_read_all_stats.",
    ];
  return sweeps
    .filter(({ throttled }) => throttled)
    .map(
      ({ name }) =>
        `${name} is throttled, because the standby "${standby}" lags by ${formatCompactSeconds(lagSeconds)}.`,
    );
}
