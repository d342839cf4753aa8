import { createHash } from "node:crypto";
import { once } from "node:events";
import { mkdir, realpath, rm } from "node:fs/promises";
import { connect, createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { DuesweepError } from "../../errors.ts";

/**
 * Locks `directory` against a second process, which would lose committed rows, and returns the unlock
 * function. The lock is a listening socket, which the operating system closes however the process exits.
 */
export async function lockDirectory(directory: string): Promise<() => void> {
  await mkdir(directory, { recursive: true });
  const digest = createHash("sha256")
    .update(await realpath(directory))
    .digest("hex");
  const address = await prepareSocketAddress(`duesweep-${digest.slice(0, 24)}`);
  const server = createServer((socket) => socket.destroy()).unref();
  try {
    await once(server.listen({ path: address, exclusive: true }), "listening");
  } catch (cause) {
    if ((cause as NodeJS.ErrnoException).code !== "EADDRINUSE") throw cause;
    throw new DuesweepError(
      `The embedded database in ${directory} is open in another process. It supports one process at a time: ` +
        "stop the other process, or use a PostgreSQL server.",
    );
  }
  return () => void server.close();
}

async function prepareSocketAddress(name: string): Promise<string> {
  if (process.platform === "linux") return `\0${name}`;
  if (process.platform === "win32") return `\\\\.\\pipe\\${name}`;
  // On other platforms the socket is a file, and a killed process leaves a stale one with no listener.
  const path = join(tmpdir(), name);
  const probe = connect(path);
  await once(probe, "connect").catch(() => rm(path, { force: true }));
  probe.destroy();
  return path;
}
