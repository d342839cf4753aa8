import pg from "pg";

const { CHAOS_DATABASES = "", CHAOS_NAME, CHAOS_PERIOD, CHAOS_GENERATION } = process.env;

/** The audit triggers read the writing process and its release from these settings. */
function addAuditSettings(url: string): string {
  const options = `-c chaos.process=${CHAOS_NAME} -c chaos.period=${CHAOS_PERIOD}s -c chaos.generation=${CHAOS_GENERATION}`;
  return `${url}?options=${encodeURIComponent(options)}`;
}

const [database, queueDatabase] = CHAOS_DATABASES.split(" ").map(addAuditSettings);

export const databases: { database: string | undefined; queueDatabase?: string } = {
  database,
  ...(queueDatabase && { queueDatabase }),
};

/** The launcher writes a recurring.yml for each process. */
export const recurringPath = `${CHAOS_NAME}.yml`;

/** A pool on the app's database that duesweep does not manage. */
export function createPool(config: pg.PoolConfig = {}): pg.Pool {
  const pool = new pg.Pool({ ...config, connectionString: database });
  // The next query reports a lost connection. An unhandled "error" event would end the process.
  return pool.on("error", () => {}).on("connect", (client) => client.on("error", () => {}));
}
