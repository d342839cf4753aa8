import type pg from "pg";
import { BatchQuery } from "./driver/batch-query.ts";
import { isHandlerQuery } from "./driver/handler-query.ts";
import { onQuery } from "./driver/pg-client.ts";
import { prependConnectHook } from "./driver/pool-internals.ts";
import { CLOCK_OFFSET_SETTING } from "./now-sql.ts";
import { join, literal, markPrepared, type Sql, type Statement, sql, textArray } from "./sql.ts";

interface SettingsSnapshot {
  sessionUser: string;
  role: string;
  isSuperuser: boolean;
  /** Name and value of each setting that `RESET ALL` would lose. */
  settings: [string, string][];
}

/** Statements that return a connection to its own settings, whatever a handler has set. */
export interface SessionSettings {
  /** Restores every setting. They run before the commit, so that nothing reaches a pooler's next client. */
  restore: Statement[];
  /** Switches to the connection's own role until `switchToHandlerRole`. */
  switchToOwnRole: Statement;
  switchToHandlerRole: Statement;
}

interface StatementExecutor {
  query<Result>(statement: Statement): Promise<Result[]>;
}

const CUSTOM_SETTING_NAME = /[a-z_][\w$]*(?:\.[a-z_][\w$]*)+/g;
const SETTING_IN_FUNCTION = String.raw`(?:set_config\s*\(\s*'+|set\s+(?:session\s+)?)([a-z_][\w$]*(?:\.[a-z_][\w$]*)+)`;
const CHANGES_SETTING = /(?:^|;)\s*(?:re)?set\b|\bset_config\b/i;

// Deferred triggers would otherwise run at the commit, without the role and settings that the handler chose.
export const RUN_DEFERRED_TRIGGERS: Sql = markPrepared(sql`set constraints all immediate`);
const SWITCH_TO_HANDLER_ROLE = markPrepared(sql`
  select pg_catalog.set_config('session_authorization', pg_catalog.current_setting('duesweep.handler_user'), true),
    pg_catalog.set_config('role', pg_catalog.current_setting('duesweep.handler_role'), true)`);

const trackers = new WeakMap<pg.ClientBase, SettingsTracker>();

/** Tracks each new connection of `pool` from before its `connect` listeners run. */
export function trackSessionSettings(pool: pg.Pool): void {
  prependConnectHook(pool, getSettingsTracker);
}

export function getSettingsTracker(client: pg.ClientBase): SettingsTracker {
  return trackers.getOrInsertComputed(client, () => new SettingsTracker(client));
}

/**
 * Determines one connection's own settings. `RESET ALL` restores startup options and the role's and database's
 * defaults, but not what a `connect` listener or the test clock has set. PostgreSQL cannot list custom settings
 * such as `app.tenant`, so their names are collected from those callers' queries and from function bodies.
 */
export class SettingsTracker {
  /** Undefined until they have been read, and again after an external query may have changed them. */
  settings: SessionSettings | undefined;
  /** Counts the queries that neither duesweep nor a handler has sent, such as a `connect` listener's. */
  externalQueryCount = 0;
  readonly #customNames = new Set([CLOCK_OFFSET_SETTING]);
  #isInitializing = true;

  constructor(client: pg.ClientBase) {
    onQuery(client, (args) => {
      if (!(args[0] instanceof BatchQuery || isHandlerQuery(args[0]))) this.#recordExternalQuery(args);
    });
  }

  /** Reads the settings. `connection` must not be in a transaction. */
  async readSettings(connection: StatementExecutor, schema: Sql): Promise<SessionSettings> {
    for (;;) {
      const queryCount = this.externalQueryCount;
      const [snapshot] = await connection.query<SettingsSnapshot>(buildSnapshotQuery([...this.#customNames]));
      // An async listener sends its next query when the previous one has finished.
      if (queryCount !== this.externalQueryCount) continue;
      this.#isInitializing = false;
      this.settings = buildSessionSettings(schema, snapshot as SettingsSnapshot);
      return this.settings;
    }
  }

  #recordExternalQuery([query, values]: unknown[]): void {
    const config = (typeof query === "string" ? { text: query } : query) as pg.QueryConfig | undefined;
    this.externalQueryCount++;
    if (!this.#isInitializing && !CHANGES_SETTING.test(config?.text ?? "")) return;
    this.settings = undefined;
    for (const source of [config?.text, config?.values, values].flat()) {
      if (typeof source !== "string") continue;
      const names = source.toLowerCase().replaceAll('"', "").match(CUSTOM_SETTING_NAME);
      for (const name of names ?? []) this.#customNames.add(name);
    }
  }
}

function buildSnapshotQuery(customNames: string[]): Statement {
  const { text, values } = sql`
    with listed as materialized (select name, source from pg_settings), names as (
      select name from listed where source = 'session' and name !~ '^transaction_(isolation|read_only|deferrable)'
      union (
        select unnest(${textArray(customNames)})
        union
        select (regexp_matches(
          replace(lower(coalesce(pg_get_function_sqlbody(oid), prosrc)), '"', ''), ${SETTING_IN_FUNCTION}, 'g'))[1]
        -- 16384 is the first OID of objects that are not built in.
        from pg_proc where oid >= 16384
        except select lower(name) from listed))
    select session_user::text as "sessionUser", current_setting('role') as role,
      current_setting('is_superuser')::boolean as "isSuperuser",
      (select coalesce(json_agg(json_build_array(name, value)), '[]')
        from (select name, current_setting(name, true) as value from names offset 0) found
        where value is not null) as settings`;
  return { text, values, settingsAccess: "read" };
}

function buildSessionSettings(schema: Sql, snapshot: SettingsSnapshot): SessionSettings {
  const { sessionUser, role, isSuperuser } = snapshot;
  // Before 15.9, 16.5 and 17.1, setting `session_authorization` leaves `role` at the handler's value.
  const buildSetIdentitySql = (isLocal: Sql): Sql => sql`
    pg_catalog.set_config('session_authorization', ${literal(sessionUser)}, ${isLocal}),
    pg_catalog.set_config('role', ${literal(role)}, ${isLocal})`;
  // A listener may have changed a privileged setting before it switched to an unprivileged role.
  const settings =
    role === "none" || isSuperuser
      ? snapshot.settings
      : [["role", "none"], ...snapshot.settings, ["role", role]];
  const buildArraySql = (index: 0 | 1): Sql =>
    sql`array[${join(
      settings.map((setting) => literal(setting[index] as string)),
      ", ",
    )}]::pg_catalog.text[]`;
  const { text, values } = sql`select ${schema}.restore_settings(${buildArraySql(0)}, ${buildArraySql(1)})`;
  return {
    restore: [
      RUN_DEFERRED_TRIGGERS,
      // A statement of its own, since the handler's role may lack USAGE on `schema`.
      markPrepared(sql`select ${buildSetIdentitySql(sql`false`)}`),
      { text, values, shouldPrepare: true, settingsAccess: "reset" },
    ],
    switchToOwnRole: markPrepared(sql`
      select pg_catalog.set_config('duesweep.handler_user', session_user, true),
        pg_catalog.set_config('duesweep.handler_role', pg_catalog.current_setting('role'), true),
        ${buildSetIdentitySql(sql`true`)}`),
    switchToHandlerRole: SWITCH_TO_HANDLER_ROLE,
  };
}

/** Citus then sends each later SET LOCAL of the transaction to its worker nodes. Other servers ignore the setting. */
export const FORWARD_SET_LOCAL: Sql = sql`set local citus.propagate_set_commands = 'local'`;
