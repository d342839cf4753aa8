import { hash, randomBytes } from "node:crypto";
import { html } from "hono/html";
import { buildPageUrl } from "../urls.ts";
import { renderPublicPage } from "../view/layout.ts";
import type { AuthStrategy } from "./auth-strategy.ts";
import { isSignedIn, signIn } from "./session.ts";

const LOOPBACK_HOSTNAMES = ["127.0.0.1", "localhost", "[::1]"];
const SESSION_MAX_AGE_SECONDS = 7 * 24 * 3600;

export interface OneTimeTokenStrategy extends AuthStrategy {
  /**
   * The random path of the pages and of the session cookie. A browser sends a host's cookies to all of its ports, so
   * under the path `/` every other local server would receive the session. Only a sign-in reveals it.
   */
  readonly path: string;
  createToken(): string;
}

/** Signs in a browser whose `secret` query parameter is an unused token from `createToken()`. */
export function createOneTimeTokenStrategy(onSignIn?: () => void): OneTimeTokenStrategy {
  const path = `/${generateSecret()}/`;
  const signingKey = generateSecret();
  // Tokens are stored as digests, so that lookup timing reveals nothing about them.
  const unusedDigests = new Set<string>();
  return {
    path,
    createToken() {
      const token = generateSecret();
      unusedDigests.add(hash("sha256", token));
      return token;
    },
    async authenticate(context) {
      const { hostname, port, pathname, searchParams } = new URL(context.req.url);
      // Prevents DNS rebinding: a site can resolve its own hostname to 127.0.0.1 and become same-origin.
      if (!LOOPBACK_HOSTNAMES.includes(hostname))
        return context.text("Open this as localhost or 127.0.0.1.", 421);
      if (pathname !== "/" && pathname !== path)
        return context.text("Open the link that duesweep printed.", 404);
      // `port` keeps two dashboards' sessions apart in a client that ignores a cookie's path.
      const session = {
        cookieName: `duesweep_${port}`,
        signingKey,
        maxAgeSeconds: SESSION_MAX_AGE_SECONDS,
        path,
      };
      const token = searchParams.get("secret");
      const hasSession = await isSignedIn(context, session);
      if (hasSession) return token === null ? "write" : context.redirect(buildPageUrl("sweeps"), 303);
      if (token === null || context.req.method !== "GET" || !unusedDigests.delete(hash("sha256", token))) {
        const hint = html`<p>Open the link that <code>duesweep</code> printed. A link works once, in one
          browser. Start the command again for a new one.</p>`;
        return context.html(
          renderPublicPage(token ? "This link no longer works" : "A link is needed", hint),
          403,
        );
      }
      await signIn(context, session);
      onSignIn?.();
      return context.redirect(path + buildPageUrl("sweeps"), 303);
    },
  };
}

function generateSecret(): string {
  return randomBytes(24).toString("base64url");
}
