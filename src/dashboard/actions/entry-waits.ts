import { findDynamicSchedule } from "../../app/admin-api.ts";
import type { AppContext } from "../../app/app-context.ts";
import type { Duesweep } from "../../app/create-duesweep.ts";
import { getInternals } from "../../app/internals.ts";
import { getDefaultQueue } from "../../app/settings.ts";
import { EntryRegistry } from "../../entries/entry-registry.ts";
import { findNextOpening } from "../../entries/trigger-entry.ts";
import { ReadContext } from "../../monitoring/read-context.ts";
import { ClusterState } from "../../monitoring/status/cluster-state.ts";
import { createCanRunPredicate } from "../../monitoring/status/queues.ts";
import { QueueSelector } from "../../queue/capabilities.ts";
import { formatRunLane } from "../../queue/lanes.ts";
import { toRecurringTask } from "../../scheduler/dynamic-schedules.ts";
import { formatInstants } from "../view/format.ts";

interface RunPlacement {
  name: string;
  lane: string;
  queue: string;
}

/** Returns a sentence, with a leading space, for each cause that delays the work of the entry `name`. */
export async function describeEntryWaits(app: Duesweep, name: string): Promise<string> {
  const { appContext, lifecycle } = getInternals(app);
  const registry = await EntryRegistry.load(appContext, lifecycle.runtime);
  const placement = await resolveRunPlacement(appContext, registry, name);
  const { lane, queue } = placement;
  const cluster = await ClusterState.read((await ReadContext.open(appContext)).createScope());
  const pauses = await appContext.pauseStore.listPauses();
  const opensAt = await findNextOpening(appContext, registry, name);
  const ruleProblem = cluster.isWaiting(name)
    ? ` ${name} has a rule conflict or a possible rename, so the work waits until that is resolved.`
    : registry.findEntry(name)?.rule && (await describeBrokenSweep(app, name));
  const sentences = [
    ruleProblem,
    describeUnservedQueue(cluster, queue) ?? (!ruleProblem && describeUnknownEntry(cluster, placement)),
    pauses.some((pause) => pause.kind === "lane" && pause.name === lane) &&
      ` ${name} is paused, so the work waits until it is resumed.`,
    pauses.some((pause) => pause.kind === "queue" && pause.name === queue) &&
      ` The queue ${queue} is paused, so the work waits until it is resumed.`,
    opensAt &&
      ` The sweep's window is closed, so the work waits until ${formatInstants(opensAt.toISOString())}. To run it now: duesweep run ${name}`,
  ];
  return sentences.filter(Boolean).join("");
}

/** The status also finds a rule that no running process has reported as broken. Its message is masked. */
async function describeBrokenSweep(app: Duesweep, name: string): Promise<string | undefined> {
  const [sweep] = (await app.status({ sweeps: [name], countUpTo: 1 })).sweeps;
  if (sweep?.state !== "broken") return undefined;
  const message = sweep.gaps.find(({ reason }) => reason === "error")?.message ?? "";
  return ` ${name} is broken, so no record is processed until it is fixed: ${message.replace(/\.?$/, ".")}`;
}

function describeUnservedQueue({ workers }: ClusterState, queue: string): string | undefined {
  if (!workers || workers.some(({ queues }) => new QueueSelector(queues).servesQueue(queue)))
    return undefined;
  return ` No running worker serves the queue ${queue}, so the work waits until one does.`;
}

function describeUnknownEntry({ workers }: ClusterState, placement: RunPlacement): string | undefined {
  if (!workers || workers.some((worker) => createCanRunPredicate(worker)(placement))) return undefined;
  return ` No worker on the queue ${placement.queue} has this entry or its job, so the work waits until one does.`;
}

async function resolveRunPlacement(
  { queueDatabase, settings }: AppContext,
  registry: EntryRegistry,
  name: string,
): Promise<RunPlacement> {
  const dynamicSchedule = await findDynamicSchedule(queueDatabase, name);
  if (dynamicSchedule) return toRecurringTask(dynamicSchedule).run(new Date()).placement;
  const { queue, jobName = "" } = registry.getEntry(name);

  return {
    name: jobName,
    lane: formatRunLane(name),
    queue: queue ?? getDefaultQueue(settings.jobs.get(jobName)),
  };
}
