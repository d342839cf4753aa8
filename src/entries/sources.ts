import type { RecurringConfig } from "../config/recurring-config.ts";
import type { Database } from "../database/database.ts";
import { FIRST_RELEASED_VERSION, readSchemaVersion } from "../database/migrator.ts";
import { type Sql, sql } from "../database/sql.ts";
import { ConfigError } from "../errors.ts";
import { IS_LEASE_EXPIRED } from "../queue/store/process-store.ts";
import type { Rule } from "../sweeps/rule/rule.ts";
import type { CompileDependencies, CompiledConfig } from "./compile-entries.ts";
import { buildProcessMetadata, type ProcessMetadata, type ProcessRole } from "./process-metadata.ts";

export interface RegistryDependencies extends CompileDependencies {
  queueDatabase: Database;
}

/** The configuration that this process is running, once it has been started. */
export interface LocalProcess {
  config: CompiledConfig;
  startOptions: ProcessRole;
}

export interface StoredSchedule {
  name: string;
  schedule: string;
  timeZone: string;
  kind: "sweep" | "task" | "added";
}

/** All sources from which `EntryRegistry` resolves the entries. */
export interface EntrySources {
  /** recurring.yml on disk, or the reason that it cannot be loaded. Undefined under `recurring: false`. */
  file: RecurringConfig | ConfigError | undefined;
  /** Set if this process is running entries. */
  localMetadata: ProcessMetadata | undefined;
  /** The metadata of the live processes that run a recurring.yml, newest first. */
  processMetadata: ProcessMetadata[];
  /** The last agreed rule of each sweep. */
  storedRules: Map<string, Rule>;
  storedSchedules: Map<string, StoredSchedule>;
}

/** Returns no rows if the database has no duesweep tables. */
export type SourceQuery = <Row>(database: Database, statement: Sql) => Promise<Row[]>;

/** Reads only columns of the first released schema, so that it works before a migration. */
export async function readEntrySources(
  dependencies: RegistryDependencies,
  localProcess: LocalProcess | undefined,
  query: SourceQuery = queryIfMigrated,
): Promise<EntrySources> {
  const { queueDatabase: database, appDatabase } = dependencies;
  const file = loadFile(dependencies);
  const [processes, rules, schedules] = await Promise.all([
    query<{ declaration: ProcessMetadata }>(
      database,
      sql`select declaration from ${database.schema}.processes where not (${IS_LEASE_EXPIRED}) order by id desc`,
    ),
    query<{ name: string; rule: Rule }>(
      appDatabase,
      sql`select name, rule from ${appDatabase.schema}.sweeps where rule is not null order by name`,
    ),
    query<StoredSchedule>(
      database,
      sql`
        select name, schedule, time_zone as "timeZone",
          case when definition is not null then 'added' when revision is null then 'task' else 'sweep' end as kind
        from ${database.schema}.ticks order by name`,
    ),
  ]);
  return {
    file,
    localMetadata:
      localProcess?.config.recurring &&
      buildProcessMetadata(dependencies, localProcess.config, localProcess.startOptions),
    processMetadata: processes.map(({ declaration }) => declaration).filter(({ rules }) => rules),
    storedRules: new Map(rules.map(({ name, rule }) => [name, rule])),
    storedSchedules: new Map(schedules.map((schedule) => [schedule.name, schedule])),
  };
}

async function queryIfMigrated<Row>(database: Database, statement: Sql): Promise<Row[]> {
  const version = await readSchemaVersion(database, database.enqueuePool);
  return version < FIRST_RELEASED_VERSION ? [] : database.enqueuePool.query<Row>(statement);
}

function loadFile(dependencies: RegistryDependencies): EntrySources["file"] {
  try {
    return dependencies.readRecurring();
  } catch (error) {
    if (error instanceof ConfigError) return error;
    throw error;
  }
}
