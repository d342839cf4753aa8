import { toFailedCheck } from "../monitoring/check-file.ts";
import type { Check, CheckProblem } from "../monitoring/types.ts";
import { QueueSelector } from "../queue/capabilities.ts";
import { loadWorkerGroups } from "./start/process-roles.ts";

/**
 * Adds the errors of queue.yml to `check`, and a warning for each entry on a queue that its workers do not serve.
 * Without `getJobQueue`, the queue of an entry that leaves it to its job is unknown.
 */
export function checkQueueFile(
  check: Check,
  queueFile: string | undefined,
  env: string | undefined,
  getJobQueue?: (jobName: string) => string | undefined,
): Check {
  let selectors: QueueSelector[];
  try {
    selectors = loadWorkerGroups({ queueFile }, env).map(({ queues }) => new QueueSelector(queues));
  } catch (error) {
    return { ...check, ok: false, problems: [...check.problems, ...toFailedCheck(error).problems] };
  }
  const warnings = check.entries.flatMap(({ name, job, queue: entryQueue }): CheckProblem[] => {
    const queue = entryQueue ?? (job === null ? "default" : getJobQueue?.(job));
    if (queue === undefined || selectors.some((selector) => selector.servesQueue(queue))) return [];
    const message = `${name}: No worker of queue.yml serves its queue "${queue}". Add it to a worker's "queues".`;
    return [{ level: "warning", kind: "queue", entry: name, message, fix: null }];
  });
  return { ...check, problems: [...check.problems, ...warnings] };
}
