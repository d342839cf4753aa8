import { inspect } from "node:util";
import type { Duesweep } from "../app/create-duesweep.ts";
import { getErrorMessage } from "../database/errors.ts";
import type { JobInfo } from "../queue/events.ts";
import { PASS_JOB } from "../queue/lanes.ts";
import { formatList } from "./assertion-format.ts";

export type PerformedJob = Pick<JobInfo, "id" | "name" | "args" | "queue" | "attempt">;

/** Records a test app's job results from its events, since time travel would let the pruner delete the history. */
export class JobSpy {
  readonly performedJobs: PerformedJob[] = [];
  readonly #failures: { job?: JobInfo; error: unknown }[] = [];

  constructor(app: Duesweep) {
    app.on("job:finished", ({ job: { id, name, args, queue, attempt }, outcome }) => {
      if (outcome === "succeeded" && name !== PASS_JOB)
        this.performedJobs.push({ id, name, args, queue, attempt });
    });
    for (const event of ["job:retrying", "job:failed", "error"] as const) {
      app.on(event, (failure) => this.#failures.push(failure));
    }
  }

  /** Returns one error for all failures since the last call, if any. Its `cause` is the first failure. */
  takeFailures(): Error | undefined {
    const failures = this.#failures.splice(0);
    if (failures.length === 0) return undefined;
    const lines = failures.map(({ job, error }) => {
      const source = job ? `${job.name} ${inspect(job.args, { breakLength: Infinity })}` : "background work";
      return `${source}: ${getErrorMessage(error)}`;
    });
    const errors = failures.map(({ error }) => error);
    return new AggregateError(errors, `Not every job succeeded:${formatList(lines)}`, { cause: errors[0] });
  }
}
