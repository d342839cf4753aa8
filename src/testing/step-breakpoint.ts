import type { ClaimedJob } from "../queue/claimed-job.ts";
import { createStoppingError } from "../queue/worker/attempt.ts";
import type { StepHooks } from "../queue/worker/job-context.ts";

export interface BreakpointLocation {
  jobName: string;
  stepName: string;
  /** The number of checkpoints after which the job stops. Zero stops it before the step's callback. */
  checkpointCount: number;
}

/** Stops a resumable job at a step, as a deploy would. */
export class StepBreakpoint {
  readonly startedStepNames = new Set<string>();
  wasHit = false;
  readonly #location: BreakpointLocation;
  readonly #stopWorker: () => void;
  #remainingCheckpointCount: number;

  /** `stopWorker` prevents the worker from claiming the released job again. */
  constructor(location: BreakpointLocation, stopWorker: () => void) {
    this.#location = location;
    this.#stopWorker = stopWorker;
    this.#remainingCheckpointCount = location.checkpointCount;
  }

  /** Sets the breakpoint in `hooks` until the result is disposed. */
  install(hooks: StepHooks): Disposable {
    hooks.beforeStep = hooks.afterCheckpoint = (job, stepName) => this.#throwIfHit(job, stepName);
    return {
      [Symbol.dispose]: () => {
        hooks.beforeStep = hooks.afterCheckpoint = undefined;
      },
    };
  }

  #throwIfHit(job: ClaimedJob, stepName: string): void {
    if (job.name !== this.#location.jobName) return;
    this.startedStepNames.add(stepName);
    if (stepName !== this.#location.stepName || this.#remainingCheckpointCount-- > 0) return;
    this.wasHit = true;
    this.#stopWorker();
    throw createStoppingError();
  }
}
