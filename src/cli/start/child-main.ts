// The entry point of a supervised process.
import { once } from "node:events";
import { runAndExit } from "../exit.ts";
import { withApp } from "../load-app.ts";
import { waitForStopSignal } from "../signals.ts";
import type { ChildOptions, IpcHealthResponse, IpcRequest } from "./supervised-process.ts";

const { role, ...options } = JSON.parse(process.argv[2] as string) as ChildOptions;

// The IPC channel closes whenever the supervisor exits, including by SIGKILL, so no child is orphaned.
const stopRequested = Promise.race([waitForStopSignal(), once(process, "disconnect")]);
// Ignores SIGHUP: one sent to the process group also reaches the supervisor, which requests the reload.
process.on("SIGHUP", () => {});

function sendHealth(health: IpcHealthResponse): void {
  process.send?.(health, () => {});
}

await runAndExit(() =>
  withApp(options, async (loaded) => {
    const { createInProcessRunner } = await import("./process-runner.ts");
    if (!process.connected) return;
    const runner = createInProcessRunner(loaded, role);
    await runner.start();
    process.on("message", (request: IpcRequest) =>
      request === "reload" ? runner.reload() : runner.getHealth().then(sendHealth),
    );
    sendHealth({ ok: true, problems: [] });
    await stopRequested;
  }),
);
