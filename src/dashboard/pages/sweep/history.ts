import { html } from "hono/html";
import type { Pass, RuleChange } from "../../../monitoring/types.ts";
import { formatCompactSeconds, formatCount, getSecondsBetween } from "../../../util/format.ts";
import type { PageContext } from "../../context.ts";
import { type Bar, renderBarChart } from "../../view/chart.ts";
import {
  renderBadge,
  renderCard,
  renderEmptyState,
  renderPanel,
  renderTable,
} from "../../view/components.ts";
import { formatInstants, formatTimeOfDay, renderCount, renderRelativeTime } from "../../view/format.ts";
import type { Html, HtmlChild } from "../../view/html.ts";
import { renderRuleDifferences } from "../../view/sweep.ts";

const MAX_CHARTED_PASS_COUNT = 48;
const MAX_LISTED_PASS_COUNT = 5;
const MAX_RULE_CHANGE_COUNT = 20;

export function renderPassesCard(context: PageContext, name: string): Html {
  const body = renderPanel(
    context,
    "passes",
    context.app.passes(name, { limit: MAX_CHARTED_PASS_COUNT }),
    (passes) => {
      if (passes.length === 0) return renderEmptyState("No passes yet");
      return [
        passes.length > MAX_LISTED_PASS_COUNT &&
          renderBarChart("Records taken by each pass", passes.toReversed().map(toPassBar)),
        renderTable(passes.slice(0, MAX_LISTED_PASS_COUNT), [
          { title: "Started", kind: "main", cell: ({ startedAt }) => renderRelativeTime(startedAt) },
          {
            title: "Result",
            cell: ({ held }) => (held ? renderBadge("Held", "warning") : renderBadge("Done", "success")),
          },
          {
            title: "Took",
            kind: "number",
            cell: (pass) => formatCompactSeconds(getSecondsBetween(pass.startedAt, pass.endedAt)),
          },
          { title: "Made into jobs", kind: "number", cell: ({ enqueued }) => renderCount(enqueued) },
          { title: "Handled in pages", kind: "number", cell: ({ handled }) => renderCount(handled) },
        ]),
      ];
    },
  );
  return renderCard("Recent passes", body, html`<span class="muted">Records in each, UTC</span>`);
}

function toPassBar({ startedAt, enqueued, handled, held }: Pass): Bar {
  const value = enqueued + handled;
  const tooltip = `${formatInstants(startedAt)}: ${held ? "held" : formatCount(value, "record")}`;
  return { label: formatTimeOfDay(startedAt), value, tooltip };
}

export function renderRuleHistoryCard(context: PageContext, name: string): Html {
  const dataPromise = context.app.ruleHistory(name, { limit: MAX_RULE_CHANGE_COUNT });
  const body = renderPanel(context, "rule-history", dataPromise, (changes) => {
    if (changes.length === 0) return renderEmptyState("No rule has been in force yet");
    const items = changes.map(
      (change) => html`<li>${renderRelativeTime(change.at)}<div>${renderRuleChange(change)}</div></li>`,
    );
    return html`<ol class="card-body timeline">${items}</ol>`;
  });
  return renderCard("Rule history", body);
}

function renderRuleChange({ rule, differences }: RuleChange): HtmlChild {
  if (rule === null) return "Removed or disabled";
  return differences.length === 0 ? "Came into force" : renderRuleDifferences(differences);
}
