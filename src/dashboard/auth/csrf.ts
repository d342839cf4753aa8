/** CSRF check: returns whether the browser's headers identify the request as same-origin. */
export function isSameOrigin({ headers, url }: Request): boolean {
  // Sec-Fetch-Site is set by the browser, and is unaffected by a proxy that rewrites Host.
  const fetchSite = headers.get("sec-fetch-site");
  if (fetchSite !== null) return fetchSite === "same-origin";
  // Over plain HTTP, browsers send only Origin. A page cannot set X-Forwarded-Host on a cross-site request.
  const origin = headers.get("origin") ?? "";
  const forwardedHost = headers.get("x-forwarded-host")?.split(",")[0]?.trim();
  const host = headers.get("host") ?? new URL(url).host;
  return URL.canParse(origin) && [host, forwardedHost].includes(new URL(origin).host);
}
