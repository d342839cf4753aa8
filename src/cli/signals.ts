import { isatty } from "node:tty";
import { EXIT_FAILURE } from "./exit.ts";

// Under npm or a supervisor, one Ctrl-C is delivered twice: by the terminal and by the parent process.
const DUPLICATE_SIGNAL_WINDOW_MS = 1000;
const STDERR_FD = 2;

/**
 * Resolves at the first SIGINT or SIGTERM. Another signal after `DUPLICATE_SIGNAL_WINDOW_MS` exits
 * immediately.
 */
export function waitForStopSignal(): Promise<NodeJS.Signals> {
  let firstSignalAtMs: number | undefined;
  return new Promise((resolve) => {
    const handleSignal = (signal: NodeJS.Signals): void => {
      firstSignalAtMs ??= performance.now();
      if (performance.now() - firstSignalAtMs > DUPLICATE_SIGNAL_WINDOW_MS) process.exit(EXIT_FAILURE);
      resolve(signal);
    };
    process.on("SIGINT", handleSignal).on("SIGTERM", handleSignal);
  });
}

/**
 * Calls `reload` on SIGHUP. A closed terminal also sends SIGHUP; that case is handled as SIGTERM, so that the
 * process does not keep running detached.
 */
export function onReloadSignal(reload: () => void): void {
  const hadTerminal = isatty(STDERR_FD);
  process.on("SIGHUP", () => {
    if (hadTerminal && !isatty(STDERR_FD)) process.emit("SIGTERM", "SIGTERM");
    else reload();
  });
}
