// One of several worker processes. It runs until its stdin closes.
import { setTimeout as sleep } from "node:timers/promises";
import { createDuesweep, job } from "../../../dist/index.js";

const task = job("task", ({ wait }: { wait?: number }) => wait && sleep(wait));
const app = createDuesweep({ database: process.argv[2], jobs: [task], recurring: false, logger: false });
await app.start();
console.log("started");
process.stdin.resume().on("end", () => app.stop());
