import type { SweepConfig } from "../../config/entry.ts";
import type { Database } from "../../database/database.ts";
import type { SweepDefinition } from "../compiled-sweep.ts";
import { expireApprovals } from "../holds/approval.ts";
import { HeldRecords } from "../holds/held-records.ts";
import type { ReviewResult } from "../holds/review-transaction.ts";
import { enqueueInvalidRecords } from "../invalid-rows/invalid-records.ts";
import { findKeysWithJobs, hasRecordJobs } from "../record-job-queries.ts";
import type { PassCheckpoints, Selection } from "./checkpoints.ts";
import { type DueKeyPage, filterDueKeys, scanDueKeys } from "./due-key-scanner.ts";
import type { PageProcessor } from "./page-processor.ts";
import { type PassContext, throwIfPassAborted } from "./pass-context.ts";
import type { RecordJobEnqueuer } from "./record-job-enqueuer.ts";
import { TenantRoundRobin } from "./tenant-round-robin.ts";

export interface RecordSelectionInput {
  review: ReviewResult;
  checkpoints: PassCheckpoints;
  /** The selection of this pass's previous attempts. */
  previous: Selection;
  jobEnqueuer: RecordJobEnqueuer;
}

const RESUMED_PAGE_SIZE = 10_000;

type SelectionContext = PassContext<"appDatabase" | "queueDatabase" | "inserter" | "logger">;

/** Passes the due records that the quota admits to `pageProcessor` or, without one, to `jobEnqueuer`. */
export async function selectRecords(
  pass: SelectionContext,
  input: RecordSelectionInput,
  pageProcessor: PageProcessor | undefined,
): Promise<void> {
  const { sweep, appDatabase } = pass;
  const selector = new RecordSelector(appDatabase, sweep, input);
  const { quota } = selector;
  const roundRobin = await TenantRoundRobin.load(appDatabase, sweep);
  const options = { servedTenants: roundRobin?.servedTenants };
  for await (const page of scanCandidates(pass, quota, input.previous.keys, options))
    await selector.selectPage(pass, page, pageProcessor);
  await roundRobin?.save(quota.getSelectedTenants(), quota.hasReachedLimit);
  await selector.expireApprovals();
}

/** Applies one pass's quota and approvals to its pages of due keys. */
export class RecordSelector {
  readonly quota: Quota;
  readonly #database: Database;
  readonly #sweep: SweepDefinition;
  readonly #input: RecordSelectionInput;
  readonly #approvals: HeldRecords | undefined;

  constructor(database: Database, sweep: SweepDefinition, input: RecordSelectionInput) {
    const { approvedHoldIds } = input.review;
    this.#database = database;
    this.#sweep = sweep;
    this.#input = input;
    this.quota = new Quota(sweep.entry.sweep, input.review, input.previous);
    this.#approvals =
      approvedHoldIds === null
        ? undefined
        : new HeldRecords(database.longRunningPool, database.schema, sweep.name, approvedHoldIds);
  }

  async selectPage(
    pass: SelectionContext,
    { keys, tenants }: DueKeyPage,
    pageProcessor: PageProcessor | undefined,
  ): Promise<void> {
    const { sweep, queueDatabase } = pass;
    const { checkpoints, jobEnqueuer } = this.#input;
    const { quota } = this;
    throwIfPassAborted(pass);
    await enqueueInvalidRecords(pass);
    const excludesJobs = (pageProcessor || quota.isBounded) && (await hasRecordJobs(queueDatabase, sweep));
    const queuedKeys = excludesJobs ? await findKeysWithJobs(queueDatabase, sweep, keys) : undefined;
    const approved = await this.#approvals?.findApproved(keys);
    const selectedKeys = keys.filter(
      (key, index) =>
        !queuedKeys?.has(key) && quota.tryAcquire(key, tenants?.[index], approved?.has(key) ?? false),
    );
    const selection = quota.drainSelection();
    if (selection.keys.length > 0) await checkpoints.save(jobEnqueuer.enqueuedCount, selection);
    await (pageProcessor ? pageProcessor.processKeys(selectedKeys) : jobEnqueuer.enqueue(selectedKeys));
    // Under a limit an approval outlives this pass, and must not cover these records if they become due again.
    if (quota.hasLimit) await this.#approvals?.delete(selectedKeys.filter((key) => approved?.has(key)));
  }

  /** Call it after the last page. */
  async expireApprovals(): Promise<void> {
    const { approvedHoldIds } = this.#input.review;
    if (approvedHoldIds !== null && !this.quota.mayHaveDeferred)
      await expireApprovals(this.#database, this.#sweep, approvedHoldIds);
  }
}

/** Yields those of `previousKeys` that are still due, and then the pages of a scan. */
export async function* scanCandidates(
  pass: PassContext<"appDatabase">,
  quota: Quota,
  previousKeys: string[],
  {
    servedTenants = new Set(),
    getPageSize,
  }: { servedTenants?: ReadonlySet<string>; getPageSize?: () => number },
): AsyncGenerator<DueKeyPage> {
  const { invalidRows, cutoff, appDatabase } = pass;
  // The scan below would omit these keys once they have filled the pass's or their tenant's quota.
  for (let offset = 0; offset < previousKeys.length; offset += RESUMED_PAGE_SIZE) {
    const keys = previousKeys.slice(offset, offset + RESUMED_PAGE_SIZE);
    yield {
      keys: await invalidRows.run((sweep) => filterDueKeys(appDatabase, sweep, cutoff, keys)),
      tenants: null,
    };
  }
  async function* scanWithout(tenants: ReadonlySet<string>): AsyncGenerator<DueKeyPage> {
    if (quota.isExhausted) return;
    const getExcludedTenants = (): string[] => [...tenants, ...quota.getFullTenants()];
    for await (const page of scanDueKeys(appDatabase, invalidRows, cutoff, getExcludedTenants, getPageSize)) {
      yield page;
      if (quota.isExhausted) return;
    }
  }
  yield* scanWithout(servedTenants);
  // Every tenant has been served, so the remainder of `limit` begins the next cycle.
  if (servedTenants.size > 0) yield* scanWithout(quota.getSelectedTenants().difference(servedTenants));
}

/** Tracks how many records one pass may still select under `limit`, `per` and its review. */
class Quota {
  /** Whether the rule has `limit` or `per`. */
  readonly hasLimit: boolean;
  #remainingCount: number;
  #remainingUnapprovedCount: number;
  readonly #hasApprovals: boolean;
  readonly #tenantLimit: number;
  readonly #tenantCounts = new Map<string, number>();
  readonly #previousKeys: Set<string>;
  #selection: Selection = { keys: [], tenants: [] };

  /** `previous` is the selection of this pass's previous attempts. Selecting those keys again consumes no quota. */
  constructor({ limit, per }: SweepConfig, review: ReviewResult, previous: Selection) {
    this.hasLimit = limit !== undefined || per !== undefined;
    this.#remainingCount = (limit ?? Number.POSITIVE_INFINITY) - previous.keys.length;
    this.#remainingUnapprovedCount = review.maxUnapproved;
    this.#hasApprovals = review.approvedHoldIds !== null;
    this.#tenantLimit = per?.limit ?? Number.POSITIVE_INFINITY;
    this.#previousKeys = new Set(previous.keys);
    for (const tenant of previous.tenants) this.#tenantCounts.set(tenant, this.#getTenantCount(tenant) + 1);
  }

  get isBounded(): boolean {
    return this.hasLimit || Number.isFinite(this.#remainingUnapprovedCount);
  }

  get isExhausted(): boolean {
    return this.hasReachedLimit || (this.#remainingUnapprovedCount <= 0 && !this.#hasApprovals);
  }

  /** Whether `limit` or `per` may have left a due record for a later pass. */
  get mayHaveDeferred(): boolean {
    return this.hasReachedLimit || this.getFullTenants().length > 0;
  }

  get hasReachedLimit(): boolean {
    return this.#remainingCount <= 0;
  }

  getSelectedTenants(): Set<string> {
    return new Set(this.#tenantCounts.keys());
  }

  getFullTenants(): string[] {
    return [...this.#tenantCounts]
      .filter(([, count]) => count >= this.#tenantLimit)
      .map(([tenant]) => tenant);
  }

  /** Counts one record and returns true, unless it would exceed the quota. */
  tryAcquire(key: string, tenant: string | undefined, isApproved: boolean): boolean {
    if (!isApproved && this.#remainingUnapprovedCount <= 0) return false;
    if (this.hasLimit && !this.#previousKeys.has(key) && !this.#trySelect(key, tenant)) return false;
    if (!isApproved) this.#remainingUnapprovedCount--;
    return true;
  }

  /** The keys that were counted against `limit` or `per` since the last call. */
  drainSelection(): Selection {
    const selection = this.#selection;
    this.#selection = { keys: [], tenants: [] };
    return selection;
  }

  #trySelect(key: string, tenant: string | undefined): boolean {
    if (this.#remainingCount <= 0) return false;
    if (tenant !== undefined) {
      if (this.#getTenantCount(tenant) >= this.#tenantLimit) return false;
      this.#tenantCounts.set(tenant, this.#getTenantCount(tenant) + 1);
      this.#selection.tenants.push(tenant);
    }
    this.#remainingCount--;
    this.#selection.keys.push(key);
    return true;
  }

  #getTenantCount(tenant: string): number {
    return this.#tenantCounts.get(tenant) ?? 0;
  }
}
