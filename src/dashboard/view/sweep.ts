import { html } from "hono/html";
import type {
  Instant,
  RuleDifference,
  RuleText,
  SweepStatus,
  Tally,
  TaskStatus,
  Timing,
} from "../../monitoring/types.ts";
import { formatCompactSeconds, formatNumber, getSecondsBetween } from "../../util/format.ts";
import { buildPageUrl } from "../urls.ts";
import type { Bar } from "./chart.ts";
import { renderBadge, renderCode, renderLink, renderProperties } from "./components.ts";
import { EMPTY_VALUE, formatTimeOfDay, renderRelativeTime, UNKNOWN_VALUE } from "./format.ts";
import type { Html, HtmlChild, Variant } from "./html.ts";

const STATE_BADGES: Record<NonNullable<(SweepStatus | TaskStatus)["state"]>, [string, Variant]> = {
  active: ["Active", "success"],
  held: ["Held", "warning"],
  paused: ["Paused", "neutral"],
  waiting: ["Waiting", "warning"],
  broken: ["Broken", "error"],
  failing: ["Failing", "error"],
  unserved: ["No worker", "error"],
};
const OVERDUE_AFTER_SECONDS = 60;

export function renderStateBadge({ state }: Pick<SweepStatus | TaskStatus, "state">): Html {
  return state === null ? UNKNOWN_VALUE : renderBadge(...STATE_BADGES[state]);
}

/** An active sweep is not shown as healthy while some of its records have an error. */
export function renderSweepBadge(sweep: SweepStatus): Html {
  const hasRecordErrors = sweep.state === "active" && Boolean(sweep.failed || sweep.retrying);
  return hasRecordErrors ? renderBadge("Record errors", "warning") : renderStateBadge(sweep);
}

export function renderSweepLag({ lagSeconds, capped }: SweepStatus): HtmlChild {
  return [renderLag(lagSeconds), capped.includes("lagSeconds") && "+"];
}

export function renderLag(seconds: number | null): HtmlChild {
  if (seconds === null) return UNKNOWN_VALUE;
  return seconds === 0 ? EMPTY_VALUE : formatCompactSeconds(seconds);
}

export function renderNextTick({ nextTickAt, paused, schedule }: Timing, now: Instant): HtmlChild {
  if (paused) return EMPTY_VALUE;
  if (nextTickAt === null)
    return schedule.toLowerCase().startsWith("continuously") ? "when due" : UNKNOWN_VALUE;
  const overdueSeconds = getSecondsBetween(nextTickAt, now);
  return overdueSeconds > OVERDUE_AFTER_SECONDS
    ? html`<span class="error">${formatCompactSeconds(overdueSeconds)} late</span>`
    : renderRelativeTime(nextTickAt, now);
}

export function toHourlyBars(tallies: Tally[]): Bar[] {
  return tallies.map(({ hour, handled, skipped }) => {
    const label = formatTimeOfDay(hour);
    return {
      label,
      value: handled,
      tooltip: `${label} UTC: ${formatNumber(handled)} handled, ${formatNumber(skipped)} skipped`,
    };
  });
}

export function renderRule(rule: RuleText): Html {
  return renderProperties(
    Object.fromEntries(Object.entries(rule).map(([key, text]) => [key, renderCode(text)])),
  );
}

export function renderRuleDifferences(differences: RuleDifference[]): Html[] {
  return differences.map(
    ({ key, from, to }) =>
      html`<div class="difference"><code>${key}</code> ${from !== null && html`<del>${from}</del>`} ${to !== null && html`<ins>${to}</ins>`}</div>`,
  );
}

/** Renders `key` as a link to the record lookup of the sweep `name`. */
export function renderRecordLink(name: string, key: string): Html {
  return renderLink(`${buildPageUrl("sweep", { name, key })}#why`, key);
}

export function renderKeyList(name: string, label: string, keys: string[]): Html | false {
  const links = keys.map((key) => renderRecordLink(name, key));
  return keys.length > 0 && html`<div class="keys"><span class="muted">${label}</span>${links}</div>`;
}
