import pg from "pg";

export type ConnectCallback = (
  error: Error | undefined,
  client: pg.PoolClient | undefined,
  done: () => void,
) => void;

/** Returns the client to use instead of one of the pool's, or undefined to connect normally. */
export type ConnectInterceptor = () => Promise<pg.PoolClient> | undefined;

/** The class of every pg pool that duesweep creates. */
export class InterceptablePool extends pg.Pool {
  /** A hook for `duesweep/testing`. */
  connectInterceptor: ConnectInterceptor | undefined;

  override connect(): Promise<pg.PoolClient>;
  override connect(callback: ConnectCallback): void;
  override connect(callback?: ConnectCallback): Promise<pg.PoolClient> | undefined {
    const client = this.connectInterceptor?.();
    return client ? deliverClient(client, callback) : this.acquireClient(callback);
  }

  /** Implements `connect` when it is not intercepted. */
  protected acquireClient(callback?: ConnectCallback): Promise<pg.PoolClient> | undefined {
    return super.connect(callback as ConnectCallback) as undefined;
  }
}

/** Supports both forms of `pool.connect`: passes the client to `callback`, or without one returns the promise. */
export function deliverClient(
  clientPromise: Promise<pg.PoolClient>,
  callback: ConnectCallback | undefined,
): Promise<pg.PoolClient> | undefined {
  if (!callback) return clientPromise;
  clientPromise.then(
    (client) => callback(undefined, client, client.release),
    (error: Error) => callback(error, undefined, () => {}),
  );
  return undefined;
}
