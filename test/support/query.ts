import pg from "pg";

/** Runs `statements` in order on a new connection, and returns the last one's rows. */
export async function queryOnce(url: string, ...statements: string[]): Promise<pg.QueryResultRow[]> {
  const client = await connectClient(url);
  try {
    let rows: pg.QueryResultRow[] = [];
    for (const statement of statements) ({ rows } = await client.query(statement));
    return rows;
  } finally {
    await client.end();
  }
}

export async function connectClient(url: string): Promise<pg.Client> {
  const client = new pg.Client(url);
  // Tests break connections on purpose. The next query rejects; an unhandled "error" would crash the process.
  client.on("error", () => {});
  await client.connect();
  return client;
}
