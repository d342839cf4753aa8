import type { IncomingMessage } from "node:http";
import { html } from "hono/html";
import type { RequestContext } from "../context.ts";
import { renderPublicPage } from "../view/layout.ts";

export type Permission = "write" | "read";

/** An authentication method: `authorize`, a password, one-time tokens, or deny-all. */
export interface AuthStrategy {
  /** Returns the request's permission, or the response to send instead of the page. */
  authenticate(context: RequestContext): Promise<Permission | Response>;
  signOut?(context: RequestContext): void;
}

export const denyAllStrategy: AuthStrategy = {
  authenticate: async (context) =>
    context.html(
      renderPublicPage(
        "This dashboard is closed",
        html`<p>Open it by giving <code>dashboard()</code> an <code>authorize</code> function or a
          <code>password</code>. If the password comes from an environment variable, that variable is not set.</p>`,
      ),
      403,
    ),
};

type AuthorizeResult = boolean | "read-only" | Response;

/**
 * Only `true` and `"read-only"` grant access. A `Response`, such as a redirect to the host's sign-in page, is
 * sent instead of the page. If the dashboard is mounted through `listener`, `incoming` is Node's request,
 * including the properties that the host's middleware added.
 */
export type Authorize = (
  request: Request,
  incoming?: IncomingMessage,
) => AuthorizeResult | Promise<AuthorizeResult>;

export function createAuthorizeStrategy(authorize: Authorize): AuthStrategy {
  return {
    async authenticate(context) {
      const result = await authorize(context.req.raw, context.env.incoming);
      if (result === true) return "write";
      if (result === "read-only") return "read";
      // Copied, because the headers of `Response.redirect()` are immutable.
      if (result instanceof Response) return new Response(result.body, result);
      return context.html(
        renderPublicPage("No access", html`<p>You are not allowed to see this dashboard.</p>`),
        403,
      );
    },
  };
}
