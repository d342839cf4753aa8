import { chown, mkdtemp, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import type { ServerSettings } from "./cluster.ts";
import { findFreePort, getServerAddress, LOOPBACK, replaceUrlPort } from "./loopback.ts";
import { RunningProcess } from "./process.ts";
import { findProgram, getServerAccount } from "./programs.ts";

export interface PgBouncer {
  url: string;
  stop(): Promise<void>;
}

/** Starts PgBouncer in transaction mode in front of the server at `url`. `settings` override the defaults. */
export async function startPgBouncer(url: string, settings: ServerSettings = {}): Promise<PgBouncer> {
  const program = findProgram("pgbouncer");
  if (!program) throw new Error("pgbouncer was not found. Install it, or put it on the PATH.");
  const port = await findFreePort();
  const account = getServerAccount();
  const cwd = await mkdtemp(join(tmpdir(), "duesweep-pgbouncer-"));
  try {
    if (account) await chown(cwd, account.uid, account.gid);
    await writeFile(join(cwd, "pgbouncer.ini"), buildConfigFile(url, port, settings));
    const child = new RunningProcess(program, ["pgbouncer.ini"], { ...account, cwd });
    await child.waitForLine("process up");
    return { url: replaceUrlPort(url, port), stop: () => child.stop() };
  } finally {
    await rm(cwd, { recursive: true });
  }
}

function buildConfigFile(url: string, listenPort: number, settings: ServerSettings): string {
  const { username, password } = new URL(url);
  const { host, port } = getServerAddress(url);
  const login = `user=${decodeURIComponent(username)} ${password && `password=${decodeURIComponent(password)}`}`;
  const mergedSettings = {
    listen_addr: LOOPBACK,
    listen_port: listenPort,
    unix_socket_dir: "",
    auth_type: "any",
    pool_mode: "transaction",
    ...settings,
  };
  const lines = Object.entries(mergedSettings).map(([name, value]) => `${name} = ${value}`);
  return ["[databases]", `* = host=${host} port=${port} ${login}`, "[pgbouncer]", ...lines, ""].join("\n");
}
