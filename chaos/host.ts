import type { RunningProcess } from "../test/support/process.ts";
import type { FaultyProxy } from "../test/support/proxy.ts";
import type { Launcher } from "./launcher.ts";

export const START_TIMEOUT_MS = 90_000;

/** A simulated machine with one worker. It has its own proxy for each server, so that it can be partitioned alone. */
export class Host {
  readonly proxies: FaultyProxy[];
  worker: RunningProcess;
  /** Settles when every fault queued on this host has ended. */
  idle: Promise<void>;
  readonly #launcher: Launcher;

  constructor(launcher: Launcher, proxies: FaultyProxy[]) {
    this.proxies = proxies;
    this.#launcher = launcher;
    this.worker = this.#spawnWorker();
    this.idle = this.#waitForStart();
  }

  runExclusive(fault: () => Promise<void>): Promise<void> {
    this.idle = this.idle.then(fault);
    return this.idle;
  }

  /** Starts a worker of the latest release. The caller must stop the previous worker. */
  async startWorker(): Promise<void> {
    this.worker = this.#spawnWorker();
    await this.#waitForStart();
  }

  /** See programs/fault-hooks.ts. */
  sendFaultCommand(command: "block" | "skew", valueMs: number): void {
    this.worker.child.stdin.write(`${command} ${valueMs}\n`);
  }

  #spawnWorker(): RunningProcess {
    return this.#launcher.start("worker", this.proxies);
  }

  async #waitForStart(): Promise<void> {
    await this.worker.waitForLine(/^started$/, START_TIMEOUT_MS);
  }
}
