import type { Command } from "commander";
import { type AppOptions, createAppCommand } from "../options.ts";

export const initCommand: Command = createAppCommand("init")
  .summary("write a small working config, with a sample sweep")
  .description(
    "Write config/duesweep.ts and config/recurring.yml, and create a sample table in an embedded database " +
      "under .duesweep/. Installs PGlite, the embedded database, if it is missing. Overwrites nothing.",
  )
  .option("--no-install", "do not run the package manager; print the install command")
  .action(async (options: AppOptions & { install: boolean }) => {
    const { scaffoldProject } = await import("../scaffold.ts");
    await scaffoldProject(options);
  });
