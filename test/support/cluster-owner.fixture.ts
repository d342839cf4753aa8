import { startCluster } from "./cluster.ts";

const { url, directory } = await startCluster({ fsync: "off" });
console.log(JSON.stringify({ url, directory }));
process.stdin.resume();
