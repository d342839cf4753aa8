import { type ChildProcessWithoutNullStreams, spawn } from "node:child_process";
import { waitUntil } from "./wait-until.ts";

export interface ProcessOptions {
  cwd?: string;
  /** Added to this process's environment; `undefined` removes a variable. */
  env?: NodeJS.ProcessEnv;
  uid?: number;
  gid?: number;
}

export interface ExitResult {
  code: number | null;
  signal: NodeJS.Signals | null;
  stdout: string;
  stderr: string;
}

/** Spawns the current Node.js executable. */
export function startNode(args: string[], options?: ProcessOptions): RunningProcess {
  return new RunningProcess(process.execPath, args, options);
}

export class RunningProcess {
  stdout = "";
  stderr = "";
  /** Both streams, in order of arrival. */
  output = "";
  /** Resolves once the process has exited and its output streams have closed. */
  readonly exited: Promise<ExitResult>;
  readonly child: ChildProcessWithoutNullStreams;
  #hasExited = false;

  constructor(command: string, args: string[], options: ProcessOptions = {}) {
    this.child = spawn(command, args, { ...options, env: { ...process.env, ...options.env } });
    for (const stream of ["stdout", "stderr"] as const) {
      this.child[stream].setEncoding("utf8").on("data", (text: string) => {
        this[stream] += text;
        this.output += text;
      });
    }
    const killWithParent = (): void => this.signal("SIGKILL");
    process.setMaxListeners(process.getMaxListeners() + 1).on("exit", killWithParent);
    this.exited = new Promise((resolve, reject) => {
      this.child.on("error", reject).on("close", (code, signal) => {
        this.#hasExited = true;
        process.off("exit", killWithParent).setMaxListeners(process.getMaxListeners() - 1);
        resolve({ code, signal, stdout: this.stdout, stderr: this.stderr });
      });
    });
  }

  get pid(): number | undefined {
    return this.child.pid;
  }

  /** Returns the complete lines of stdout and stderr that contain or match `pattern`. */
  lines(pattern: string | RegExp = ""): string[] {
    return [this.stdout, this.stderr]
      .flatMap((text) => text.split("\n").slice(0, -1))
      .filter((line) => (typeof pattern === "string" ? line.includes(pattern) : line.search(pattern) >= 0));
  }

  /** Resolves with the first line that matches `pattern`, even one printed before the call. */
  async waitForLine(pattern: string | RegExp, timeoutMs?: number): Promise<string> {
    await waitUntil(() => this.#hasExited || this.lines(pattern).length > 0, { timeout: timeoutMs }).catch(
      () => {},
    );
    const [line] = this.lines(pattern);
    if (line !== undefined) return line;
    const reason = this.#hasExited ? "The process exited" : "The timeout expired";
    throw new Error(`${reason} before a line matched ${pattern}. The output was:\n${this.output}`);
  }

  signal(signal: NodeJS.Signals): void {
    this.child.kill(signal);
  }

  /** Sends SIGKILL, which also ends a suspended process. Idempotent. */
  async stop(): Promise<void> {
    this.signal("SIGKILL");
    await this.exited;
  }
}
