// What has happened to one record, from the job history, the handled pages and the audit log.

import { sql } from "../database/sql.ts";
import { formatRecordLane } from "../queue/lanes.ts";
import { findPagesWithKey } from "../sweeps/inspection/history-queries.ts";
import { listRecordOutcomes } from "../sweeps/record/record-outcomes.ts";
import { formatRowCounts } from "../util/format.ts";
import type { PartialResultScope } from "./read-context.ts";
import { resolveKeyAliases } from "./schemas/key-aliases.ts";
import type { AuditEntry, RecordEvent, Why } from "./types.ts";

export interface RecordHistory extends Pick<Why, "history" | "audit"> {
  isHistoryComplete: boolean;
}

type StoredEvent = Omit<RecordEvent, "at"> & { at: Date };

export const MAX_EVENTS = 50;
/** The longest time from the start of a record's transaction to the completion of its job that counts as one event. */
const MAX_COMPLETION_DELAY_MS = 3600_000;

export async function readRecordHistory(
  scope: PartialResultScope,
  name: string,
  key: string,
): Promise<RecordEvent[]> {
  const events: StoredEvent[] = [];
  for (const { key: storedKey, since, until } of await scope.tryReadList("history", () =>
    resolveKeyAliases(scope, key),
  )) {
    const keyEvents = await readEvents(scope, name, storedKey);
    events.push(...keyEvents.filter(({ at }) => (!since || at >= since) && (!until || at < until)));
  }
  return events
    .sort((a, b) => b.at.getTime() - a.at.getTime())
    .slice(0, MAX_EVENTS)
    .map((event) => ({ ...event, at: event.at.toISOString() }));
}

async function readEvents(scope: PartialResultScope, name: string, key: string): Promise<StoredEvent[]> {
  const events: StoredEvent[] = [];
  const pages = await scope.tryReadList("handled pages", () =>
    findPagesWithKey(scope.sweepTables, name, key, MAX_EVENTS),
  );
  for (const at of pages) events.push({ at, outcome: "handled", jobId: null, error: null });
  const outcomes = await scope.tryReadList("record outcomes", () =>
    listRecordOutcomes(scope.sweepTables, name, key, MAX_EVENTS),
  );
  // An outcome that has a job is listed with that job below.
  for (const { at, outcome, jobId } of outcomes)
    if (jobId === null) events.push({ at, outcome, jobId, error: null });

  const { schema, indexScanSession } = scope.queueTables;
  // The first three conditions match the partial index `finished_jobs_records`.
  const jobs = await scope.tryReadList("history", () =>
    indexScanSession.query<StoredEvent>(sql`
      select finished_at as at, case outcome when 'succeeded' then 'handled' else outcome end as outcome, id as "jobId",
        errors -> -1 ->> 'message' as error
      from (
        select * from ${schema}.finished_jobs
        where lane >= 'record:' and lane < 'record;' and left(args ->> 'key', 200) collate "C" = left(${key}, 200)
        offset 0) jobs
      where lane = ${formatRecordLane(name)} and args ->> 'key' = ${key}
      order by finished_at desc limit ${MAX_EVENTS}`),
  );
  return [...events, ...jobs];
}

/** Adds an event for each of `audit` that `history` lacks. Both lists are newest first. */
export function addAuditEvents(history: RecordEvent[], audit: AuditEntry[]): RecordEvent[] {
  const unmatchedEvents = new Set(history);
  const auditEvents = audit.flatMap(({ at, outcome }): RecordEvent[] => {
    const sameEvent = unmatchedEvents.values().find((event) => {
      const delayMs = Date.parse(event.at) - Date.parse(at);
      return event.outcome === outcome && delayMs >= 0 && delayMs <= MAX_COMPLETION_DELAY_MS;
    });
    return sameEvent && unmatchedEvents.delete(sameEvent) ? [] : [{ at, outcome, jobId: null, error: null }];
  });
  return [...history, ...auditEvents]
    .sort((a, b) => Date.parse(b.at) - Date.parse(a.at))
    .slice(0, MAX_EVENTS);
}

export function formatMissingRowHistory({ history, audit, isHistoryComplete }: RecordHistory): string {
  const handled = history.find(({ outcome }) => outcome === "handled");
  const auditEntry = audit.find(({ outcome }) => outcome === "handled");
  // An audit entry may predate the event, if `audit_for` has since been removed.
  if (
    handled &&
    auditEntry &&
    Date.parse(handled.at) - Date.parse(auditEntry.at) <= MAX_COMPLETION_DELAY_MS
  ) {
    const rowCounts = formatRowCounts(auditEntry.rowCounts);
    return `The sweep handled it at ${auditEntry.at}${rowCounts && ` (${rowCounts})`}.`;
  }
  if (handled) return `The sweep handled it at ${handled.at}.`;
  return isHistoryComplete
    ? "The history that is kept does not show the sweep handling it."
    : "The history could be searched only in part.";
}
