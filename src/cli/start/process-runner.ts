import type { Duesweep } from "../../app/create-duesweep.ts";
import type { StartOptions } from "../../app/start-options.ts";
import { getErrorMessage } from "../../database/errors.ts";
import type { Health } from "../../monitoring/types.ts";
import type { LoadedApp } from "../load-app.ts";

/**
 * Runs the scheduler and the workers for `start`, either in this process or in supervised child processes.
 */
export interface ProcessRunner extends Pick<Duesweep, "stop"> {
  start(): Promise<void>;
  /** Logs the result, and never rejects. */
  reload(): Promise<void>;
  getHealth(): Promise<Health>;
}

export function createInProcessRunner({ app, appContext }: LoadedApp, role: StartOptions): ProcessRunner {
  const { logger } = appContext.settings;
  return {
    start: () => app.start(role),
    stop: () => app.stop(),
    getHealth: () => app.health(),
    reload: () =>
      app.reload().then(
        () => logger.info("Reloaded the rules", { pid: process.pid }),
        (error: unknown) =>
          logger.error(`The reload failed, so the previous rules stay active: ${getErrorMessage(error)}`),
      ),
  };
}
