import type { html } from "hono/html";

/** The result of the `html` tag, which escapes every interpolated value that is not itself `Html`. */
export type Html = ReturnType<typeof html>;
export type HtmlChild = Html | string | number | boolean | null | undefined | readonly HtmlChild[];
export type Variant = "success" | "warning" | "error" | "info" | "neutral";
