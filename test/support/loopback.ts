import { once } from "node:events";
import { type AddressInfo, createServer } from "node:net";

export const LOOPBACK = "127.0.0.1";

export async function findFreePort(): Promise<number> {
  const server = createServer().listen(0, LOOPBACK);
  await once(server, "listening");
  const { port } = server.address() as AddressInfo;
  await once(server.close(), "close");
  return port;
}

/** Returns `url` with its host replaced by `port` on the loopback interface. */
export function replaceUrlPort(url: string, port: number): string {
  return Object.assign(new URL(url), { host: `${LOOPBACK}:${port}` }).href;
}

export function getServerAddress(url: string): { host: string; port: number } {
  const { hostname, port } = new URL(url);
  return { host: hostname, port: Number(port || 5432) };
}
