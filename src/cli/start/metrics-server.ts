import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { getErrorMessage } from "../../database/errors.ts";
import { DuesweepError } from "../../errors.ts";
import type { Reads } from "../../monitoring/types.ts";

type MetricsSource = Pick<Reads, "metrics" | "health">;
type HttpResponse = [status: number, type: string, body: string];

const TEXT_CONTENT_TYPE = "text/plain; charset=utf-8";

/** Serves /metrics and /health until the process exits. Returns the server's origin. */
export async function startMetricsServer(source: MetricsSource, port: number, host: string): Promise<string> {
  const server = createServer(async (request, response) => {
    const [status, contentType, body] = await handleRequest(source, request.url?.split("?")[0]).catch(
      (error: unknown): HttpResponse => [503, TEXT_CONTENT_TYPE, `${getErrorMessage(error)}\n`],
    );
    response
      .writeHead(status, { "content-type": contentType, "x-content-type-options": "nosniff" })
      .end(body);
  });
  await once(server.listen(port, host), "listening").catch((cause: unknown) => {
    throw new DuesweepError(
      `The metrics server cannot listen on host ${host}, port ${port} (${getErrorMessage(cause)}). Change --metrics or --metrics-host.`,
      {
        cause,
      },
    );
  });
  return `http://${host.includes(":") ? `[${host}]` : host}:${(server.address() as AddressInfo).port}`;
}

async function handleRequest(source: MetricsSource, path: string | undefined): Promise<HttpResponse> {
  if (path === "/metrics") return [200, "text/plain; version=0.0.4; charset=utf-8", await source.metrics()];
  if (path !== "/health") return [404, TEXT_CONTENT_TYPE, "Only /metrics and /health are served here.\n"];
  const health = await source.health();
  return [health.ok ? 200 : 503, "application/json", JSON.stringify(health)];
}
