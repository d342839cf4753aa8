import type { Command } from "commander";
import { ConfigError } from "../../errors.ts";
import { findDefaultConfig, loadApp, withApp } from "../load-app.ts";
import { type AppOptions, createAppCommand, createIntegerParser, formatExamples } from "../options.ts";
import { print } from "../output.ts";

interface Options extends AppOptions {
  sql?: true;
  schema?: string;
  from?: number;
}

export const migrateCommand: Command = createAppCommand("migrate")
  .summary("create or upgrade duesweep's own tables")
  .description(
    'Create or upgrade duesweep\'s own tables. "start" and "run" do so too, unless migrate is false.',
  )
  .option("--sql", "print the SQL and apply nothing; needs no connection")
  .option("--schema <name>", "with --sql: the schema, so that the app is not loaded")
  .option(
    "--from <version>",
    "with --sql: leave out the migrations up to this version",
    createIntegerParser(0, 9999),
  )
  .addHelpText("after", formatExamples("migrate", "migrate --sql --schema duesweep > duesweep.sql"))
  .action(async (options: Options) => {
    if (options.sql) return printSql(options);
    if (options.schema !== undefined || options.from !== undefined) {
      throw new ConfigError(
        "--schema and --from require --sql. Otherwise they come from the app's options and its database.",
      );
    }
    const appliedNames = await withApp(options, ({ app }) => app.migrate());
    print(appliedNames.map((name) => `Applied ${name}`).join("\n") || "The schema is up to date.");
  });

async function printSql(options: Options): Promise<void> {
  const schema = await resolveSchema(options);
  const { buildMigrationSql } = await import("../../database/migrator.ts");
  console.log(buildMigrationSql(schema, options.from));
}

async function resolveSchema(options: Options): Promise<string> {
  const readsAppConfig =
    options.schema === undefined && (options.config ?? findDefaultConfig()) !== undefined;
  if (readsAppConfig) return (await loadApp(options)).appContext.settings.schema;
  const { parseSettings } = await import("../../app/settings.ts");
  return parseSettings({ database: undefined, schema: options.schema }).schema;
}
