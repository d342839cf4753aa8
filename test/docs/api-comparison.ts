import { getBlocks, isApiDeclaration } from "./pages.ts";

/** Types that docs/api.md names without declaring. Those that are not exported are derived from public ones. */
const UNDECLARED_TYPES = `
import type { InferSelectModel, SQL } from "drizzle-orm";
import type { ExtraConfigColumn, IndexBuilder, PgTable, timestamp } from "drizzle-orm/pg-core";
import type * as actual from "duesweep";
import type { Job, SweepJob } from "duesweep";
type Db = actual.Duesweep["db"];
type Tx = actual.RecordContext["tx"];
type DatabaseOption = NonNullable<actual.DuesweepOptions["database"]>;
type CallerTransaction = NonNullable<actual.EnqueueOptions["tx"]>;
type StandardSchema<Input, Args> = NonNullable<actual.JobOptions<Args, Input>["schema"]>;
type HourWindow = NonNullable<actual.Schedule["window"]>;
type Rule = NonNullable<actual.DuesweepEvents["rule:changed"]["rule"]>;
type Snooze = ReturnType<typeof actual.snooze>;
type Embedded = ReturnType<typeof actual.embedded>;
`;

/**
 * Assignability ignores a missing optional field or trailing parameter. `Shape` makes both required, recursively, and
 * turns parameters into fields so that they are compared invariantly.
 */
const SHAPE_TYPE = `
type Opaque =
  | string | number | boolean | null | undefined | void | Date | Error | AbortSignal | Job<never> | SweepJob | PgTable
  | SQL | ExtraConfigColumn | IndexBuilder | Db | Tx | DatabaseOption | CallerTransaction | HourWindow;
type Shape<T, Depth extends unknown[] = []> =
  Depth["length"] extends 8 ? "too deep"
  : unknown extends T ? "unknown"
  : T extends Opaque ? T
  : T extends Promise<infer Value> ? { promise: Shape<Value, [...Depth, 0]> }
  : T extends (...parameters: infer List) => infer Result
    ? { parameters: Shape<List, [...Depth, 0]>; result: Shape<Result, [...Depth, 0]> }
  : { -readonly [Key in keyof T]-?: Shape<T[Key], [...Depth, 0]> };
declare function getValue<T>(): T;
`;

const TYPE_ARGUMENTS: Record<string, string> = {
  Capped: '<"due">',
  EnqueueOptions: "<{ id: number }>",
  JobOptions: "<{ id: number }, { id: string }>",
  Step: "<number>",
};

/** Returns statements that fail to compile unless the documented and actual types of the export are equal. */
function buildAssertions(kind: string, name: string): string {
  const typeArguments = TYPE_ARGUMENTS[name] ?? "";
  const operator = kind === "function" ? "typeof " : "";
  const documented = `${operator}${name}${typeArguments}`;
  const actual = `${operator}actual.${name}${typeArguments}`;
  return [
    [documented, actual],
    [actual, documented],
  ]
    .map(
      ([from, to]) =>
        `getValue<${from}>() satisfies ${to}; getValue<Shape<${from}>>() satisfies Shape<${to}>;`,
    )
    .join("\n");
}

/** Returns a module with the declarations of docs/api.md, at the page's line numbers, and their assertions. */
export function buildApiComparisonFiles(): Record<string, string> {
  let declarations = "";
  for (const { line, code } of getBlocks("ts").filter(isApiDeclaration))
    declarations += "\n".repeat(line - declarations.split("\n").length) + code;
  const assertions = [...declarations.matchAll(/^export (?:declare )?(function|interface|type) (\w+)/gm)].map(
    ([, kind = "", name = ""]) => buildAssertions(kind, name),
  );
  return { "api.ts": [declarations, UNDECLARED_TYPES, SHAPE_TYPE, ...assertions].join("\n") };
}
