import { Logger, makeWorkerUtils, type Runner, run } from "graphile-worker";
import { countRows } from "../../../fixture/measurement.ts";
import type { JobArgs } from "../adapter.ts";
import { createPeerAdapter } from "../peer-sweep.ts";

const SETTINGS = {
  enqueue: { maxPoolSize: 32 },
  throughput: { concurrentJobs: 24, maxPoolSize: 26, localQueue: { size: 2000 }, completeJobBatchDelay: 0 },
  sweep: { concurrentJobs: 10, localQueue: { size: 500 }, completeJobBatchDelay: 50 },
  latency: { concurrentJobs: 1 },
};

export default createPeerAdapter(async (context, tuning) => {
  const options = {
    // The default logger writes a line for each job.
    logger: new Logger(() => () => {}),
    preset: { worker: { connectionString: context.databaseUrl, ...SETTINGS[tuning] } },
  };
  const utils = await makeWorkerUtils(options);
  await utils.migrate();
  let runner: Runner | undefined;
  return {
    enqueue: (args) => utils.addJob("task", args),
    enqueueMany: (argsList) => utils.addJobs(argsList.map((payload) => ({ identifier: "task", payload }))),
    enqueueUnique: (argsList) =>
      utils.addJobs(
        argsList.map((payload) => ({ identifier: "task", payload, jobKey: `record-${payload.n}` })),
      ),
    async startWorker(handler) {
      runner = await run({ ...options, crontab: "", taskList: { task: (args) => handler(args as JobArgs) } });
    },
    countLiveJobs: () => countRows(context.pool, "graphile_worker._private_jobs"),
    async close() {
      await runner?.stop();
      await utils.release();
    },
  };
});
