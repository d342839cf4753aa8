import { Socket } from "node:net";
import type { Duplex } from "node:stream";
import type { ConnectionOptions } from "node:tls";
import pg from "pg";
import { ConfigError } from "../../errors.ts";

const UNVERIFIED_SSL_MODES: unknown[] = ["require", "prefer", "allow"];

/**
 * Translates the options of a postgres-js client into a pg pool config. Throws a ConfigError for an option
 * that pg does not support.
 */
export function toPoolConfig(options: PostgresJsOptions, optionName: string): pg.PoolConfig {
  validateOptions(options, optionName);
  const { path, pass, user, connection } = options;
  const ssl = toPgSsl(options.ssl);
  return {
    host: options.host[0],
    port: options.port[0],
    user: typeof user === "string" ? user : undefined,
    password: typeof pass === "function" ? () => pass() : pass,
    database: String(connection?.database || options.database || "") || undefined,
    ssl,
    sslnegotiation: ssl && options.sslnegotiation === "direct" ? "direct" : "postgres",
    enableChannelBinding: options.channel_binding === "require",
    stream: path ? () => createUnixSocket(path) : undefined,
    Client: createPostgresJsClientClass(options),
  };
}

function validateOptions(options: PostgresJsOptions, optionName: string): void {
  const throwUnsupportedOption = (option: string, reason: string): never => {
    throw new ConfigError(
      `"${optionName}" is a postgres-js client with ${option}, which duesweep does not support: ${reason}`,
    );
  };
  for (const name of ["socket", "open"] as const) {
    if (options[name])
      throwUnsupportedOption(`a custom "${name}"`, 'it connects through pg. Pass a pg.Pool with a "stream".');
  }
  if (!options.path && options.host.length > 1) {
    throwUnsupportedOption(
      `several values for "host" (${options.host.join(", ")})`,
      "it connects to one address. Pass a client or a URL whose host always resolves to the primary.",
    );
  }
  const sessionType = options.target_session_attrs;
  if (sessionType === "read-only" || sessionType === "standby") {
    throwUnsupportedOption(
      `"target_session_attrs=${sessionType}"`,
      "it writes. Pass a client for the primary.",
    );
  }
}

function toPgSsl(ssl: PostgresJsOptions["ssl"]): boolean | ConnectionOptions {
  if (!ssl || ssl === "disable") return false;
  // A copy, since pg makes `key` non-enumerable, which would hide it from postgres-js.
  if (typeof ssl === "object") return { ...ssl };
  // postgres-js verifies the certificate and the host name in every other mode, `verify-ca` included.
  return UNVERIFIED_SSL_MODES.includes(ssl) ? { rejectUnauthorized: false } : true;
}

/** pg derives a socket's path from the host and the port, while postgres-js accepts any path. */
function createUnixSocket(path: string): Socket {
  const socket = new Socket();
  const connect = socket.connect.bind(socket);
  return Object.assign(socket, { connect: () => connect(path) });
}

/** The parsed options of a postgres-js client that select the server, the role and the data. */
export interface PostgresJsOptions {
  host: string[];
  port: number[];
  path?: string | false;
  user: string | (() => string | Promise<string>);
  pass: string | (() => string | Promise<string>);
  database: string | null;
  ssl: string | boolean | ConnectionOptions;
  sslnegotiation?: string | null;
  channel_binding?: string;
  require_auth?: string | null;
  target_session_attrs?: string | null;
  socket?: unknown;
  open?: unknown;
  /** The startup parameters, which include every URL parameter that postgres-js does not know. */
  connection?: Record<string, unknown>;
}

type StartupParameters = Record<string, string | undefined>;

/** pg's connection, with the members that its types leave out. */
interface WireConnection extends pg.Connection {
  startup(parameters: StartupParameters): void;
  attachListeners(stream: Duplex): void;
}

const SSL_NOT_SUPPORTED = "N";
const SCRAM = "scram-sha-256";
const AUTHENTICATION_METHODS = {
  authenticationCleartextPassword: "password",
  authenticationMD5Password: "md5",
  authenticationSASL: SCRAM,
};

/** Returns a pg client class that performs the same handshake as postgres-js does with `options`. */
function createPostgresJsClientClass(options: PostgresJsOptions): typeof pg.Client {
  return class PostgresJsClient extends pg.Client {
    constructor(config?: string | pg.ClientConfig) {
      super(config);
      const wire = this.connection as WireConnection;
      replaceStartupParameters(this, wire, options);
      enforceAuthentication(wire, options);
      enforceSessionType(wire, options);
      const isSslOptional = options.ssl === "prefer" || options.ssl === "allow";
      if (isSslOptional && options.sslnegotiation !== "direct") allowPlaintextFallback(wire);
    }
  };
}

/**
 * Keeps only `application_name` of pg's startup parameters: postgres-js does not read PGOPTIONS, for example.
 */
function replaceStartupParameters(client: pg.Client, wire: WireConnection, options: PostgresJsOptions): void {
  const sendStartup = wire.startup.bind(wire);
  const parameters = Object.entries(options.connection ?? {})
    .filter(([name, value]) => name.toLowerCase() !== "application_name" && value)
    .map(([name, value]) => [name, String(value)]);

  async function resolveAndSend({ application_name }: StartupParameters): Promise<void> {
    const user = typeof options.user === "function" ? await options.user() : options.user;
    // pg hashes an MD5 password with this name.
    client.user = user;
    sendStartup({
      user,
      database: options.database || user,
      ...Object.fromEntries(parameters),
      ...(application_name && { application_name }),
    });
  }
  wire.startup = (defaults) => void resolveAndSend(defaults).catch((error) => abortHandshake(wire, error));
}

/** Applies `require_auth` and `channel_binding=require` before pg answers the server's request. */
function enforceAuthentication(
  wire: WireConnection,
  { require_auth, channel_binding }: PostgresJsOptions,
): void {
  const listedMethods = require_auth?.split(",").map((method) => method.trim()) ?? [];
  const isDenyList = listedMethods[0]?.startsWith("!") ?? true;
  let isRequested = false;

  function validateMethod(method: string, mechanisms: string[] = []): void {
    isRequested = true;
    if (isDenyList ? listedMethods.includes(`!${method}`) : !listedMethods.includes(method)) {
      const message = `"require_auth=${require_auth}" forbids the server's authentication method, "${method}".`;
      abortHandshake(wire, new ConfigError(message));
    }
    const canBind = mechanisms.includes("SCRAM-SHA-256-PLUS") && "getPeerCertificate" in wire.stream;
    if (channel_binding === "require" && !canBind) {
      const message = '"channel_binding=require" is set, but the server does not offer channel binding.';
      abortHandshake(wire, new ConfigError(message));
    }
  }
  for (const [event, method] of Object.entries(AUTHENTICATION_METHODS)) {
    wire.on(event, ({ mechanisms }: { mechanisms?: string[] }) => validateMethod(method, mechanisms));
  }
  wire.once("readyForQuery", () => isRequested || validateMethod("none"));
}

/** With one host, `target_session_attrs` can only reject the server. PostgreSQL reports both values at startup. */
function enforceSessionType(
  wire: WireConnection,
  { target_session_attrs: sessionType }: PostgresJsOptions,
): void {
  if (sessionType !== "primary" && sessionType !== "read-write") return;
  const forbiddenSettings = [
    "in_hot_standby",
    ...(sessionType === "primary" ? [] : ["default_transaction_read_only"]),
  ];
  const validateParameter = ({ parameterName, parameterValue }: Record<string, string>): void => {
    if (parameterValue !== "on" || !forbiddenSettings.includes(parameterName as string)) return;
    // Not a ConfigError: during a failover, a later attempt succeeds.
    const message = `"target_session_attrs=${sessionType}" is set, but the server has ${parameterName} = on.`;
    abortHandshake(wire, new Error(message));
  };
  wire.on("parameterStatus", validateParameter);
  wire.once("readyForQuery", () => wire.off("parameterStatus", validateParameter));
}

/**
 * pg fails when the server declines TLS. Under `sslmode=prefer` or `allow`, continues in plaintext on the
 * same socket.
 */
function allowPlaintextFallback(wire: WireConnection): void {
  wire.once("connect", () => {
    const { stream } = wire;
    const [startTls] = stream.listeners("data") as [(reply: Buffer) => void];
    stream.off("data", startTls).once("data", (reply: Buffer) => {
      if (reply.toString() !== SSL_NOT_SUPPORTED) return startTls(reply);
      wire.attachListeners(stream);
      wire.emit("sslconnect");
    });
  });
}

/** Fails `connect` at once, since the rest of the handshake may already be in pg's buffer. */
function abortHandshake(wire: WireConnection, error: unknown): void {
  wire.stream.destroy();
  wire.emit("error", error);
}
