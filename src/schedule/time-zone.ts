import type { Zone } from "luxon";
import { ConfigError } from "../errors.ts";
import { formatSuggestion } from "../util/spelling-suggestion.ts";
import { MINUTE_MS, SECOND_MS } from "./duration.ts";
import { createRange } from "./range.ts";

const SYNTAX_HINT = 'Write an IANA name such as "Europe/Madrid", or "UTC".';

const ZONES_BY_ABBREVIATION: [abbreviations: RegExp, zone: string][] = [
  [/^E[SD]?T$/i, "America/New_York"],
  [/^C[SD]?T$/i, "America/Chicago"],
  [/^M[SD]?T$/i, "America/Denver"],
  [/^P[SD]?T$/i, "America/Los_Angeles"],
  [/^CES?T$/i, "Europe/Paris"],
  [/^BST$/i, "Europe/London"],
  [/^IST$/i, "Asia/Kolkata"],
  [/^JST$/i, "Asia/Tokyo"],
];

/**
 * Maps legacy zone names to current IANA names. Intl returns the legacy ones, which PostgreSQL rejects if its
 * system's tzdata omits them.
 */
const CURRENT_ZONE_NAMES: Record<string, string> = {
  "Africa/Asmera": "Africa/Asmara",
  "America/Buenos_Aires": "America/Argentina/Buenos_Aires",
  "America/Catamarca": "America/Argentina/Catamarca",
  "America/Coral_Harbour": "America/Atikokan",
  "America/Cordoba": "America/Argentina/Cordoba",
  "America/Godthab": "America/Nuuk",
  "America/Indianapolis": "America/Indiana/Indianapolis",
  "America/Jujuy": "America/Argentina/Jujuy",
  "America/Louisville": "America/Kentucky/Louisville",
  "America/Mendoza": "America/Argentina/Mendoza",
  "Asia/Calcutta": "Asia/Kolkata",
  "Asia/Katmandu": "Asia/Kathmandu",
  "Asia/Rangoon": "Asia/Yangon",
  "Asia/Saigon": "Asia/Ho_Chi_Minh",
  "Atlantic/Faeroe": "Atlantic/Faroe",
  "Europe/Kiev": "Europe/Kyiv",
  "Pacific/Enderbury": "Pacific/Kanton",
  "Pacific/Ponape": "Pacific/Pohnpei",
  "Pacific/Truk": "Pacific/Chuuk",
};

/**
 * An Intl lookup is too slow to repeat for each row's schedule. Only valid names are cached, which bounds the
 * size.
 */
const zoneNameCache = new Map<string, string>();

/**
 * Returns the IANA name that both Node and PostgreSQL accept for `name`. Throws a `ConfigError` if there is
 * none.
 */
export function normalizeTimeZone(name: string): string {
  const trimmed = String(name).trim();
  const key = trimmed.toLowerCase();
  const zone = zoneNameCache.get(key) ?? resolveZoneName(trimmed);
  zoneNameCache.set(key, zone);
  return zone;
}

function resolveZoneName(name: string): string {
  if (/^(utc|gmt|z)$/i.test(name)) return "UTC";
  if (/^(utc|gmt)? ?[+-]\d/i.test(name)) {
    throw new ConfigError(
      `"${name}" is an offset, which ignores daylight saving and whose sign PostgreSQL reverses. ${SYNTAX_HINT}`,
    );
  }
  // Require a "/": Intl also accepts abbreviations such as "EST" and "IST", which are ambiguous.
  const zone = name.includes("/") ? resolveIntlZoneName(name) : undefined;
  if (zone !== undefined) return toCurrentZoneName(zone);
  throw new ConfigError(`"${name}" is not the name of a time zone.${suggestZone(name) || ` ${SYNTAX_HINT}`}`);
}

/** Returns a "Did you mean" suffix for a misspelled zone, a city or an abbreviation, or "". */
export function suggestZone(name: string): string {
  const zones = ["UTC", ...Intl.supportedValuesOf("timeZone").map(toCurrentZoneName)];
  const citySuffix = `/${name.split("/").at(-1)?.replaceAll(" ", "_").toLowerCase()}`;
  const suggestion =
    ZONES_BY_ABBREVIATION.find(([abbreviations]) => abbreviations.test(name))?.[1] ??
    zones.find((zone) => zone.toLowerCase().endsWith(citySuffix));
  return suggestion === undefined ? formatSuggestion(name, zones) : ` Did you mean "${suggestion}"?`;
}

function resolveIntlZoneName(name: string): string | undefined {
  try {
    return new Intl.DateTimeFormat("en", { timeZone: name }).resolvedOptions().timeZone;
  } catch {
    return undefined;
  }
}

function toCurrentZoneName(zone: string): string {
  return CURRENT_ZONE_NAMES[zone] ?? zone;
}

/** A change of a zone's UTC offset at the timestamp `at`, with the offsets before and after it. */
export interface OffsetTransition {
  at: number;
  oldOffsetMs: number;
  newOffsetMs: number;
}

export function getUtcOffsetMs(zone: Zone, timestamp: number): number {
  return Math.round(zone.offset(timestamp) * MINUTE_MS);
}

/**
 * Binary-searches `from` to `to`, a span of a few days with at most one transition. `at` is Infinity if there
 * is none.
 */
export function findOffsetTransition(zone: Zone, from: number, to: number): OffsetTransition {
  const oldOffsetMs = getUtcOffsetMs(zone, from);
  const newOffsetMs = getUtcOffsetMs(zone, to);
  if (oldOffsetMs === newOffsetMs) return { at: Infinity, oldOffsetMs, newOffsetMs };

  let [lowSeconds, highSeconds] = [Math.floor(from / SECOND_MS), Math.ceil(to / SECOND_MS)];
  while (highSeconds - lowSeconds > 1) {
    const middleSeconds = Math.floor((lowSeconds + highSeconds) / 2);
    if (getUtcOffsetMs(zone, middleSeconds * SECOND_MS) === oldOffsetMs) lowSeconds = middleSeconds;
    else highSeconds = middleSeconds;
  }
  return { at: highSeconds * SECOND_MS, oldOffsetMs, newOffsetMs };
}

/**
 * The range of the zone's UTC offsets within a year. Samples a fixed year, so that every process gets the
 * same result.
 */
export function getDaylightSavingShiftMs(zone: Zone): number {
  const offsets = createRange(0, 11).map((month) => getUtcOffsetMs(zone, Date.UTC(2030, month, 15)));
  return Math.max(...offsets) - Math.min(...offsets);
}
