import { loadRecurringConfig, type RecurringConfig } from "../config/recurring-config.ts";
import { getPrimaryDatabase } from "../database/connection-config.ts";
import { Database } from "../database/database.ts";
import { getErrorMessage } from "../database/errors.ts";
import { assertMigrated, migrate } from "../database/migrator.ts";
import { Notifier } from "../database/notifier.ts";
import { ConnectionName } from "../database/pg-pool.ts";
import type { ErrorReporter } from "../errors.ts";
import { QueueAdmin } from "../queue/admin.ts";
import { Enqueuer } from "../queue/enqueue/enqueuer.ts";
import type { JobInserter } from "../queue/enqueue/job-inserter.ts";
import { requireSeparateDatabases } from "../queue/enqueue/outbox-relay.ts";
import type { QueueEvents } from "../queue/events.ts";
import { JobWaiter } from "../queue/job-waiter.ts";
import { HistoryRetention } from "../queue/maintenance/retention.ts";
import type { MaskingPolicy } from "../queue/masking-policy.ts";
import { AdminStore } from "../queue/store/admin-store.ts";
import { BatchReceiptStore } from "../queue/store/batch-receipt-store.ts";
import { ClaimStore } from "../queue/store/claim-store.ts";
import { CompletionStore } from "../queue/store/completion-store.ts";
import { DispatchStore } from "../queue/store/dispatch-store.ts";
import { InsertStore } from "../queue/store/insert-store.ts";
import { LaneStore } from "../queue/store/lane-store.ts";
import { LimitStore } from "../queue/store/limit-store.ts";
import { OutboxStore } from "../queue/store/outbox-store.ts";
import { OutcomeStore } from "../queue/store/outcome-store.ts";
import { PauseStore } from "../queue/store/pause-store.ts";
import { ProcessStore } from "../queue/store/process-store.ts";
import { ReceiptStore } from "../queue/store/receipt-store.ts";
import { RedactionStore } from "../queue/store/redaction-store.ts";
import { TimingStore } from "../queue/store/timing-store.ts";
import type { SchedulerEvents } from "../scheduler/recurring-task.ts";
import type { SweepEvents } from "../sweeps/events.ts";
import { TypedEventEmitter } from "../util/event-emitter.ts";
import { createDeduplicatingLogger, type Logger } from "../util/logger.ts";
import { type AppHooks, HookedJobInserter, type RedirectTarget } from "./hooks.ts";
import { type DuesweepOptions, parseSettings, type Settings } from "./settings.ts";

export type DuesweepEvents = QueueEvents & SchedulerEvents & SweepEvents;

/** The composition root's settings, databases and stores. Only app/ and testing/ use it. It connects lazily. */
export class AppContext {
  readonly options: DuesweepOptions;
  readonly settings: Settings;
  readonly hooks: AppHooks = {};
  readonly events: TypedEventEmitter<DuesweepEvents>;
  readonly logger: Logger;
  readonly maskingPolicy: MaskingPolicy;
  readonly reportError: ErrorReporter;
  /** The database of the application's tables. */
  readonly appDatabase: Database;
  /** The database of the jobs: `appDatabase`, unless the queue has a database of its own. */
  readonly queueDatabase: Database;
  /** Shared by the connections to both databases. */
  readonly connectionName = new ConnectionName();
  readonly notifier: Notifier;
  readonly adminStore: AdminStore;
  readonly batchReceiptStore: BatchReceiptStore;
  readonly claimStore: ClaimStore;
  readonly completionStore: CompletionStore;
  readonly dispatchStore: DispatchStore;
  readonly insertStore: InsertStore;
  readonly laneStore: LaneStore;
  readonly limitStore: LimitStore;
  /** Undefined unless the queue has a database of its own. */
  readonly outboxStore: OutboxStore | undefined;
  readonly pauseStore: PauseStore;
  readonly processStore: ProcessStore;
  readonly receiptStore: ReceiptStore;
  readonly timingStore: TimingStore;
  readonly redactionStore: RedactionStore;
  readonly queueAdmin: QueueAdmin;
  readonly inserter: JobInserter;
  readonly enqueuer: Enqueuer;
  readonly jobWaiter: JobWaiter;
  readonly retention: HistoryRetention;
  /** The app's database, then the queue's if it is separate. */
  readonly databases: Database[];
  /** `true` once the check has succeeded. */
  #schemaCheck: Promise<void> | true | undefined;

  constructor(givenOptions: DuesweepOptions) {
    this.settings = parseSettings(givenOptions);
    const options = { ...givenOptions, database: getPrimaryDatabase(givenOptions.database) };
    if (options.queueDatabase) options.queueDatabase = getPrimaryDatabase(options.queueDatabase);
    this.options = options;
    const { schema, lease, maxConnections, logger, middleware } = this.settings;
    const errorLogger = createDeduplicatingLogger(logger);

    const onRefusal = (error: unknown): void =>
      errorLogger.error(
        `A connection was refused, so the connection budget shrinks: ${getErrorMessage(error)}`,
      );
    const databaseSettings = {
      schema,
      lease,
      maxConnections,
      onRefusal,
      connectionName: this.connectionName,
    };
    const appDatabase = new Database(options.database, { ...databaseSettings, optionName: "database" });
    // An explicit `queueDatabase: undefined` throws. A fallback would silently use another queue than other processes.
    const queueDatabase =
      "queueDatabase" in options && options.queueDatabase !== options.database
        ? new Database(options.queueDatabase, { ...databaseSettings, optionName: "queueDatabase" })
        : appDatabase;
    this.databases = [...new Set([appDatabase, queueDatabase])];

    this.events = new TypedEventEmitter((error) =>
      errorLogger.error(`An event listener failed: ${getErrorMessage(error)}`),
    );
    this.logger = logger;
    this.maskingPolicy = this.settings.maskingPolicy;
    this.reportError = (serviceName, error) => {
      errorLogger.error(`${serviceName} failed and will retry: ${getErrorMessage(error)}`);
      this.events.emit("error", { error });
    };
    this.appDatabase = appDatabase;
    this.queueDatabase = queueDatabase;
    this.notifier = new Notifier(queueDatabase, this.reportError);

    const usesOutbox = queueDatabase !== appDatabase;
    this.adminStore = new AdminStore(queueDatabase);
    this.batchReceiptStore = new BatchReceiptStore(queueDatabase, appDatabase);
    this.claimStore = new ClaimStore(queueDatabase);
    this.completionStore = new CompletionStore(queueDatabase);
    this.dispatchStore = new DispatchStore(queueDatabase);
    this.insertStore = new InsertStore(queueDatabase, this.notifier);
    this.laneStore = new LaneStore(queueDatabase);
    this.limitStore = new LimitStore(queueDatabase);
    this.outboxStore = usesOutbox ? new OutboxStore(queueDatabase, appDatabase) : undefined;
    this.receiptStore = new ReceiptStore(queueDatabase, appDatabase);
    this.timingStore = new TimingStore(queueDatabase);
    this.redactionStore = new RedactionStore(queueDatabase);
    this.pauseStore = new PauseStore(queueDatabase);
    this.processStore = new ProcessStore(queueDatabase, appDatabase);

    const { adminStore, pauseStore, notifier, events } = this;
    this.retention = new HistoryRetention(this.settings, queueDatabase);
    this.queueAdmin = new QueueAdmin({ adminStore, pauseStore, notifier, events, logger });
    this.inserter = new HookedJobInserter(
      this.insertStore,
      { mergesEnqueues: !queueDatabase.isEmbedded, usesOutbox },
      this.hooks,
    );
    this.enqueuer = new Enqueuer({
      inserter: this.inserter,
      events,
      middleware,
      waitUntilReady: () => this.waitUntilReady(),
      hasLegacyProcess: () => this.getEffectiveContext().processStore.hasLegacyProcess(),
      registerRedactList: async (job) => {
        await this.waitUntilReady();
        this.maskingPolicy.addJobs([job]);
        await this.getEffectiveContext().redactionStore.storeKeys([job]);
      },
    });
    this.jobWaiter = new JobWaiter({
      outcomeStore: new OutcomeStore(queueDatabase),
      notifier,
      reportError: this.reportError,
      waitUntilReady: () => this.waitUntilReady(),
    });
  }

  /** Migrates or checks the schema, once. Afterwards returns undefined, so that hot paths need no await. */
  waitUntilReady(): Promise<void> | undefined {
    const target = this.hooks.getRedirectTarget?.();
    if (target) return target.waitUntilReady();
    if (this.#schemaCheck === true) return undefined;
    // Inside the caller's transaction on an embedded database, a rollback would undo the migration.
    if (this.appDatabase.isInTransaction) return this.#prepareSchema();
    this.#schemaCheck ??= this.#prepareSchema().then(
      () => {
        this.#schemaCheck = true;
      },
      (error: unknown) => {
        this.#schemaCheck = undefined;
        throw error;
      },
    );
    return this.#schemaCheck;
  }

  /** Returns the context of the open test app that this app is redirected to, or else this context. */
  getEffectiveContext(): RedirectTarget {
    return this.hooks.getRedirectTarget?.() ?? this;
  }

  /** Returns the names of the migrations that were applied. */
  async migrate(): Promise<string[]> {
    const appliedNames = new Set<string>();
    for (const database of this.databases) for (const name of await migrate(database)) appliedNames.add(name);
    await this.#storeSettings();
    return [...appliedNames];
  }

  /** Reads recurring.yml as it is on disk now. Returns undefined under `recurring: false`. */
  readRecurring(): RecurringConfig | undefined {
    const { recurring, env, timeZone } = this.settings;
    if (recurring === false) return undefined;
    const config = loadRecurringConfig(recurring, { env, timeZone });
    this.maskingPolicy.addEntries(config.entries);
    const { rewriteEntry } = this.hooks;
    return rewriteEntry ? { ...config, entries: config.entries.map(rewriteEntry) } : config;
  }

  async #prepareSchema(): Promise<void> {
    await requireSeparateDatabases(this.appDatabase, this.queueDatabase);
    if (this.settings.migrate) return void (await this.migrate());
    for (const database of this.databases) await assertMigrated(database);
    await this.#storeSettings();
  }

  async #storeSettings(): Promise<void> {
    await this.redactionStore.storeKeys([...this.settings.jobs.values()]);
    for (const database of this.databases) await this.retention.tryStore(database);
  }
}
