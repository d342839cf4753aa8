import { existsSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { expect, test } from "vitest";
import { createDatabase } from "./database.ts";
import { createCluster, createPgBouncer, createProxy, spawnNode, stopAfterTest } from "./fixtures.ts";
import { connectClient, queryOnce } from "./query.ts";
import { describeIfAvailable } from "./requirements.ts";
import { waitUntil } from "./wait-until.ts";

describeIfAvailable("postgres", "a test's database", () => {
  test("belongs to a role that is not a superuser", async () => {
    const database = await createDatabase();
    expect(await database.query("create schema mine; show is_superuser")).toEqual([{ is_superuser: "off" }]);
  });
});

describeIfAvailable(["postgres", "pgbouncer"], "PgBouncer", () => {
  test("shares one server connection between clients", async () => {
    const { url } = await createPgBouncer((await createDatabase()).url);
    const client = await connectClient(url);
    const { rows } = await client.query("select pg_backend_pid()");
    expect(await queryOnce(url, "select pg_backend_pid()")).toEqual(rows);
  });
});

describeIfAvailable("initdb", "a temporary cluster", () => {
  test("keeps its commits through a restart and a failover", async () => {
    const primary = await createCluster();
    const proxy = await createProxy((await createDatabase(primary)).url);
    await queryOnce(proxy.url, "create table notes as select 1 as id");
    await primary.restart();
    const standby = stopAfterTest(await primary.startStandby());
    await queryOnce(proxy.url, "insert into notes values (2)");
    await primary.crash();
    await standby.promote();
    proxy.retarget(standby.url);
    const rows = await queryOnce(proxy.url, "insert into notes values (3)", "select sum(id)::int from notes");
    expect(rows).toEqual([{ sum: 6 }]);
  });

  test("is removed even when its owner is killed", async () => {
    const owner = spawnNode([fileURLToPath(new URL("cluster-owner.fixture.ts", import.meta.url))]);
    const { url, directory } = JSON.parse(await owner.waitForLine("directory"));
    expect(existsSync(directory)).toBe(true);
    owner.signal("SIGKILL");
    await waitUntil(() => !existsSync(directory));
    await expect(connectClient(url)).rejects.toThrow("ECONNREFUSED");
  });
});
