import type { Gaps } from "../monitoring/types.ts";
import { EXIT_FAILURE } from "./exit.ts";
import { type LoadedApp, withApp } from "./load-app.ts";
import type { ReadOptions } from "./options.ts";
import { printJson } from "./output.ts";

/**
 * Loads the app and prints the result of `fetchResult`, as JSON with `--json` and otherwise through
 * `printText`. Sets a failing exit code if a part of the result is missing because of an error.
 */
export async function fetchAndPrint<Result extends Partial<Gaps & { sweeps: Gaps[] }>>(
  options: ReadOptions,
  fetchResult: (loaded: LoadedApp) => Promise<Result>,
  printText: (result: Result) => void,
): Promise<void> {
  const result = await withApp(options, fetchResult);
  (options.json ? printJson : printText)(result);
  const gaps = [result, ...(result.sweeps ?? [])].flatMap((part) => part.gaps ?? []);
  if (gaps.some(({ reason }) => reason === "error")) process.exitCode = EXIT_FAILURE;
}
