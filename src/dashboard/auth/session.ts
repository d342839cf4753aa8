import { deleteCookie, getSignedCookie, setSignedCookie } from "hono/cookie";
import type { CookieOptions } from "hono/utils/cookie";
import type { RequestContext } from "../context.ts";

/** Bounds the number of `Set-Cookie` headers of a sign-out. */
const MAX_PATH_SEGMENTS = 8;

/**
 * A session is a signed cookie that contains its expiry time, so any process with `signingKey` accepts it.
 */
export interface SessionConfig {
  cookieName: string;
  signingKey: string;
  maxAgeSeconds: number;
  /** The cookie's `Path`. Default: that of the page that posted the sign-in form. */
  path?: string;
}

export function getCookieOptions(context: RequestContext): CookieOptions {
  // Behind a TLS-terminating proxy, only the Origin header shows whether the browser uses HTTPS.
  const secure = (context.req.header("origin") ?? "").startsWith("https:");
  // Without a path, the browser uses the directory of its own URL, which is correct behind any proxy.
  return { path: "", httpOnly: true, sameSite: "Lax", secure };
}

export async function signIn(
  context: RequestContext,
  { cookieName, signingKey, maxAgeSeconds, path }: SessionConfig,
): Promise<void> {
  const expiresAtMs = String(Date.now() + maxAgeSeconds * 1000);
  await setSignedCookie(context, cookieName, expiresAtMs, signingKey, {
    ...getCookieOptions(context),
    path: path ?? listPagePaths(context).at(-1),
    maxAge: maxAgeSeconds,
  });
}

export async function isSignedIn(
  context: RequestContext,
  { cookieName, signingKey }: SessionConfig,
): Promise<boolean> {
  return Number(await getSignedCookie(context, signingKey, cookieName)) > Date.now();
}

export function signOut(context: RequestContext, { cookieName }: SessionConfig): void {
  // The sign-in may have been at any parent path. The empty path is the default, which version 0.1.0 used.
  for (const path of ["", ...listPagePaths(context)])
    deleteCookie(context, cookieName, { ...getCookieOptions(context), path });
}

/**
 * Lists the path of the page that posted the form, without a trailing slash, after its parents. The default path
 * of a cookie would differ between `/ops` and `/ops/`, and behind a proxy only `Referer` has the browser's path.
 */
function listPagePaths({ req }: RequestContext): string[] {
  const referer = req.method === "POST" ? URL.parse(req.header("referer") ?? "") : null;
  // A cookie's path cannot contain a semicolon.
  const path = referer?.pathname.replace(/[^/]*;.*/, "") ?? "";
  const segments = path.split("/").slice(0, MAX_PATH_SEGMENTS);
  const paths = segments.map((_, index) => segments.slice(0, index + 1).join("/"));
  return ["/", ...paths.filter((parent) => /^\/.*[^/]$/.test(parent))];
}
