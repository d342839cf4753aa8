import type { Command } from "commander";
import type { Duesweep } from "../../app/create-duesweep.ts";
import type { ServedDashboard, ServeOptions } from "../../dashboard/index.ts";
import { withApp } from "../load-app.ts";
import { type AppOptions, createAppCommand, parsePort } from "../options.ts";
import { print } from "../output.ts";
import { waitForStopSignal } from "../signals.ts";

interface Options extends AppOptions {
  port?: number;
  readOnly?: true;
}

export const dashboardCommand: Command = createAppCommand("dashboard")
  .summary("serve the dashboard on loopback")
  .description(
    "Serve the dashboard on 127.0.0.1, and print a link that signs in one browser, once. Runs no jobs.",
  )
  .option("--port <port>", "the port to listen on (default: a free port)", parsePort)
  .option("--read-only", "show everything, and change nothing")
  .action(({ port, readOnly, ...options }: Options) =>
    withApp(options, async ({ app }) => {
      // Fails at startup on an unreachable database or an outdated schema, instead of on every page.
      await app.status({ sweeps: [] });
      const stopRequested = waitForStopSignal();
      const server = await startDashboardServer(app, { port, readOnly });
      await stopRequested;
      await server.stop();
    }),
  );

/** Serves the dashboard and prints a one-time sign-in link. Prints a new link after each sign-in. */
export async function startDashboardServer(app: Duesweep, options: ServeOptions): Promise<ServedDashboard> {
  const { serveDashboard } = await import("../../dashboard/index.ts");
  const onSignIn = (): void => print(`For another browser: ${server.link()}`);
  const server = await serveDashboard(app, { ...options, onSignIn });
  print(`Dashboard: ${server.link()}`);
  return server;
}
