import { AsyncLocalStorage } from "node:async_hooks";
import type pg from "pg";
import { DuesweepError } from "../../errors.ts";
import { isConnectionLimitError } from "../errors.ts";
import type { BudgetedPool } from "./budgeted-pool.ts";
import { ConnectionCap } from "./connection-cap.ts";
import { HandlerTimer } from "./handler-timer.ts";
import { ConnectionQuotas, PURPOSES, type Purpose } from "./purposes.ts";

/** Connections are not shared between these pools, since the application may leave session state on those of `db`. */
export interface BudgetedPools {
  heartbeat: BudgetedPool;
  internal: BudgetedPool;
  /** Undefined if `db` uses the application's own pool. */
  db: BudgetedPool | undefined;
}

export interface ConnectionUsage {
  open: number;
  max: number;
}

interface Request {
  purpose: Purpose;
  pool: BudgetedPool;
  /** Whether it is one round trip of level 0 or 1, which may use the connection of `#findHeartbeatPool`. */
  mayBorrow: boolean;
  requestedAtMs: number;
  resolve(client: pg.PoolClient): void;
  reject(error: unknown): void;
}

// A new connection costs as much as hundreds of statements, and one of the pool's own is usually free sooner. So a
// request closes another pool's connection only after waiting this long, or if that one has been idle for long.
const EVICTION_DELAY_MS = 100;
const LONG_IDLE_MS = 2000;
const REFUSAL_TIMEOUT_MS = 5000;

/**
 * Keeps all connections to one database within one cap. Requests are served in order of arrival, within the quotas
 * of purposes.ts. If another pool holds the last connection and it is idle, it is closed to make room.
 */
export class ConnectionBudget {
  /** Whether a refused request waits indefinitely. Otherwise it fails after `REFUSAL_TIMEOUT_MS`. */
  waitsIndefinitely = false;
  readonly #pools: BudgetedPools;
  readonly #sharedPools: BudgetedPool[];
  readonly #cap: ConnectionCap;
  readonly #onRefusal: (error: unknown) => void;
  readonly #quotas = new ConnectionQuotas();
  readonly #queues = new Map<Purpose, Request[]>();
  readonly #purposesByClient = new Map<pg.PoolClient, Purpose>();
  readonly #timersByClient = new WeakMap<pg.PoolClient, HandlerTimer>();
  /** The number of enclosing transactions of the application's code that each hold one of these connections. */
  readonly #transactionDepth = new AsyncLocalStorage<number>({ defaultValue: 0 });
  /** Whether the server refused the latest connection of the heartbeat's pool. */
  #wasHeartbeatRefused = false;
  #evictingCount = 0;
  #retryTimer: NodeJS.Timeout | undefined;

  constructor(pools: BudgetedPools, cap: number, onRefusal: (error: unknown) => void) {
    const { heartbeat, internal, db } = pools;
    this.#pools = pools;
    this.#sharedPools = db ? [internal, db] : [internal];
    this.#cap = new ConnectionCap(cap);
    this.#onRefusal = onRefusal;
    for (const pool of [heartbeat, ...this.#sharedPools])
      pool.on("release", (_, client) => this.#release(client));
    if (!db) return;
    db.applicationConnector = (isSingleStatement) => {
      const depth = this.#transactionDepth.getStore() as number;
      if (depth >= 2) return this.#request("nestedDb", db, false);
      if (depth === 1) return this.#request("db", db, false);
      const clientPromise = this.#request(isSingleStatement ? "db" : "dbTransaction", db, false);
      const timer = HandlerTimer.getCurrent();
      return timer ? this.#pauseWhileWaiting(timer, clientPromise) : clientPromise;
    };
  }

  get usage(): ConnectionUsage {
    return { open: this.#pools.heartbeat.openCount + this.#sharedOpenCount, max: this.#cap.value };
  }

  /** Connections above a lower `cap` are closed as they become idle. */
  resize(cap: number, handlerLimit: number): void {
    this.#cap.target = cap;
    this.#quotas.handlerLimit = handlerLimit;
    this.#dispatch();
  }

  getLimit(purpose: Purpose): number {
    return this.#quotas.getLimit(purpose, this.#cap.value);
  }

  acquire(purpose: Purpose, mayBorrow: boolean): Promise<pg.PoolClient> {
    const pool = purpose === "heartbeat" ? this.#pools.heartbeat : this.#pools.internal;
    return pool.connectInterceptor?.() ?? this.#request(purpose, pool, mayBorrow);
  }

  isHeartbeatClient(client: pg.PoolClient): boolean {
    return this.#purposesByClient.get(client) === "heartbeat";
  }

  /** Whether a holder for `purpose` may use its connection again without releasing it, since no request needs it. */
  mayKeepConnection(purpose: Purpose): boolean {
    const cap = this.#cap.value;
    for (const waiting of this.#queues.keys())
      if (waiting === purpose || !this.#quotas.isAtOwnLimit(waiting, cap)) return false;
    return this.#quotas.admits(purpose, cap, 0);
  }

  /** Runs the application's code inside a transaction, so that its use of `db` does not wait for that transaction. */
  runInTransactionContext<Result>(callback: () => Result): Result {
    const depth = this.#transactionDepth;
    return this.#pools.db ? depth.run((depth.getStore() as number) + 1, callback) : callback();
  }

  rejectRequests(): void {
    const requests = [...this.#queues.values()].flat();
    this.#queues.clear();
    for (const { reject } of requests)
      reject(new DuesweepError("The app stopped before a connection was available."));
  }

  get #sharedOpenCount(): number {
    return this.#sharedPools.reduce((count, pool) => count + pool.openCount, this.#evictingCount);
  }

  /**
   * Whether an idle internal connection replaces the heartbeat's own. Closing it to make room would not help: the
   * application may take each connection that becomes free.
   */
  get #needsHeartbeatFallback(): boolean {
    const isBackingOff = this.#cap.isBackingOff && this.#pools.heartbeat.openCount === 0;
    return this.waitsIndefinitely && (this.#wasHeartbeatRefused || isBackingOff);
  }

  #request(purpose: Purpose, pool: BudgetedPool, mayBorrow: boolean): Promise<pg.PoolClient> {
    return new Promise((resolve, reject) => {
      const request = { purpose, pool, mayBorrow, requestedAtMs: performance.now(), resolve, reject };
      this.#queues.getOrInsert(purpose, []).push(request);
      this.#dispatch();
    });
  }

  async #pauseWhileWaiting(
    timer: HandlerTimer,
    clientPromise: Promise<pg.PoolClient>,
  ): Promise<pg.PoolClient> {
    timer.addWaiting(1);
    const client = await clientPromise.finally(() => timer.addWaiting(-1));
    timer.addHeld(1);
    this.#timersByClient.set(client, timer);
    return client;
  }

  #release(client: pg.PoolClient): void {
    this.#timersByClient.get(client)?.addHeld(-1);
    this.#timersByClient.delete(client);
    const purpose = this.#purposesByClient.get(client);
    if (!purpose) return;
    this.#purposesByClient.delete(client);
    this.#quotas.add(purpose, -1);
    // pg emits `release` before the client is idle.
    queueMicrotask(() => this.#dispatch());
  }

  #dispatch(): void {
    const cap = this.#quotas.getEffectiveCap(this.#cap.value);
    while (this.#sharedOpenCount - this.#evictingCount >= cap && this.#tryEvict(undefined, 0));
    while (this.#queues.size > 0 && this.#sortPurposes().some((purpose) => this.#tryServe(purpose, cap)));
    // A delay or a backoff may end, or the cap may grow, with no release.
    if (this.#queues.size === 0) return;
    this.#retryTimer ??= setTimeout(() => {
      this.#retryTimer = undefined;
      this.#dispatch();
    }, EVICTION_DELAY_MS / 2);
  }

  /** The purposes with requests: the heartbeat, then by their oldest request. */
  #sortPurposes(): Purpose[] {
    const getRank = (purpose: Purpose): number =>
      purpose === "heartbeat" ? 0 : (this.#queues.get(purpose)?.[0]?.requestedAtMs as number);
    return PURPOSES.filter((purpose) => this.#queues.has(purpose)).sort((a, b) => getRank(a) - getRank(b));
  }

  /** Returns whether it served a request of `purpose`. */
  #tryServe(purpose: Purpose, cap: number): boolean {
    const queue = this.#queues.get(purpose) as Request[];
    const { pool, requestedAtMs } = queue[0] as Request;
    const isAdmitted = this.#quotas.admits(purpose, cap);
    if (isAdmitted && this.#canConnect(pool, cap)) return this.#serve(queue, 0, purpose, pool);

    const canLend =
      (purpose === "heartbeat" || !this.#quotas.hasShortHolder) && this.#quotas.admits("heartbeat", cap);
    const lendingPool = canLend ? this.#findHeartbeatPool(cap) : undefined;
    const borrowerIndex = lendingPool ? queue.findIndex(({ mayBorrow }) => mayBorrow) : -1;
    if (lendingPool && borrowerIndex >= 0) return this.#serve(queue, borrowerIndex, "heartbeat", lendingPool);

    const isUrgent = pool.openCount === 0 || performance.now() - requestedAtMs >= EVICTION_DELAY_MS;
    if (isAdmitted && this.#evictingCount === 0) this.#tryEvict(pool, isUrgent ? 0 : LONG_IDLE_MS);
    return false;
  }

  #findHeartbeatPool(cap: number): BudgetedPool | undefined {
    const { heartbeat, internal } = this.#pools;
    if (this.#canConnect(heartbeat, cap)) return heartbeat;
    return this.#needsHeartbeatFallback && internal.spareCount > 0 ? internal : undefined;
  }

  /** One connection of `cap` is always left to the heartbeat's pool. */
  #canConnect(pool: BudgetedPool, cap: number): boolean {
    if (pool.spareCount > 0) return true;
    return (pool === this.#pools.heartbeat || this.#sharedOpenCount < cap - 1) && !this.#cap.isBackingOff;
  }

  /** Starts closing a connection, not of `exceptPool`, that has been idle for `minIdleMs`. Returns whether it did. */
  #tryEvict(exceptPool: BudgetedPool | undefined, minIdleMs: number): boolean {
    const { internal } = this.#pools;
    const fallbackPool = this.#needsHeartbeatFallback && internal.spareCount === 1 ? internal : undefined;
    const pool = this.#sharedPools.find(
      (other) => other !== exceptPool && other !== fallbackPool && (other.maxIdleMs ?? -1) >= minIdleMs,
    );
    if (!pool) return false;
    this.#evictingCount++;
    void pool.evictOldestClient().then(() => {
      this.#evictingCount--;
      if (exceptPool) this.#cap.endBackoff();
      this.#dispatch();
    });
    return true;
  }

  #serve(queue: Request[], index: number, countedPurpose: Purpose, pool: BudgetedPool): true {
    const [request] = queue.splice(index, 1) as [Request];
    if (queue.length === 0) this.#queues.delete(request.purpose);
    this.#quotas.add(countedPurpose, 1);
    pool.connectWithoutBudget().then(
      (client) => {
        if (pool === this.#pools.heartbeat) this.#wasHeartbeatRefused = false;
        this.#purposesByClient.set(client, countedPurpose);
        request.resolve(client);
      },
      (error: unknown) => {
        if (pool === this.#pools.heartbeat) this.#wasHeartbeatRefused = isConnectionLimitError(error);
        this.#quotas.add(countedPurpose, -1);
        this.#handleConnectError(request, error);
        this.#dispatch();
      },
    );
    return true;
  }

  #handleConnectError(request: Request, error: unknown): void {
    const isRefusal = isConnectionLimitError(error);
    if (isRefusal) {
      this.#cap.recordRefusal(this.usage.open);
      this.#onRefusal(error);
    }
    const mayWait = this.waitsIndefinitely || performance.now() - request.requestedAtMs < REFUSAL_TIMEOUT_MS;
    if (isRefusal && mayWait) this.#queues.getOrInsert(request.purpose, []).unshift(request);
    else request.reject(error);
  }
}
