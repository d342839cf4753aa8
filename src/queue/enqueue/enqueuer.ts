import { randomUUID } from "node:crypto";
import { type ExternalTransaction, toQueryExecutor } from "../../database/transaction-adapters.ts";
import { ConfigError, DuesweepError } from "../../errors.ts";
import { throwInvalidOption, validateOptionKeys } from "../../util/validation.ts";
import { encodeArguments } from "../args-codec.ts";
import { validateArguments } from "../args-validation.ts";
import type { EventSink } from "../events.ts";
import {
  type EnqueueResult,
  INSERT_OPTIONS,
  type InsertBatch,
  InsertRow,
  resolveInsertParams,
} from "../insert-options.ts";
import {
  type BatchCallbacks,
  type Enqueue,
  type EnqueueMany,
  type EnqueueOptions,
  type Job,
  type JobSpec,
  validateJob,
  validateJobSpec,
} from "../job.ts";
import { formatScopedKey } from "../limits.ts";
import { applyMiddleware, type Middleware } from "../middleware.ts";
import type { InsertGuard } from "../store/insert-store.ts";
import { canShareStatement, type JobInserter } from "./job-inserter.ts";

export interface EnqueuerDependencies {
  inserter: JobInserter;
  events: EventSink;
  middleware: Middleware[];
  /** Returns a promise until the schema has been checked. */
  waitUntilReady(): Promise<void> | undefined;
  /** Whether a process of version 0.1.0 is running. */
  hasLegacyProcess(): Promise<boolean>;
  /** Makes the `redact` list of `job` known to other processes. */
  registerRedactList(job: Job<never>): Promise<void>;
}

export interface BatchOptions extends BatchCallbacks {
  tx?: ExternalTransaction;
}

export const BATCH_CALLBACKS = ["followUp", "onSuccess", "onFailure"] as const;
const CALLBACK_CONDITIONS = { followUp: undefined, onSuccess: "success", onFailure: "failure" } as const;
const ENQUEUE_OPTIONS = [...INSERT_OPTIONS, "tx", "unique", "debounce"];

/** Validates the application's enqueue calls, applies middleware, and builds the rows to insert. */
export class Enqueuer {
  readonly #dependencies: EnqueuerDependencies;

  constructor(dependencies: EnqueuerDependencies) {
    this.#dependencies = dependencies;
  }

  readonly enqueue = (async (job: Job<unknown>, args?: unknown, options?: EnqueueOptions) =>
    (await this.enqueueMany(job, [args], options))[0]) as Enqueue;

  readonly enqueueMany = (async (job: Job<unknown>, argsList: unknown[], options: EnqueueOptions = {}) => {
    // Before validation and middleware, which may let a later call overtake this one.
    const calledAtMs = options?.debounce === undefined ? undefined : performance.now();
    validateJob(job);
    validateOptionKeys("enqueue()", options, ENQUEUE_OPTIONS);
    if (!Array.isArray(argsList)) throwInvalidOption("The list given to enqueueMany()", "an array", argsList);
    if (job.schema) for (const args of argsList) await validateArguments(job.name, job.schema, args);
    if (job.redact) await this.#dependencies.registerRedactList(job);
    return await this.#applyMiddleware(job, argsList, (meta) =>
      this.insert([buildInsertBatch(job, argsList, options, meta, calledAtMs)], options.tx),
    );
  }) as EnqueueMany;

  readonly enqueueBatch = async (calls: JobSpec[], options: BatchOptions = {}): Promise<{ id: string }> => {
    validateOptionKeys("enqueueBatch()", options, [...BATCH_CALLBACKS, "tx"]);
    const id = randomUUID();
    await this.insert(await this.buildBatch(id, calls, options), options.tx);
    return { id };
  };

  /** Returns the rows of a batch's jobs, and then those of its callbacks. */
  async buildBatch(batchId: string, calls: JobSpec[], callbacks: BatchCallbacks): Promise<InsertBatch[]> {
    if (!Array.isArray(calls)) throwInvalidOption("The list of a batch's jobs", "an array", calls);
    const batches: InsertBatch[] = [];
    const addJob = async (
      { job, args, options: insertOptions }: JobSpec,
      callbackName?: keyof BatchCallbacks,
    ): Promise<void> => {
      const followsBatch = callbackName && true;
      const batchCondition = callbackName && CALLBACK_CONDITIONS[callbackName];
      if (job.schema) await validateArguments(job.name, job.schema, args);
      if (job.redact) await this.#dependencies.registerRedactList(job);
      const batch = await this.#applyMiddleware(job, [args], async (meta) => {
        const baseBatch = buildInsertBatch(
          job,
          [args],
          insertOptions,
          followsBatch ? { ...meta, batchId } : meta,
        );
        return { ...baseBatch, placement: { ...baseBatch.placement, batchId, followsBatch, batchCondition } };
      });
      appendBatch(batches, batch);
    };
    for (const call of calls) await addJob(validateJobSpec("Each job of a batch", call));
    for (const name of BATCH_CALLBACKS)
      if (callbacks[name]) await addJob(validateJobSpec(`"${name}"`, callbacks[name]), name);
    if (callbacks.onSuccess ?? callbacks.onFailure) await this.#validateNoLegacyProcess();
    return batches;
  }

  async #validateNoLegacyProcess(): Promise<void> {
    await this.#dependencies.waitUntilReady();
    if (!(await this.#dependencies.hasLegacyProcess())) return;
    throw new DuesweepError(
      'A batch cannot have "onSuccess" or "onFailure" while a process of duesweep 0.1.0 is running, which would ' +
        'run them whatever the outcome. Stop that process, or use "followUp".',
    );
  }

  #applyMiddleware<Result>(
    { name }: Job<never>,
    argsList: unknown[],
    callback: (meta?: Record<string, unknown>) => Promise<Result>,
  ): Promise<Result> {
    const { middleware } = this.#dependencies;
    if (middleware.length === 0) return callback();
    const request = { name, argsList, meta: {} };
    const hooks = middleware.map((layer) => layer.enqueue?.bind(layer));
    return applyMiddleware(hooks, request, async () => callback(request.meta));
  }

  /** `guard` applies only without `tx`. */
  async insert(
    batches: InsertBatch[],
    tx: ExternalTransaction | undefined,
    guard?: InsertGuard,
  ): Promise<EnqueueResult[]> {
    const session = tx === undefined ? undefined : toQueryExecutor(tx);
    const schemaCheck = this.#dependencies.waitUntilReady();
    if (schemaCheck) await schemaCheck;
    const results = await (session
      ? this.#dependencies.inserter.insertInTransaction(session, batches)
      : this.#dependencies.inserter.insert(batches, guard));
    if (this.#dependencies.events.hasListeners("job:enqueued")) {
      const jobParams = batches.flatMap(({ placement, items }) => items.map(() => placement));
      jobParams.forEach(({ name, queue }, index) => {
        this.#dependencies.events.emit("job:enqueued", { ...(results[index] as EnqueueResult), name, queue });
      });
    }
    return results;
  }
}

/** Merges `batch` into the last of `batches` if they can share a statement. */
export function appendBatch(batches: InsertBatch[], batch: InsertBatch): void {
  const last = batches.at(-1);
  if (last && canShareStatement(last, batch)) last.items.push(...batch.items);
  else batches.push(batch);
}

/** One job's arguments as they are stored, with the keys of its limits. */
export function buildInsertRow(job: Job<never>, args: unknown): InsertRow {
  const encoded = encodeArguments(job.name, job.references ? job.references.toKeys(args) : args);
  return new InsertRow(encoded, job.concurrency?.getKey(args), job.rate?.getKey(args));
}

function buildInsertBatch(
  job: Job<never>,
  argsList: unknown[],
  options: EnqueueOptions,
  meta: Record<string, unknown> | undefined,
  calledAtMs?: number,
): InsertBatch {
  const { unique, debounce } = options;
  if (unique !== undefined && debounce !== undefined) {
    throw new ConfigError('enqueue() takes "unique" or "debounce", not both.');
  }
  const key = unique !== undefined ? unique : debounce;
  // A running job that was enqueued as unique would not know to run again, so debounce keys have their own namespace.
  const prefix = unique === undefined ? "debounce " : "";
  const items = Array.from(argsList, (args) => {
    const item = buildInsertRow(job, args);
    if (key === undefined) return item;
    const inputKey = typeof key === "function" ? key(args) : key;
    item.uniqueKey = prefix + formatScopedKey("A unique or debounce key", job.name, inputKey);
    item.calledAtMs = calledAtMs;
    return item;
  });
  let placement = resolveInsertParams("enqueue()", options, job.insertParams);
  if (meta && Object.keys(meta).length > 0)
    placement = { ...placement, meta: encodeArguments(job.name, meta, "meta") };
  return {
    placement,
    items,
    onConflict: key === undefined ? undefined : unique === undefined ? "replace" : "skip",
  };
}
