import type { Capped, FileDifference, Gap, Instant, WindowStatus } from "../monitoring/types.ts";
import { escapeControlCharacters, formatNumber, formatSeconds, getSecondsBetween } from "../util/format.ts";
import { printStyled } from "./output.ts";

/** Formats `instant` relative to `now`, such as `in 5m` or `2h ago`. */
export function formatRelativeTime(instant: Instant | null | undefined, now: Instant): string | undefined {
  if (!instant) return undefined;
  const seconds = getSecondsBetween(now, instant);
  return seconds > 0 ? `in ${formatSeconds(seconds)}` : `${formatSeconds(-seconds)} ago`;
}

export function formatInstant(instant: Instant): string {
  return instant.replace(/\.\d+Z$/, "Z");
}

/** Formats `row[field]`, with a `+` suffix if the count is capped, or as `?` if it is unknown. */
export function formatCountField<Field extends string>(
  row: Record<NoInfer<Field>, number | null> & Capped<string>,
  field: Field,
): string {
  const count = row[field];
  return count === null ? "?" : `${formatNumber(count)}${row.capped.includes(field) ? "+" : ""}`;
}

export function formatWindow({ isOpen, opensAt, closesAt }: WindowStatus): string {
  return isOpen ? `open until ${formatInstant(closesAt)}` : `closed until ${formatInstant(opensAt)}`;
}

export function printFileDifference(difference: FileDifference | null): void {
  if (difference) printStyled("yellow", escapeControlCharacters(difference.message));
}

export function printGaps(gaps: Gap[], subject?: string): void {
  for (const message of new Set(gaps.map(({ part, message }) => `${part}: ${message}`))) {
    printStyled("yellow", `${subject ? `${subject}: ` : ""}${message}`);
  }
}
