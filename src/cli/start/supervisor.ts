import { setTimeout as sleep } from "node:timers/promises";
import { parseStartOptions } from "../../app/start-options.ts";
import { compileEntriesForStart } from "../../entries/compile-entries.ts";
import { ConfigError, DuesweepError } from "../../errors.ts";
import type { Health } from "../../monitoring/types.ts";
import { waitWithTimeout } from "../../util/timeout.ts";
import type { LoadedApp } from "../load-app.ts";
import type { ProcessRunner } from "./process-runner.ts";
import { type ChildOptions, SupervisedProcess } from "./supervised-process.ts";

const MIN_RESTART_DELAY_MS = 100;
const MAX_RESTART_DELAY_MS = 10_000;
const BACKOFF_RESET_UPTIME_MS = 10_000;
/** The time that a child has after the grace period to abort and requeue its jobs, before SIGKILL. */
const EXIT_TIMEOUT_MS = 10_000;

/**
 * Keeps one child process running for each element of `childOptionsList`, and restarts it with exponential
 * backoff. The supervisor itself runs neither the scheduler nor jobs.
 */
export class Supervisor implements ProcessRunner {
  readonly #appContext: LoadedApp["appContext"];
  readonly #childOptionsList: ChildOptions[];
  #children: SupervisedProcess[] = [];
  #isStopping = false;

  constructor({ appContext }: LoadedApp, childOptionsList: ChildOptions[]) {
    if (appContext.databases.some(({ isEmbedded }) => isEmbedded)) {
      throw new ConfigError(
        `An embedded database serves one process, but ${childOptionsList.length} are configured. ` +
          'Use a PostgreSQL server, or one worker with "processes: 1".',
      );
    }
    this.#appContext = appContext;
    this.#childOptionsList = childOptionsList;
  }

  async start(): Promise<void> {
    // Validates before forking, so that an error is reported once instead of by every child.
    await compileEntriesForStart(this.#appContext);
    await this.#appContext.waitUntilReady();
    if (this.#isStopping) return;
    process.once("exit", () => this.#signalAll("SIGKILL"));
    this.#children = this.#childOptionsList.map((childOptions) => new SupervisedProcess(childOptions));
    await Promise.all(
      this.#children.map(async (child, index) => {
        if (await child.started) void this.#restartOnExit(index);
        else if (!this.#isStopping)
          throw new DuesweepError(
            `Child process ${child.pid} ended with ${await child.exited} during startup.`,
          );
      }),
    );
  }

  async reload(): Promise<void> {
    await Promise.all(this.#children.map((child) => child.reload()));
  }

  async getHealth(): Promise<Health> {
    const problems = (await Promise.all(this.#children.map((child) => child.getHealthProblems()))).flat();
    return { ok: problems.length === 0, problems };
  }

  async stop(): Promise<void> {
    this.#isStopping = true;
    this.#signalAll("SIGTERM");
    const exited = Promise.all(this.#children.map((child) => child.exited));
    const gracePeriodMs = Math.max(
      ...this.#childOptionsList.map(({ role }) => parseStartOptions(role).gracePeriodMs),
    );
    if (await waitWithTimeout(gracePeriodMs + EXIT_TIMEOUT_MS, exited)) return;
    this.#signalAll("SIGKILL");
    await exited;
    throw new DuesweepError(
      `A child process did not stop in time (${gracePeriodMs + EXIT_TIMEOUT_MS} ms) and was killed. Its jobs run again after its lease expires.`,
    );
  }

  async #restartOnExit(index: number): Promise<void> {
    for (let waitMs = MIN_RESTART_DELAY_MS; ; waitMs = Math.min(waitMs * 2, MAX_RESTART_DELAY_MS)) {
      const { pid, exited } = this.#children[index] as SupervisedProcess;
      const startedAtMs = performance.now();
      const cause = await exited;
      if (this.#isStopping) return;
      if (performance.now() - startedAtMs > BACKOFF_RESET_UPTIME_MS) waitMs = MIN_RESTART_DELAY_MS;
      this.#appContext.settings.logger.warn("A process ended and will be replaced", { pid, cause, waitMs });
      await sleep(waitMs);
      if (this.#isStopping) return;
      this.#children[index] = new SupervisedProcess(this.#childOptionsList[index] as ChildOptions);
    }
  }

  #signalAll(signal: NodeJS.Signals): void {
    for (const child of this.#children) child.sendSignal(signal);
  }
}
