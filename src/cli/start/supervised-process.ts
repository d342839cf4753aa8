import { type ChildProcess, fork } from "node:child_process";
import type { StartOptions } from "../../app/start-options.ts";
import type { Health } from "../../monitoring/types.ts";
import { waitWithTimeout } from "../../util/timeout.ts";
import type { AppOptions } from "../options.ts";

/** Passed to a child process as JSON in its only argument. */
export interface ChildOptions extends AppOptions {
  role: StartOptions;
}

export type IpcRequest = "reload" | "health";

/** A child sends the first response unrequested, to signal that it has started. */
export type IpcHealthResponse = Health;

const ENTRY_POINT = new URL("child-main.js", import.meta.url);
const HEALTH_TIMEOUT_MS = 3000;

/** The supervisor's handle to one child process, from fork to exit. */
export class SupervisedProcess {
  /** Resolves to `true` once the child has started, or to `false` if it exits first. */
  readonly started: Promise<boolean>;
  /** Resolves to the cause of the exit, such as `SIGKILL` or `exit code 1`. */
  readonly exited: Promise<string>;
  readonly #process: ChildProcess;
  #isRunning = false;
  #nextResponse: Promise<IpcHealthResponse> | undefined;

  constructor(childOptions: ChildOptions) {
    this.#process = fork(ENTRY_POINT, [JSON.stringify(childOptions)]);
    this.exited = new Promise<string>((resolve) => {
      this.#process.on("exit", (code, signal) => resolve(signal ?? `exit code ${code}`));
      this.#process.on("error", ({ message }) => this.pid ?? resolve(message));
    }).finally(() => {
      this.#isRunning = false;
    });
    const firstResponse = this.#waitForResponse().then(() => {
      this.#isRunning = this.#process.connected;
      return true;
    });
    this.started = Promise.race([firstResponse, this.exited.then(() => false)]);
  }

  get pid(): number | undefined {
    return this.#process.pid;
  }

  /**
   * Waits for startup before it sends the request, because a starting child may have read the previous file.
   */
  async reload(): Promise<void> {
    if (await this.started) this.#sendRequest("reload");
  }

  /** Returns one sentence for each problem, or an empty array if the child is healthy. */
  async getHealthProblems(): Promise<string[]> {
    if (!this.#isRunning) return [`The process ${this.pid} is being started or replaced.`];
    if (!this.#nextResponse) this.#sendRequest("health");
    const response = this.#waitForResponse();
    if (!(await waitWithTimeout(HEALTH_TIMEOUT_MS, response)))
      return [`The process ${this.pid} did not respond within ${HEALTH_TIMEOUT_MS} ms.`];
    return (await response).problems.map((problem) => `Process ${this.pid}: ${problem}`);
  }

  sendSignal(signal: NodeJS.Signals): void {
    this.#process.kill(signal);
  }

  #sendRequest(request: IpcRequest): void {
    this.#process.send(request, () => {});
  }

  #waitForResponse(): Promise<IpcHealthResponse> {
    this.#nextResponse ??= new Promise((resolve) => {
      this.#process.once("message", (response: IpcHealthResponse) => {
        this.#nextResponse = undefined;
        resolve(response);
      });
    });
    return this.#nextResponse;
  }
}
