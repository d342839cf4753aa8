import { setTimeout as sleep } from "node:timers/promises";
import { json, sql } from "../../database/sql.ts";
import { RELEASED } from "../../queue/attempt-result.ts";
import type { Attempt } from "../../queue/worker/attempt.ts";
import type { Runner } from "../../queue/worker/runner.ts";
import type { CompiledSweepCache } from "../compiled-sweep-cache.ts";
import { buildRowCondition } from "../holds/hold-state.ts";
import type { ReviewResult } from "../holds/review-transaction.ts";
import { enqueueInvalidRecords } from "../invalid-rows/invalid-records.ts";
import type { Selection } from "../pass/checkpoints.ts";
import type { DueKeyPage } from "../pass/due-key-scanner.ts";
import { PageProcessor } from "../pass/page-processor.ts";
import { PageSizer } from "../pass/page-sizer.ts";
import { type PassContext, throwIfPassAborted } from "../pass/pass-context.ts";
import { beginPass, createPassRunner, type Pass, type PassStart } from "../pass/pass-runner.ts";
import { RecordJobEnqueuer } from "../pass/record-job-enqueuer.ts";
import { type RecordSelectionInput, RecordSelector, scanCandidates } from "../pass/select-records.ts";
import { MAX_LOGGED_KEYS } from "../record/record-outcomes.ts";
import type { SweepContext } from "../sweep-context.ts";
import type { TenantSchema } from "./discovery.ts";
import { type PassMember, PassMembers } from "./pass-members.ts";
import { parseKeySchema } from "./schema-key.ts";
import { pruneSchemaMemory, reconcileSchemas } from "./schema-maintenance.ts";
import { createSchemaContext } from "./schema-record-runner.ts";
import { followSchemaRenames } from "./schema-renames.ts";
import { LockedSchemaError, reviewSchemas } from "./schema-review.ts";
import { SchemaSweeps } from "./schema-sweeps.ts";

/** A schema's scan, which is suspended between its turns. */
interface SchemaScan {
  pass: PassContext<keyof SweepContext>;
  pages: AsyncGenerator<DueKeyPage>;
  pageProcessor: PageProcessor | undefined;
}

/** A turn doubles with each round, up to a schema's share of `MAX_ROUND_SIZE`, which bounds the keys in memory. */
const INITIAL_TURN_SIZE = 100;
const MAX_ROUND_SIZE = 100_000;
const LOCKED_RETRY_DELAY_MS = 1000;

/** Runs the passes of an entry with `schemas`. One pass serves all schemas, round-robin. */
export function createSchemaPassRunner(context: SweepContext, entryCache: CompiledSweepCache): Runner {
  const { appDatabase, lockGate, reconciler } = context;
  const sweep = entryCache.definition;
  const schemaSweeps = SchemaSweeps.forEntry(appDatabase, entryCache);
  return createPassRunner(context, entryCache, {
    async createPass(attempt) {
      const start = await beginPass(context, sweep, attempt);
      const throwIfAborted = (): void => throwIfPassAborted({ attempt, reconciler, sweep });
      const options = { appDatabase, lockGate, schemaSweeps, cutoff: start.cutoff, throwIfAborted };
      for (;;) {
        const members = await PassMembers.discover(options);
        const schemaNames = members.schemas.map(({ name }) => name);
        const hasFollowedRename =
          sweep.entry.sweep.repeat === "once" &&
          (await followSchemaRenames(context, sweep.name, schemaNames));
        if (!hasFollowedRename) return new SchemaPass(context, attempt, start, members);
      }
    },
    handleError: async (error) =>
      error instanceof LockedSchemaError || lockGate.isLockError(error)
        ? sleep(LOCKED_RETRY_DELAY_MS, RELEASED)
        : undefined,
  });
}

class SchemaPass implements Pass {
  readonly start: PassStart;
  readonly jobEnqueuer: RecordJobEnqueuer;
  readonly pageProcessors: PageProcessor[] = [];
  readonly #context: SweepContext;
  readonly #attempt: Attempt;
  readonly #members: PassMembers;
  readonly #schemaSweeps: SchemaSweeps;
  #turnSize = INITIAL_TURN_SIZE;
  #lastPageSizer: PageSizer | undefined;

  constructor(context: SweepContext, attempt: Attempt, start: PassStart, members: PassMembers) {
    this.start = start;
    this.#context = context;
    this.#attempt = attempt;
    this.#members = members;
    this.#schemaSweeps = members.options.schemaSweeps;
    const sweep = this.#schemaSweeps.definition;
    this.jobEnqueuer = new RecordJobEnqueuer({ ...context, attempt, sweep, cutoff: start.cutoff });
  }

  reconcileEarlierWork(): Promise<void> {
    return reconcileSchemas(this.#context, this.#members, (member) => this.#createPass(member));
  }

  reviewDueRecords(otherLanes: string[]): Promise<ReviewResult> {
    const { queueDatabase, laneStore } = this.#context;
    return reviewSchemas({ queueDatabase, laneStore, otherLanes }, this.#members);
  }

  async selectRecords(input: RecordSelectionInput): Promise<void> {
    const selector = new RecordSelector(this.#context.appDatabase, this.#schemaSweeps.definition, input);
    await this.#scanSchemas(selector, input.previous);
    if (!this.#members.hasLockedSchema) await selector.expireApprovals();
    await pruneSchemaMemory(this.#context, this.#members, (member) => this.#createPass(member));
  }

  async reportProblems(): Promise<{ skippedSchemas: string[] }> {
    const { problems } = this.#members;
    if (problems.size > 0) {
      const examples = problems.entries().take(MAX_LOGGED_KEYS);
      this.#context.logger.warn("A pass skipped some schemas, and the next pass tries them again", {
        entry: this.#schemaSweeps.definition.name,
        schemaCount: problems.size,
        schemas: examples.map(([name, { message }]) => `${name}: ${message}`).toArray(),
      });
    }
    return {
      skippedSchemas: [...problems].filter(([, { kind }]) => kind !== "missing").map(([name]) => name),
    };
  }

  #createPass(member: PassMember): SchemaScan["pass"] {
    const { sweep, invalidRows } = member;
    const context = createSchemaContext(this.#context, member);
    return { ...context, sweep, invalidRows, attempt: this.#attempt, cutoff: this.start.cutoff };
  }

  async #scanSchemas(selector: RecordSelector, previous: Selection): Promise<void> {
    const members = this.#members;
    const schemas = await this.#rotateSchemas(members.dueSchemas);
    const previousKeys = Map.groupBy(previous.keys, parseKeySchema);
    const lastServed = await this.#runRounds(schemas, selector, previousKeys);
    // The review has counted these schemas. A lock or a migration that interrupted one has usually ended by now.
    const interrupted = schemas.filter(({ name }) => members.problems.get(name)?.kind === "locked");
    for (const { name } of interrupted) members.problems.delete(name);
    await this.#runRounds(interrupted, selector, new Map());
    if (!lastServed || !selector.quota.hasReachedLimit) return;
    const { schema, longRunningPool: pool } = this.#context.appDatabase;
    await pool.query(sql`
      update ${schema}.sweeps set served_tenants = ${json([lastServed.name])}
      where ${buildRowCondition(this.#schemaSweeps.definition)}`);
  }

  /** Under `limit`, begins after the schema at which the previous pass reached it. */
  async #rotateSchemas(schemas: TenantSchema[]): Promise<TenantSchema[]> {
    const { name, entry } = this.#schemaSweeps.definition;
    if (entry.sweep.limit === undefined) return schemas;
    const { schema, longRunningPool: pool } = this.#context.appDatabase;
    const [row] = await pool.query<{ lastName: string | null }>(
      sql`select served_tenants ->> 0 as "lastName" from ${schema}.sweeps where name = ${name}`,
    );
    const lastName = Buffer.from(row?.lastName ?? "");
    const isServed = (tenantSchema: TenantSchema): boolean =>
      Buffer.from(tenantSchema.name).compare(lastName) <= 0;
    return [...schemas.filter((tenantSchema) => !isServed(tenantSchema)), ...schemas.filter(isServed)];
  }

  /** Gives each schema one page in each round, until all scans have ended. Returns the schema of the last page. */
  async #runRounds(
    schemas: TenantSchema[],
    selector: RecordSelector,
    previousKeys: Map<string | undefined, string[]>,
  ): Promise<TenantSchema | undefined> {
    const { limit = Number.POSITIVE_INFINITY } = this.#schemaSweeps.definition.entry.sweep;
    const scans = new Map<string, SchemaScan>();
    let lastServed: TenantSchema | undefined;
    const runTurn = async (member: PassMember): Promise<boolean> => {
      const { name } = member.schema;
      const scan = scans.getOrInsertComputed(name, () =>
        this.#startScan(member, selector, previousKeys.get(name)),
      );
      // `schemas.sql` may have stopped listing the schema since the pass began, or another schema may have its name.
      const current = await this.#schemaSweeps.findSchema(name);
      if (!current || current.isRenamed) return false;
      const { done, value: page } = await scan.pages.next();
      if (done) return enqueueInvalidRecords(scan.pass).then(() => false);
      await selector.selectPage(scan.pass, page, scan.pageProcessor);
      lastServed = member.schema;
      return true;
    };
    this.#turnSize = Math.min(INITIAL_TURN_SIZE, Math.ceil(limit / schemas.length));
    const activeSchemas = new Set(schemas);
    while (activeSchemas.size > 0) {
      for (const schema of activeSchemas) {
        const hasWork = !selector.quota.isExhausted || previousKeys.has(schema.name);
        if (hasWork && (await this.#members.runInSchema(schema, runTurn))) continue;
        activeSchemas.delete(schema);
        scans.delete(schema.name);
      }
      const maxTurnSize = Math.max(Math.floor(MAX_ROUND_SIZE / activeSchemas.size), INITIAL_TURN_SIZE);
      this.#turnSize = Math.min(this.#turnSize * 2, maxTurnSize);
    }
    return lastServed;
  }

  #startScan(member: PassMember, { quota }: RecordSelector, previousKeys: string[] = []): SchemaScan {
    const pass = this.#createPass(member);
    const { job } = member.sweep;
    // Each schema has a page size of its own, since its rows, triggers and indexes may differ.
    const pageSizer = new PageSizer(job, pass.sweep.entry.work);
    if (this.#lastPageSizer) pageSizer.inheritSize(this.#lastPageSizer);
    this.#lastPageSizer = pageSizer;
    const pageProcessor =
      job?.kind === "record"
        ? undefined
        : new PageProcessor(pass, this.jobEnqueuer, pageSizer, member.sweepCache);
    if (pageProcessor) this.pageProcessors.push(pageProcessor);
    const pages = scanCandidates(pass, quota, previousKeys, { getPageSize: () => this.#turnSize });
    return { pass, pages, pageProcessor };
  }
}
