import { AsyncLocalStorage } from "node:async_hooks";
import type { Internals } from "../../app/internals.ts";
import type { Database } from "../../database/database.ts";
import { DuesweepError } from "../../errors.ts";
import {
  patchApplicationPool,
  patchDrizzleTransaction,
  patchPostgresJsClient,
} from "./application-pool-patch.ts";

const redirectsByApp = new WeakMap<Internals, AppRedirect>();

/**
 * Redirects calls on the real app to its open test app, since application code and handlers import the real one.
 * While no test app is open, the real app behaves normally.
 */
export class AppRedirect {
  readonly #targets = new Set<Internals>();
  readonly #contextTarget = new AsyncLocalStorage<Internals>();

  static forApp(realApp: Internals): AppRedirect {
    return redirectsByApp.getOrInsertComputed(realApp, () => new AppRedirect(realApp));
  }

  private constructor({ appContext, lifecycle }: Internals) {
    const getTargetDatabase = (): Database | undefined => this.#getTarget()?.appContext.appDatabase;
    appContext.hooks.getRedirectTarget = () => this.#getTarget()?.appContext;
    lifecycle.getRedirectTarget = () => this.#getTarget()?.lifecycle;
    for (const { ownedPools } of appContext.databases) {
      for (const pool of ownedPools) pool.connectInterceptor = () => getTargetDatabase()?.dbPool.connect();
    }
    for (const pool of new Set(appContext.databases.map(({ applicationPool }) => applicationPool))) {
      if (pool) patchApplicationPool(pool, getTargetDatabase);
    }
    patchDrizzleTransaction(appContext.appDatabase, getTargetDatabase);
    patchPostgresJsClient(appContext.options.database, getTargetDatabase);
  }

  addTarget(target: Internals): void {
    this.#targets.add(target);
    target.appContext.hooks.runInAsyncContext = (callback) => this.runWithTarget(target, callback);
  }

  removeTarget(target: Internals): void {
    this.#targets.delete(target);
  }

  /** Work that `callback` starts uses `target` even after its removal, so a late handler cannot reach real rows. */
  runWithTarget<Result>(target: Internals, callback: () => Result): Result {
    return this.#contextTarget.run(target, callback);
  }

  #getTarget(): Internals | undefined {
    const contextTarget = this.#contextTarget.getStore();
    if (contextTarget) return contextTarget;
    if (this.#targets.size <= 1) return [...this.#targets][0];
    throw new DuesweepError(
      `The app was used while ${this.#targets.size} of its test apps are open, so the target is ambiguous. ` +
        "Close each at the end of its test, or use the test app's own db and enqueue.",
    );
  }
}
