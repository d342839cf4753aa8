import { Duplex } from "node:stream";
import type { PGlite } from "@electric-sql/pglite";
import { ConfigError } from "../../errors.ts";
import type { EmbeddedDatabaseConfig, EmbeddedOverrides } from "./config.ts";
import { lockDirectory } from "./directory-lock.ts";

const TERMINATE = "X".charCodeAt(0);
const IDLE_DELAY_MS = 50;
const READY_AND_IDLE = Buffer.from("Z\0\0\0\x05I", "latin1");

/**
 * PostgreSQL has one timer, which it only reschedules to an earlier time, so a 1 ms timeout drains it.
 * Flushing the statistics prevents another timer.
 */
const DRAIN_TIMER_SQL = "set local statement_timeout = 1; select pg_stat_force_next_flush()";

interface PgliteInstance {
  pglite: PGlite;
  unlock(): void;
}

/** Creates socket-like streams to PGlite, so that pg and all SQL treat it as a PostgreSQL server. */
export class PgliteSocketFactory {
  readonly #directory: string | undefined;
  readonly #overrides: EmbeddedOverrides | undefined;
  #instance: Promise<PgliteInstance> | undefined;
  #scheduleTimerDrain: ReturnType<typeof createTimerDrainScheduler> | undefined;

  constructor({ directory, overrides }: EmbeddedDatabaseConfig) {
    this.#overrides = overrides;
    this.#directory = directory;
  }

  createSocket(): Duplex {
    let pglite: PGlite;
    const socket = new Duplex({
      read: () => {},
      writev: (chunks, done) => {
        const message = Buffer.concat(chunks.map(({ chunk }) => chunk as Buffer));
        if (message[0] === TERMINATE) return void socket.destroy();
        this.#scheduleTimerDrain?.();
        pglite.execProtocolRaw(message).then((response) => {
          const copy = Buffer.from(response);
          this.#scheduleTimerDrain?.(copy);
          // Responding in the same event loop iteration would let a busy worker starve timers and signal
          // handlers.
          setImmediate(() => socket.push(copy));
          done();
        }, done);
      },
    });
    const connect = async (): Promise<void> => {
      pglite = await this.#resetSession();
      socket.emit("connect");
    };
    return Object.assign(socket, {
      connect: () => void connect().catch((error: Error) => socket.destroy(error)),
      setNoDelay: () => {},
      ref: () => {},
      unref: () => {},
    });
  }

  /** An in-memory database stays open, since closing it would lose its data. */
  async close(): Promise<void> {
    if (this.#directory === undefined) return;
    const instance = await this.#instance?.catch(() => undefined);
    this.#instance = undefined;
    this.#scheduleTimerDrain?.();
    await instance?.pglite.close();
    instance?.unlock();
  }

  async #resetSession(): Promise<PGlite> {
    this.#instance ??= this.#open();
    try {
      const { pglite } = await this.#instance;
      this.#scheduleTimerDrain?.();
      // All connections share one session, so a new one must roll back the previous one's open transaction.
      await pglite.exec("rollback");
      await pglite.exec("deallocate all; set time zone 'UTC'");
      return pglite;
    } catch (error) {
      this.#instance = undefined;
      throw error;
    }
  }

  async #open(): Promise<PgliteInstance> {
    // The inner comment keeps webpack and Turbopack from failing a build that lacks this optional package.
    const { PGlite, protocol } = await import(/* webpackIgnore: true */ "@electric-sql/pglite").catch(
      (cause: unknown) => {
        const hint = "Install it with: npm install @electric-sql/pglite";
        throw new ConfigError(`embedded() needs PGlite. ${hint}`, { cause });
      },
    );
    const unlock = this.#directory === undefined ? () => {} : await lockDirectory(this.#directory);
    // After crash recovery, the startup progress timer would repeat indefinitely and keep the process alive.
    const startParams = [...PGlite.defaultStartParams, "-c", "log_startup_progress_interval=0"];
    try {
      const pglite = await (this.#overrides?.create(PGlite as never) ??
        PGlite.create(this.#directory, { startParams }));
      this.#scheduleTimerDrain = createTimerDrainScheduler(
        pglite as PGlite,
        protocol.serialize.query(DRAIN_TIMER_SQL),
      );
      return { pglite: pglite as PGlite, unlock };
    } catch (error) {
      unlock();
      throw error;
    }
  }
}

/**
 * PGlite's timers run on this process's event loop and are never cancelled. One would keep a finished script
 * alive for ten seconds, or for minutes after a record transaction. Returns a function to call with each
 * response, which schedules `drainMessage` once the session is idle. Call it without an argument before any
 * other use of `pglite`, to cancel that.
 */
function createTimerDrainScheduler(pglite: PGlite, drainMessage: Uint8Array): (response?: Buffer) => void {
  let idleTimer: NodeJS.Timeout | undefined;
  return (response) => {
    clearTimeout(idleTimer);
    if (!response?.subarray(-READY_AND_IDLE.length).equals(READY_AND_IDLE)) return;
    idleTimer = setTimeout(() => pglite.execProtocolRaw(drainMessage).catch(() => {}), IDLE_DELAY_MS).unref();
  };
}
