import { html } from "hono/html";
import type { ActionName } from "../actions/action.ts";
import type { PageContext } from "../context.ts";
import { type QueryParams, toParamEntries } from "../urls.ts";
import type { Html } from "./html.ts";

export interface ButtonProps {
  label: string;
  /** Appended to `aria-label`, so that a screen reader distinguishes the buttons of different rows. */
  subject?: string;
  appearance?: "primary" | "danger";
}

export function renderHiddenFields(fields: QueryParams): Html[] {
  return toParamEntries(fields).map(
    ([name, value]) => html`<input type="hidden" name="${name}" value="${value}">`,
  );
}

/** Renders a form that posts `action` to the current page, or nothing for a read-only user. */
export function renderActionButton(
  { canWrite }: PageContext,
  action: ActionName,
  fields: QueryParams,
  { label, subject, appearance }: ButtonProps,
): Html | false {
  return (
    canWrite &&
    html`<form method="post">${renderHiddenFields(fields)}
      <button name="change" value="${action}" class="${appearance}" aria-label="${subject ? `${label} ${subject}` : label}">${label}</button>
    </form>`
  );
}

export function renderPauseButton(
  context: PageContext,
  kind: "queue" | "entry",
  { name, paused }: { name: string; paused: boolean | null },
): Html | false {
  const button = { label: paused ? "Resume" : "Pause", subject: name };
  return renderActionButton(context, paused ? "resume" : "pause", { [kind]: name }, button);
}

export function renderRunButton(context: PageContext, name: string): Html | false {
  return renderActionButton(context, "trigger", { entry: name }, { label: "Run now", subject: name });
}

export function renderTextField({ query }: PageContext, name: string, label: string, placeholder = ""): Html {
  return html`<label>${label}
    <input name="${name}" value="${query.get(name)}" placeholder="${placeholder}" autocomplete="off" autocapitalize="off" spellcheck="false">
  </label>`;
}
