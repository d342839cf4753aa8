import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import type { Duesweep } from "../app/create-duesweep.ts";
import { getErrorMessage } from "../database/errors.ts";
import { ConfigError, DuesweepError } from "../errors.ts";
import { throwInvalidOption, validateInteger, validateOptionKeys } from "../util/validation.ts";
import {
  type Authorize,
  type AuthStrategy,
  createAuthorizeStrategy,
  denyAllStrategy,
} from "./auth/auth-strategy.ts";
import { createOneTimeTokenStrategy } from "./auth/one-time-token.ts";
import { createPasswordStrategy } from "./auth/password.ts";
import { createNodeListener, type NodeListener } from "./node-listener.ts";
import { createRoutes } from "./routes.ts";

/** With neither `authorize` nor `password`, the dashboard denies every request. */
export interface DashboardOptions {
  /** Authorizes each request, using the host application's authentication. */
  authorize?: Authorize | undefined;
  /** A shared password of at least 8 characters, entered in a sign-in form. */
  password?: string | undefined;
  /** Shows every page and rejects every action. */
  readOnly?: boolean | undefined;
}

/** The dashboard handles GET and POST requests at the single path where it is mounted. */
export interface Dashboard {
  /** For Hono, Next.js and other frameworks that use the Fetch API's `Request` and `Response`. */
  fetch(request: Request): Promise<Response>;
  /** For Express, Fastify and `node:http`. */
  listener: NodeListener;
}

export function dashboard(app: Duesweep, options: DashboardOptions = {}): Dashboard {
  validateOptionKeys("dashboard()", options, ["authorize", "password", "readOnly"]);
  const routes = createRoutes(app, createAuthStrategy(options), options.readOnly);
  return { fetch: async (request) => routes.fetch(request, {}), listener: createNodeListener(routes) };
}

function createAuthStrategy({ authorize, password }: DashboardOptions): AuthStrategy {
  if (authorize === undefined)
    return password === undefined ? denyAllStrategy : createPasswordStrategy(password);
  if (password !== undefined) throw new ConfigError('dashboard() takes "authorize" or "password", not both.');
  return typeof authorize === "function"
    ? createAuthorizeStrategy(authorize)
    : throwInvalidOption('"authorize"', "a function", authorize);
}

const LOOPBACK_ADDRESS = "127.0.0.1";

export interface ServeOptions {
  /** The default, 0, selects a free port. */
  port?: number | undefined;
  readOnly?: boolean | undefined;
  /** Called after a link has signed in a browser. */
  onSignIn?: (() => void) | undefined;
}

export interface ServedDashboard {
  /** The address of the pages, for a browser that has signed in. Its path is random. */
  url: string;
  /** Creates a one-time link that signs in one browser. */
  link(): string;
  /** Closes the server. Does not stop the app. */
  stop(): Promise<void>;
}

/** Serves the dashboard on the loopback interface. Browsers sign in with a one-time link. */
export async function serveDashboard(app: Duesweep, options: ServeOptions = {}): Promise<ServedDashboard> {
  validateOptionKeys("serveDashboard()", options, ["port", "readOnly", "onSignIn"]);
  const port = validateInteger('"port"', options.port ?? 0, 0, 65_535);
  const auth = createOneTimeTokenStrategy(options.onSignIn);
  const server = createServer(createNodeListener(createRoutes(app, auth, options.readOnly)));
  try {
    await once(server.listen(port, LOOPBACK_ADDRESS), "listening");
  } catch (cause) {
    const message = `The dashboard cannot listen on port ${port} (${getErrorMessage(cause)}). Choose another port.`;
    throw new DuesweepError(message, { cause });
  }
  const origin = `http://${LOOPBACK_ADDRESS}:${(server.address() as AddressInfo).port}`;
  return {
    url: origin + auth.path,
    link: () => `${origin}/?secret=${auth.createToken()}`,
    stop: () =>
      new Promise((resolve) => {
        server.close(() => resolve());
        server.closeAllConnections();
      }),
  };
}
