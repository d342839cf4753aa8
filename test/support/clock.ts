import { CLOCK_OFFSET_SETTING } from "../../src/database/now-sql.ts";

/** Returns `url` with duesweep's clock advanced by `offset`, an interval without spaces such as "7days". */
export function withClockOffset(url: string, offset: string): string {
  const offsetUrl = new URL(url);
  offsetUrl.searchParams.set("options", `-c ${CLOCK_OFFSET_SETTING}=${offset}`);
  return offsetUrl.href;
}

/** Returns `url` with duesweep's clock set to `timestamp`. The clock keeps running from there. */
export function withClockAt(url: string, timestamp: string): string {
  return withClockOffset(url, `${Date.parse(timestamp) - Date.now()}ms`);
}
