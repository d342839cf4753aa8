import type { CompiledConfig } from "../entries/compile-entries.ts";
import type { ProcessMetadata } from "../entries/process-metadata.ts";
import type { ErrorReporter } from "../errors.ts";
import { QueueSelector } from "../queue/capabilities.ts";
import type { ProcessStore } from "../queue/store/process-store.ts";
import type { Logger } from "../util/logger.ts";
import { PollingLoop, type Service } from "../util/polling-loop.ts";

interface Dependencies {
  processStore: ProcessStore;
  logger: Logger;
  reportError: ErrorReporter;
}

/** Lets the other processes of a deploy register. */
const CONFIRMATION_DELAY_MS = 3000;
const POLL_INTERVAL_MS = 60_000;

/** Warns once of each entry whose queue no live worker has served in two consecutive polls. */
export function createUnservedQueueMonitor(
  { processStore, logger, reportError }: Dependencies,
  getConfig: () => CompiledConfig,
): Service {
  let pollCounts = new Map<string, number>();
  const poll = async (): Promise<number> => {
    const { entries } = getConfig();
    if (entries.size === 0) return POLL_INTERVAL_MS;
    const selectors = (await processStore.listProcesses<ProcessMetadata>())
      .filter(({ expired, declaration }) => !expired && declaration.worker)
      .map(({ declaration }) => new QueueSelector(declaration.queues));
    const previousCounts = pollCounts;
    pollCounts = new Map();
    for (const [name, { task }] of entries) {
      const { queue } = task.run(new Date()).placement;
      if (selectors.some((selector) => selector.servesQueue(queue))) continue;
      pollCounts.set(name, (previousCounts.get(name) ?? 0) + 1);
      if (pollCounts.get(name) === 2)
        logger.warn("No running worker serves an entry's queue", { entry: name, queue });
    }
    return pollCounts.values().some((count) => count === 1) ? CONFIRMATION_DELAY_MS : POLL_INTERVAL_MS;
  };
  return new PollingLoop(poll, (error) => reportError("Unserved queue monitor", error));
}
