// Run after changing a key of recurring.yml: node scripts/write-recurring-schema.ts
import { execFileSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { buildRecurringJsonSchema } from "../src/config/entry-schema.ts";

const FILE = "recurring.schema.json";

writeFileSync(FILE, JSON.stringify(buildRecurringJsonSchema()));
execFileSync("npx", ["biome", "format", "--write", FILE], { stdio: "inherit" });
