// A worker child process. It prints a line at each step, and its handlers wait for a line on stdin.
import { once } from "node:events";
import { existsSync, writeSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { sql } from "drizzle-orm";
import { createDuesweep, job, recordJob } from "duesweep";

const { start, blocksRecordHandler, clockSkewMs = 0, ...options } = JSON.parse(process.argv[2]);
const printLine = (line) => writeSync(1, `${line}\n`);
const input = once(process.stdin, "data");

const getRealTime = Date.now;
globalThis.Date = class extends Date {
  static now() {
    return getRealTime() + clockSkewMs;
  }
  constructor(...args) {
    super(...(args.length === 0 ? [new.target.now()] : args));
  }
};

async function waitForInput() {
  printLine("working");
  await input;
  printLine("worked");
}

const jobs = [
  job("work", waitForInput),
  job("single", waitForInput, { concurrency: { limit: 1 } }),
  job("block", (releasePath) => {
    printLine("blocking");
    while (!existsSync(releasePath)) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 20);
  }),
  job("neighbour", () => sleep(100)),
  job("exhaust", async () => {
    await sleep(0);
    const allocations = [];
    for (;;) allocations.push(new Array(1_000_000).fill(0));
  }),
  recordJob("incinerate", "messages", async ({ id }, { tx }) => {
    await tx.execute(sql`insert into effects values (${id})`);
    printLine(`locked ${id}`);
    if (blocksRecordHandler) await input;
    await tx.execute(sql`delete from messages where id = ${id}`);
  }),
];

const app = createDuesweep({ jobs, recurring: false, ...options });
for (const name of ["job:finished", "pass:finished", "process:lost", "sweep:waiting"])
  app.on(name, () => printLine(name));
await app.start(start);
printLine("started");
