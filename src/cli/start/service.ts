import { watchFile } from "node:fs";
import type { Health } from "../../monitoring/types.ts";
import { startDashboardServer } from "../commands/dashboard.ts";
import type { LoadedApp } from "../load-app.ts";
import type { AppOptions } from "../options.ts";
import { onReloadSignal, waitForStopSignal } from "../signals.ts";
import { startMetricsServer } from "./metrics-server.ts";
import { type ProcessFlags, resolveProcessRoles } from "./process-roles.ts";
import { createInProcessRunner } from "./process-runner.ts";
import { Supervisor } from "./supervisor.ts";

export interface StartFlags extends AppOptions, ProcessFlags {
  watch?: true;
  dashboard?: true | number;
  metrics?: number;
  metricsHost: string;
}

const NOT_STARTED_HEALTH: Health = { ok: false, problems: ["The process has not started yet."] };
/** Below Prometheus's default `scrape_timeout` of 10 seconds. */
const SCRAPE_TIME_LIMIT = "5 seconds";

// Polling detects an atomic rename, a replaced symlink and a change in a container mount; fs.watch does not.
const WATCH_POLL_INTERVAL_MS = 100;
// A partially written file can be valid YAML without its `where`, so a reload waits until writes have
// stopped.
const WATCH_DEBOUNCE_MS = 300;

/** Implements `duesweep start`: runs the scheduler and the workers until SIGINT or SIGTERM. */
export async function runService(loaded: LoadedApp, flags: StartFlags): Promise<void> {
  const { app, appContext } = loaded;
  const { logger, env } = appContext.settings;
  const recurring = appContext.readRecurring();
  const childOptionsList = resolveProcessRoles(flags, env).map((role) => ({
    role,
    config: flags.config,
    env,
  }));
  const runner =
    childOptionsList.length > 1
      ? new Supervisor(loaded, childOptionsList)
      : createInProcessRunner(loaded, childOptionsList[0]?.role ?? {});
  let isStarted = false;
  // Before the first line of output, after which a signal must stop the process gracefully.
  const stopRequested = waitForStopSignal();

  // Binds the ports before any job runs, so that a port in use fails the command without side effects.
  if (flags.metrics !== undefined) {
    const getHealth = async (): Promise<Health> => (isStarted ? runner.getHealth() : NOT_STARTED_HEALTH);
    const url = await startMetricsServer(
      { metrics: () => app.metrics({ timeLimit: SCRAPE_TIME_LIMIT }), health: getHealth },
      flags.metrics,
      flags.metricsHost,
    );
    logger.info("Serving /metrics and /health", { url });
  }
  if (flags.dashboard !== undefined)
    await startDashboardServer(app, { port: flags.dashboard === true ? 0 : flags.dashboard });

  onReloadSignal(() => runner.reload());
  if (flags.watch && recurring) watchForChanges(recurring.path, () => runner.reload());
  try {
    isStarted = await Promise.race([runner.start().then(() => true), stopRequested.then(() => false)]);
    const { env: section, entries = [] } = recurring ?? {};
    if (isStarted)
      logger.info("Started", {
        pid: process.pid,
        env: section,
        entries: entries.length,
        processes: childOptionsList.length,
      });
    logger.info("Stopping once running jobs have ended. A second signal stops at once", {
      signal: await stopRequested,
    });
  } finally {
    await runner.stop();
  }
  logger.info("Stopped");
}

function watchForChanges(path: string, onChange: () => void): void {
  let timer: NodeJS.Timeout | undefined;
  watchFile(path, { interval: WATCH_POLL_INTERVAL_MS }, () => {
    clearTimeout(timer);
    timer = setTimeout(onChange, WATCH_DEBOUNCE_MS);
  });
}
