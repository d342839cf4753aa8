import { AssertionError } from "node:assert";

const MAX_LIST_LENGTH = 30;

/** Formats `lines` as an indented list that follows a colon. */
export function formatList(lines: readonly string[]): string {
  const shownLines = lines.length === 0 ? ["(none)"] : lines.slice(0, MAX_LIST_LENGTH);
  if (lines.length > MAX_LIST_LENGTH) shownLines.push(`and ${lines.length - MAX_LIST_LENGTH} more`);
  return shownLines.map((line) => `\n  ${line}`).join("");
}

/** The multiset difference: each of `removedLines` removes one equal element of `lines`. */
export function subtractLines(lines: readonly string[], removedLines: readonly string[]): string[] {
  const remainingCounts = new Map<string, number>();
  for (const line of removedLines) remainingCounts.set(line, (remainingCounts.get(line) ?? 0) + 1);
  return lines.filter((line) => {
    const count = remainingCounts.get(line) ?? 0;
    remainingCounts.set(line, count - 1);
    return count <= 0;
  });
}

export function throwAssertionError(message: string, cause?: unknown): never {
  throw Object.assign(
    new AssertionError({ message, stackStartFn: throwAssertionError }),
    cause === undefined ? {} : { cause },
  );
}
