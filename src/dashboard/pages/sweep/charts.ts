import { html } from "hono/html";
import type { Forecast } from "../../../monitoring/types.ts";
import { formatNumber } from "../../../util/format.ts";
import type { PageContext } from "../../context.ts";
import { buildPageUrl } from "../../urls.ts";
import { renderBarChart } from "../../view/chart.ts";
import {
  renderCard,
  renderCardBody,
  renderEmptyState,
  renderGaps,
  renderPanel,
  renderTabs,
} from "../../view/components.ts";
import type { Html, HtmlChild } from "../../view/html.ts";
import { toHourlyBars } from "../../view/sweep.ts";

const FORECAST_RANGES = { hour: "24 hours", day: "30 days" };
const LABEL_FORMATS = {
  hour: { hour: "2-digit", minute: "2-digit", hourCycle: "h23" },
  day: { month: "short", day: "numeric" },
} as const;

export function renderHandledCard(context: PageContext, name: string): Html {
  const chart = renderPanel(context, "handled", context.app.tallies(name), (tallies) =>
    renderBarChart("Records handled each hour", toHourlyBars(tallies)),
  );
  return renderCard("Handled", chart, html`<span class="muted">Last 24 hours, UTC</span>`);
}

export function renderForecastCard(context: PageContext, name: string): Html {
  const by = context.query.get("by") === "hour" ? "hour" : "day";
  const rangeTabs = Object.entries(FORECAST_RANGES).map(([unit, label]) => ({
    url: buildPageUrl("sweep", { name, by: unit }),
    label,
    isCurrent: unit === by,
  }));
  const chart = renderPanel(
    context,
    "forecast",
    context.app.forecast(name, { by, ...context.scanOptions }),
    renderForecastChart,
  );
  return renderCard("Falling due", chart, renderTabs("Forecast span", rangeTabs));
}

function renderForecastChart({ by, timeZone, sweeps }: Forecast): HtmlChild {
  const format = new Intl.DateTimeFormat("en", { timeZone, ...LABEL_FORMATS[by] });
  return sweeps.map(({ buckets, gaps }) => {
    const bars = buckets.map(({ at, count, estimated }) => {
      const label = format.format(new Date(at));
      return {
        label,
        value: count,
        tooltip: `${label} ${timeZone}: ${estimated ? "about " : ""}${formatNumber(count)}`,
      };
    });
    if (bars.length === 0 && gaps.length === 0)
      return renderEmptyState("No forecast", "This sweep has no due date.");
    return [
      bars.length > 0 && renderBarChart(`Records that fall due each ${by}`, bars, "future"),
      buckets.some(({ estimated }) => estimated) &&
        html`<p class="card-foot muted">Some bars are estimated from a sample of the table.</p>`,
      gaps.length > 0 && renderCardBody(renderGaps(gaps)),
    ];
  });
}
