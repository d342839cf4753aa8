import { once } from "node:events";
import { connect, createServer, type Server, type Socket } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import { findFreePort, getServerAddress, LOOPBACK, replaceUrlPort } from "./loopback.ts";

const MAX_RECENT_REQUEST_BYTES = 16_384;

interface ConnectionHooks {
  /** Returns the latency to add in each direction. */
  getDelayMs(): number;
  /** Called with each chunk from the client, before it is forwarded. */
  onRequest(connection: ProxyConnection, text: string): void;
  onClose(connection: ProxyConnection): void;
}

/** One client's connection through the proxy. */
class ProxyConnection {
  /** The latest bytes from the client. */
  recentRequests = "";
  isSilent = false;
  readonly #sockets: Socket[];
  #onReply: (() => void) | undefined;

  constructor(client: Socket, server: Socket, hooks: ConnectionHooks) {
    this.#sockets = [client, server];
    client.on("data", (bytes: Buffer) => {
      const text = bytes.toString("latin1");
      this.recentRequests = (this.recentRequests + text).slice(-MAX_RECENT_REQUEST_BYTES);
      if (!this.isSilent) hooks.onRequest(this, text);
    });
    server.on("data", () => this.#onReply?.());
    this.#forward(client, server, hooks);
    this.#forward(server, client, hooks);
  }

  cut(): void {
    for (const socket of this.#sockets) socket.destroy();
  }

  /** Permanently drops all bytes in both directions. A close is not forwarded either. */
  silence(): void {
    this.isSilent = true;
  }

  /** Runs `action` on the server's next response, before that is forwarded to the client. */
  onReply(action: () => void): void {
    this.#onReply = action;
  }

  #forward(source: Socket, destination: Socket, hooks: ConnectionHooks): void {
    let previousDelivery = Promise.resolve();
    const scheduleDelivery = (deliver: () => void): void => {
      const delayMs = hooks.getDelayMs();
      const delayElapsed = delayMs > 0 ? sleep(delayMs) : undefined;
      previousDelivery = previousDelivery.then(async () => {
        await delayElapsed;
        if (!this.isSilent && !destination.destroyed) deliver();
      });
    };
    source.on("data", (bytes) => scheduleDelivery(() => destination.write(bytes)));
    source.on("end", () => scheduleDelivery(() => destination.end()));
    source.on("error", () => scheduleDelivery(() => destination.destroy()));
    source.on("close", () => destination.destroyed && hooks.onClose(this));
  }
}

/** "before": the server never receives the matching request. "after": it executes it, and the response is lost. */
export type FaultTiming = "before" | "after";

interface FaultTrigger {
  pattern: RegExp;
  fire(connection: ProxyConnection): void;
}

export async function startProxy(url: string): Promise<FaultyProxy> {
  const proxy = new FaultyProxy(url, await findFreePort());
  await proxy.clearFaults();
  return proxy;
}

/** A loopback TCP proxy that injects network faults. Patterns match clients' raw bytes, so TLS is unsupported. */
export class FaultyProxy {
  /** The given URL, through the proxy. */
  readonly url: string;
  readonly #port: number;
  readonly #server: Server;
  readonly #connections = new Set<ProxyConnection>();
  readonly #triggers = new Set<FaultTrigger>();
  #targetUrl: string;
  #delayMs = 0;
  #isSilent = false;

  constructor(url: string, port: number) {
    this.url = replaceUrlPort(url, port);
    this.#port = port;
    this.#targetUrl = url;
    this.#server = createServer({ allowHalfOpen: true, noDelay: true }, (client) => this.#accept(client));
  }

  /** Closes every open connection, or those whose recent requests match `pattern`. Returns their count. */
  cut(pattern?: RegExp): number {
    return this.#injectFault(pattern, (connection) => connection.cut());
  }

  /** Silences the connections whose recent requests match `pattern`, or else all, including new ones until `clearFaults`. */
  silence(pattern?: RegExp): number {
    if (!pattern) this.#isSilent = true;
    return this.#injectFault(pattern, (connection) => connection.silence());
  }

  /** Cuts the next connection to send a match, and resolves when it has. */
  cutNext(pattern: RegExp, timing: FaultTiming): Promise<void> {
    return this.#addTrigger(pattern, timing, (connection) => connection.cut());
  }

  /** Silences the next connection to send a match, and resolves when it has. */
  silenceNext(pattern: RegExp, timing: FaultTiming): Promise<void> {
    return this.#addTrigger(pattern, timing, (connection) => connection.silence());
  }

  /** Refuses new connections until `clearFaults`. Open connections are unaffected. */
  refuseConnections(): void {
    if (this.#server.listening) this.#server.close();
  }

  /** Adds `delayMs` of latency in each direction, until `clearFaults`. */
  setDelay(delayMs: number): void {
    this.#delayMs = delayMs;
  }

  /** Forwards new connections to `url`. Open connections are unaffected. */
  retarget(url: string): void {
    this.#targetUrl = url;
  }

  /** Ends every fault, but a silenced connection has lost bytes and stays silent. */
  async clearFaults(): Promise<void> {
    this.#isSilent = false;
    this.#delayMs = 0;
    this.#triggers.clear();
    if (!this.#server.listening) await once(this.#server.listen(this.#port, LOOPBACK), "listening");
  }

  async stop(): Promise<void> {
    this.refuseConnections();
    this.cut();
  }

  #accept(client: Socket): void {
    const server = connect({ ...getServerAddress(this.#targetUrl), allowHalfOpen: true, noDelay: true });
    const connection = new ProxyConnection(client, server, {
      getDelayMs: () => this.#delayMs,
      onRequest: (sender, text) => this.#fireMatchingTrigger(sender, text),
      onClose: (closedConnection) => this.#connections.delete(closedConnection),
    });
    if (this.#isSilent) connection.silence();
    this.#connections.add(connection);
  }

  #injectFault(pattern: RegExp | undefined, fault: (connection: ProxyConnection) => void): number {
    const connections = [...this.#connections].filter(
      (connection) => !pattern || connection.recentRequests.search(pattern) >= 0,
    );
    connections.forEach(fault);
    return connections.length;
  }

  #addTrigger(
    pattern: RegExp,
    timing: FaultTiming,
    fault: (connection: ProxyConnection) => void,
  ): Promise<void> {
    return new Promise((resolve) => {
      const inject = (connection: ProxyConnection): void => resolve(fault(connection));
      const fire =
        timing === "before"
          ? inject
          : (connection: ProxyConnection): void => connection.onReply(() => inject(connection));
      this.#triggers.add({ pattern, fire });
    });
  }

  #fireMatchingTrigger(connection: ProxyConnection, text: string): void {
    const trigger = [...this.#triggers].find(({ pattern }) => text.search(pattern) >= 0);
    if (!trigger) return;
    this.#triggers.delete(trigger);
    trigger.fire(connection);
  }
}
