import { createInterface } from "node:readline";

const HANDLER_WAIT_TIMEOUT_MS = 300;

let blockDurationMs = 0;
let clockSkewMs = 0;

/** A handler calls this in its transaction, so that the event loop blocks while a record is locked. */
export function blockIfRequested(): void {
  if (blockDurationMs > 0) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, blockDurationMs);
  blockDurationMs = 0;
}

/** Reads `block MS` and `skew MS` from stdin. Exits when stdin closes, because the parent process has exited. */
export function listenForFaultCommands(): void {
  const getSkewedTime = (): number => RealDate.now() + clockSkewMs;
  const RealDate = Date;
  globalThis.Date = new Proxy(RealDate, {
    construct: (target, args, newTarget) =>
      Reflect.construct(target, args.length > 0 ? args : [getSkewedTime()], newTarget),
    get: (target, key) => (key === "now" ? getSkewedTime : Reflect.get(target, key)),
  });

  createInterface(process.stdin)
    .on("close", () => process.exit(1))
    .on("line", (line) => {
      const [command, valueMs] = line.split(" ");
      if (command === "skew") {
        clockSkewMs = Number(valueMs);
        return;
      }
      blockDurationMs = Number(valueMs);
      setTimeout(blockIfRequested, HANDLER_WAIT_TIMEOUT_MS);
    });
}
