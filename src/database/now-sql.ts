/** The session setting that holds a test's clock offset, as an interval. It is never persisted. */
export const CLOCK_OFFSET_SETTING = "duesweep.travelled";

/** SQL for the database's current time plus the test clock offset. Every due check uses this clock. */
export const NOW_SQL = `(now() + coalesce(nullif(current_setting('${CLOCK_OFFSET_SETTING}', true), ''), '0')::interval)`;
