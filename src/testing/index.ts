export type { PerformedJob } from "./job-spy.ts";
export type { EnqueuedJob } from "./sandbox/queries.ts";
export { testApp } from "./test-app.ts";
export type { TestApp } from "./types.ts";
