import { type BackendFactory, type IQueueBackend, Queue, Worker } from "bullmq";
import type { JobArgs, PeerQueue } from "../adapter.ts";

/** BullMQ has the same API for its PostgreSQL and Redis backends. */
export async function openBullQueue<Connection extends object>(
  backend: BackendFactory<IQueueBackend, Connection>,
  connection: Connection,
  concurrency: number,
): Promise<PeerQueue> {
  const queue = new Queue("task", { connection, defaultJobOptions: { removeOnComplete: true } }, backend);
  await queue.waitUntilReady();
  let worker: { close(): Promise<void> } | undefined;
  return {
    enqueue: (args) => queue.add("task", args),
    enqueueMany: (argsList) => queue.addBulk(argsList.map((data) => ({ name: "task", data }))),
    enqueueUnique: (argsList) =>
      queue.addBulk(argsList.map((data) => ({ name: "task", data, opts: { jobId: `record-${data.n}` } }))),
    async startWorker(handler) {
      const processJob = async (job: { data: JobArgs }): Promise<void> => handler(job.data);
      worker = new Worker("task", processJob, { connection, concurrency }, backend);
    },
    countLiveJobs: () => queue.getJobCountByTypes("waiting", "active", "delayed", "failed"),
    async close() {
      await worker?.close();
      await queue.close();
    },
  };
}
