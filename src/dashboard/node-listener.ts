import type { IncomingMessage, ServerResponse } from "node:http";
import { getRequestListener } from "@hono/node-server";
import type { Hono } from "hono";
import type { RouteEnv } from "./context.ts";

export type NodeListener = (request: IncomingMessage, response: ServerResponse) => Promise<void>;

export function createNodeListener(routes: Hono<RouteEnv>): NodeListener {
  const listener = getRequestListener(
    // The adapter's request is a lightweight substitute, which the native `Request` constructor cannot copy.
    ({ url, method, headers, body }, { incoming }) =>
      routes.fetch(new Request(url, { method, headers, body, duplex: "half" }), { incoming }),
    // By default the adapter replaces the host application's global `Request` and `Response`.
    { overrideGlobalObjects: false },
  );
  return (request: IncomingMessage & { body?: unknown; rawBody?: unknown }, response) => {
    // If the host's body parser has consumed the stream, the adapter reads `rawBody` instead.
    if (request.readableDidRead) request.rawBody = serializeParsedBody(request.body);
    return listener(request, response);
  };
}

function serializeParsedBody(body: unknown): Buffer {
  if (typeof body === "string" || Buffer.isBuffer(body)) return Buffer.from(body);
  const form = new URLSearchParams();
  for (const [name, value] of Object.entries(body ?? {})) {
    for (const item of typeof value === "object" ? Object.values(value ?? {}) : [value]) {
      form.append(name, String(item));
    }
  }
  return Buffer.from(form.toString());
}
