import { expect, test } from "vitest";
import { createDatabase } from "./database.ts";
import { createProxy } from "./fixtures.ts";
import { connectClient, queryOnce } from "./query.ts";
import { describeIfAvailable } from "./requirements.ts";

async function connectThroughProxy() {
  const database = await createDatabase();
  await database.query("create table notes (id int)");
  const proxy = await createProxy(database.url);
  return { database, proxy, client: await connectClient(proxy.url) };
}

describeIfAvailable("postgres", "the faulty proxy", () => {
  test("loses a statement before the server, or only its response", async () => {
    const { database, proxy, client } = await connectThroughProxy();
    proxy.cutNext(/insert/, "before");
    await expect(client.query("insert into notes values (1)")).rejects.toThrow();
    proxy.cutNext(/insert/, "after");
    await expect(queryOnce(proxy.url, "insert into notes values (2)")).rejects.toThrow();
    expect(await database.query("select id from notes")).toEqual([{ id: 2 }]);
  });

  test("silences one connection, whose query then waits until it is cut", async () => {
    const { database, proxy, client } = await connectThroughProxy();
    const silenced = proxy.silenceNext(/insert/, "after");
    const insert = client.query("insert into notes values (1)").catch(() => "lost");
    await silenced;
    expect(await queryOnce(proxy.url, "select id from notes")).toEqual(
      await database.query("select 1 as id"),
    );
    expect(proxy.cut(/insert/)).toBe(1);
    expect(await insert).toBe("lost");
  });

  test("refuses new connections until healed, and delays open ones in order", async () => {
    const { proxy, client } = await connectThroughProxy();
    proxy.refuseConnections();
    await expect(connectClient(proxy.url)).rejects.toThrow("ECONNREFUSED");
    proxy.setDelay(20);
    const { rows } = await client.query("select length($1) as size", ["x".repeat(300_000)]);
    expect(rows).toEqual([{ size: 300_000 }]);
    await proxy.clearFaults();
    expect(await queryOnce(proxy.url, "select 1 as one")).toEqual([{ one: 1 }]);
  });
});
