import { getLaneOwner, isRoutedByJobName } from "../../queue/lanes.ts";
import { formatSeconds } from "../../util/format.ts";
import type { ProcessStatus, Status, UnknownJobs } from "../types.ts";

const MAX_NAMED_JOBS = 10;

/** The queues that a worker serves, each with its weight if it has one. */
export function formatServedQueues({ queues, queueWeights }: ProcessStatus): string {
  return queues.map((queue) => (queueWeights ? `${queue}=${queueWeights[queue]}` : queue)).join(", ");
}

/** One warning for each live process that has long-running jobs. */
export function listLongRunningJobWarnings({ processes }: Pick<Status, "processes">): string[] {
  return processes.flatMap(({ alive, host, pid, longRunningJobs }) => {
    if (!alive || longRunningJobs.length === 0) return [];
    const jobs = longRunningJobs
      .slice(0, MAX_NAMED_JOBS)
      .map(({ id, name, seconds }) => `${name} (job ${id}, ${formatSeconds(seconds)})`);
    const suffix = longRunningJobs.length > MAX_NAMED_JOBS ? ", and more" : "";
    return `Long-running jobs hold worker slots of ${host}:${pid}: ${jobs.join(", ")}${suffix}.`;
  });
}

/** What the running workers lack to run these jobs. */
export function describeUnknownJobs({ name, lane, queue, reason }: UnknownJobs): string {
  const entryName = isRoutedByJobName(lane) ? undefined : getLaneOwner(lane);
  const subject = entryName === undefined ? `the job ${name}` : `the entry ${entryName}`;
  return reason === "unserved_queue"
    ? `No running worker serves the queue ${queue}, which ${subject} uses`
    : `No worker of the queue ${queue} knows ${subject}`;
}
