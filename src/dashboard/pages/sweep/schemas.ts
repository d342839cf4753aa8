import type { SweepStatus } from "../../../monitoring/types.ts";
import { formatCount, formatNumber, formatSeconds } from "../../../util/format.ts";
import {
  renderBadge,
  renderCard,
  renderCode,
  renderTable,
  renderTwoLineCell,
} from "../../view/components.ts";
import { formatLabel, truncateMessage } from "../../view/format.ts";
import type { HtmlChild } from "../../view/html.ts";

/** Renders nothing for a sweep without `schemas`, and if no schema has a problem or a due record. */
export function renderSchemasCard({ schemas }: SweepStatus): HtmlChild {
  if (!schemas?.worst.length) return undefined;
  const table = renderTable(schemas.worst, [
    {
      title: "Schema",
      kind: "main",
      cell: ({ name, problem }) =>
        renderTwoLineCell(renderCode(name), problem && truncateMessage(problem.message)),
    },
    {
      title: "Due",
      kind: "number",
      cell: ({ due, problem }) =>
        problem ? renderBadge(formatLabel(problem.kind), "error") : formatNumber(due ?? 0),
    },
    {
      title: "Lag",
      kind: "number",
      cell: ({ lagSeconds }) => lagSeconds !== null && formatSeconds(lagSeconds),
    },
  ]);
  return renderCard(`Worst of ${formatCount(schemas.count, "schema")}`, table);
}
