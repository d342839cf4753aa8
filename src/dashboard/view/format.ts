import { html } from "hono/html";
import type { Instant } from "../../monitoring/types.ts";
import { formatCompactSeconds, formatNumber, getSecondsBetween, truncateText } from "../../util/format.ts";
import type { Html } from "./html.ts";

const MAX_MESSAGE_LENGTH = 300;

export const EMPTY_VALUE: Html = html`<span class="faint">–</span>`;
export const UNKNOWN_VALUE: Html = html`<span class="faint" title="This could not be read">unknown</span>`;

export function renderCount(value: number | null, isCapped = false): Html {
  if (value === null) return UNKNOWN_VALUE;
  if (isCapped)
    return html`<span title="At least this many: counting stopped here">${formatNumber(value)}+</span>`;
  return value === 0 ? html`<span class="faint">0</span>` : html`${formatNumber(value)}`;
}

type Counts<Field extends string> = Record<NoInfer<Field>, number | null> & { capped: readonly string[] };

/** Renders the sum of `field` over `parts`, as a lower bound if any count is capped or unknown. */
export function renderCountSum<Field extends string>(parts: Counts<Field>[], field: Field): Html {
  const sum = parts.reduce((total, part) => total + (part[field] ?? 0), 0);
  if (sum === 0 && parts.some((part) => part[field] === null)) return UNKNOWN_VALUE;
  return renderCount(
    sum,
    parts.some((part) => part[field] === null || part.capped.includes(field)),
  );
}

export function renderCountField<Field extends string>(counts: Counts<Field>, field: Field): Html {
  return renderCount(counts[field], counts.capped.includes(field));
}

/** Rewrites every ISO 8601 instant in `text` as `YYYY-MM-DD hh:mm:ss UTC`. */
export function formatInstants(text: string): string {
  return text.replace(/(\d{4}-\d\d-\d\d)T(\d\d:\d\d:\d\d)(?:\.\d+)?Z/g, "$1 $2 UTC");
}

/** Renders `instant` relative to `now`, with the absolute time as the tooltip. */
export function renderRelativeTime(instant: Instant | null, now: Instant = new Date().toISOString()): Html {
  if (instant === null) return EMPTY_VALUE;
  const offsetSeconds = getSecondsBetween(now, instant);
  // A timestamp column may contain 'infinity', which has no offset from `now`.
  if (Number.isNaN(offsetSeconds)) return html`${instant}`;
  const distance = formatCompactSeconds(Math.abs(offsetSeconds));
  const text =
    Math.abs(offsetSeconds) < 1 ? "just now" : offsetSeconds > 0 ? `in ${distance}` : `${distance} ago`;
  return html`<time datetime="${instant}" title="${formatInstants(instant)}">${text}</time>`;
}

export function renderAbsoluteTime(instant: Instant | null, now?: Instant): Html | null {
  return instant === null
    ? null
    : html`${formatInstants(instant)} <span class="muted">· ${renderRelativeTime(instant, now)}</span>`;
}

/** Truncates an error message or a reason to the length that a table cell or a list shows. */
export function truncateMessage(message: string): string {
  return truncateText(message, MAX_MESSAGE_LENGTH);
}

/** Returns the `hh:mm` of `instant`, in UTC. */
export function formatTimeOfDay(instant: Instant): string {
  return instant.slice(11, 16);
}

export function formatLabel(identifier: string): string {
  return identifier.charAt(0).toUpperCase() + identifier.slice(1).replaceAll("_", " ");
}
