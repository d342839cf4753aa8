import { get as httpGet } from "node:http";
import { describe, expect, it, onTestFinished, vi } from "vitest";
import { dashboard, serveDashboard } from "../../src/dashboard/index.ts";
import { createApp } from "../support/app.ts";
import { stopAfterTest } from "../support/fixtures.ts";
import { DASHBOARD_URL, getCookie, getPlainText, PASSWORD, sendGet, sendPost } from "./fixture.ts";

// An authorized request for this page returns 404 without querying the database.
const PROBE_QUERY = "page=none";
const [AUTHORIZED_STATUS, FORBIDDEN_STATUS] = [404, 403];

const createUnconnectedApp = () => createApp({ database: "postgres://localhost/never_reached", jobs: [] });

function useFakeClocks() {
  vi.useFakeTimers({ toFake: ["Date", "performance"] });
  onTestFinished(() => void vi.useRealTimers());
}

describe("the options", () => {
  it.each([undefined, { password: undefined }, { readOnly: true }])(
    "deny every request when they are %o",
    async (options) => {
      const site = dashboard(await createUnconnectedApp(), options);
      for (const response of [
        await sendGet(site),
        await sendPost(site, { change: "pause", queue: "default" }),
      ]) {
        expect(response.status).toBe(FORBIDDEN_STATUS);
        expect(await getPlainText(response)).toContain("This dashboard is closed");
      }
    },
  );

  it.each([
    [{ password: "" }, "at least 8 characters"],
    [{ password: "short" }, /^The dashboard's "password" must be a string of at least 8 characters\.$/],
    [{ password: PASSWORD, authorize: () => true }, "not both"],
    [{ authorize: true }, "must be a function"],
    [{ readonly: true }, "readOnly"],
    [{ readOnly: "false" }, "true or false"],
  ])("are rejected when they are %o", async (options, message) => {
    const app = await createUnconnectedApp();
    expect(() => dashboard(app, options)).toThrow(message);
  });
});

describe("authorize", () => {
  it.each([
    [true, AUTHORIZED_STATUS],
    ["read-only", AUTHORIZED_STATUS],
    [false, FORBIDDEN_STATUS],
    [undefined, FORBIDDEN_STATUS],
    ["yes", FORBIDDEN_STATUS],
    [{ id: 1 }, FORBIDDEN_STATUS],
    [Response.redirect("http://localhost/login"), 302],
  ])("returning %o responds with %i", async (result, status) => {
    const site = dashboard(await createUnconnectedApp(), { authorize: async () => result });
    expect((await sendGet(site, PROBE_QUERY)).status).toBe(status);
  });

  it("denies access when it throws, and reports the error only in the log", async () => {
    const app = await createUnconnectedApp();
    const response = await sendGet(
      dashboard(app, { authorize: () => Promise.reject(new Error("store is down")) }),
    );
    expect(response.status).toBe(500);
    expect(await response.text()).not.toContain("store is down");
    expect(app.logs).toMatchObject([{ level: "error", message: expect.stringContaining("store is down") }]);
  });
});

describe("a password", () => {
  it("creates a session that every process with that password accepts, for 12 hours", async () => {
    useFakeClocks();
    const app = await createUnconnectedApp();
    const [site, samePasswordSite, otherPasswordSite] = [PASSWORD, PASSWORD, "another one"].map((password) =>
      dashboard(app, { password }),
    );
    const response = await sendPost(site, { password: PASSWORD }, { origin: "https://localhost" });
    expect(response.headers.getSetCookie()[0]).toMatch(
      /; Max-Age=43200; Path=\/; HttpOnly; Secure; SameSite=Lax$/,
    );
    const cookie = getCookie(response);

    expect((await sendGet(samePasswordSite, PROBE_QUERY, { cookie })).status).toBe(AUTHORIZED_STATUS);
    expect((await sendGet(otherPasswordSite, PROBE_QUERY, { cookie })).status).toBe(FORBIDDEN_STATUS);
    expect((await sendGet(site, PROBE_QUERY, { cookie: cookie.replace("=", "=9") })).status).toBe(
      FORBIDDEN_STATUS,
    );
    vi.advanceTimersByTime(12 * 3600_000);
    expect((await sendGet(site, PROBE_QUERY, { cookie })).status).toBe(FORBIDDEN_STATUS);
  });

  it("allows ten failed attempts a minute, also concurrently, without affecting existing sessions", async () => {
    useFakeClocks();
    const site = dashboard(await createUnconnectedApp(), { password: PASSWORD });
    const cookie = getCookie(await sendPost(site, { password: PASSWORD }));
    const responses = await Promise.all(
      Array.from({ length: 15 }, (_, n) => sendPost(site, { password: `${n}` })),
    );
    expect(responses.map(({ status }) => status).sort()).toEqual([
      ...Array(10).fill(403),
      ...Array(5).fill(429),
    ]);

    expect((await sendPost(site, { password: PASSWORD })).status).toBe(429);
    expect((await sendGet(site, PROBE_QUERY, { cookie })).status).toBe(AUTHORIZED_STATUS);
    vi.advanceTimersByTime(60_000);
    expect((await sendPost(site, { password: PASSWORD })).status).toBe(303);
  });

  describe("after wrong guesses", () => {
    const submit = (site, password, headers) =>
      sendPost(site, { password }, { "sec-fetch-site": "same-origin", ...headers });
    /** Returns how many of 150 wrong passwords were checked. */
    async function countGuesses(site, getHeaders) {
      const responses = await Promise.all(
        Array.from({ length: 150 }, async (_, index) => submit(site, "wrong", await getHeaders(index))),
      );
      return responses.filter(({ status }) => status === FORBIDDEN_STATUS).length;
    }
    const createSite = async () => {
      useFakeClocks();
      return dashboard(await createUnconnectedApp(), { password: PASSWORD });
    };
    const openSignInPage = async (site) => ({ cookie: getCookie(await sendGet(site)) });

    it("admits another browser, even if no address is known", async () => {
      const site = await createSite();
      const headers = await openSignInPage(site);
      expect(await countGuesses(site, () => headers)).toBe(10);
      expect((await submit(site, PASSWORD, headers)).status).toBe(429);
      expect((await submit(site, PASSWORD, await openSignInPage(site))).status).toBe(303);
    });

    it("limits the address that a proxy appended, whatever the client changes", async () => {
      const site = await createSite();
      const getHeaders = async (index) => ({
        ...(await openSignInPage(site)),
        "x-forwarded-for": `198.51.100.${index}, 192.0.2.1:${4000 + index}`,
      });
      expect(await countGuesses(site, getHeaders)).toBe(30);
      expect((await submit(site, PASSWORD, { "x-forwarded-for": "192.0.2.2" })).status).toBe(303);
    });

    it("limits all clients together, but not a browser that has signed in before", async () => {
      const site = await createSite();
      const cookie = (await submit(site, PASSWORD)).headers.getSetCookie()[1].split(";")[0];
      expect(await countGuesses(site, (index) => ({ "x-forwarded-for": `192.0.2.${index}` }))).toBe(100);
      expect((await submit(site, PASSWORD, { cookie: cookie.replace("=", "=0") })).status).toBe(429);
      expect((await submit(site, PASSWORD, { cookie })).status).toBe(303);
      expect(await countGuesses(site, () => ({ cookie }))).toBe(10);
    });
  });
});

describe("a form", () => {
  it.each([
    [{ "sec-fetch-site": "same-origin", origin: "https://public.example" }, 303],
    [{ origin: "http://localhost" }, 303],
    [{ origin: "http://public.example", "x-forwarded-host": "public.example" }, 303],
    [{ "sec-fetch-site": "same-site", origin: "http://localhost" }, FORBIDDEN_STATUS],
    [{ "sec-fetch-site": "cross-site" }, FORBIDDEN_STATUS],
    [{ origin: "http://localhost:8080" }, FORBIDDEN_STATUS],
    [{ origin: "null" }, FORBIDDEN_STATUS],
    [{}, FORBIDDEN_STATUS],
  ])("with the headers %o gets %i", async (headers, status) => {
    const site = dashboard(await createUnconnectedApp(), { password: PASSWORD });
    expect((await sendPost(site, { password: PASSWORD }, headers)).status).toBe(status);
  });

  it("is rejected above 64 KiB, and with any method but POST", async () => {
    const site = dashboard(await createUnconnectedApp(), { password: PASSWORD });
    expect((await sendPost(site, { password: "x".repeat(65_536) })).status).toBe(413);
    const headers = { cookie: getCookie(await sendPost(site, { password: PASSWORD })) };
    const put = new Request(DASHBOARD_URL, { method: "PUT", headers, body: "change=pause&queue=default" });
    expect((await site.fetch(put)).status).toBe(405);
  });
});

describe("serveDashboard", () => {
  const open = (url, options = {}) => fetch(url, { redirect: "manual", ...options });

  it("signs in one browser for each link", async () => {
    const onSignIn = vi.fn();
    const server = stopAfterTest(await serveDashboard(await createUnconnectedApp(), { onSignIn }));
    const link = server.link();
    expect(link).toMatch(/^http:\/\/127\.0\.0\.1:\d+\/\?secret=[\w-]{32}$/);
    expect((await open(server.url)).status).toBe(FORBIDDEN_STATUS);
    expect((await open(`${server.url}?secret=guess`)).status).toBe(FORBIDDEN_STATUS);
    expect((await open(link, { method: "HEAD" })).status).toBe(FORBIDDEN_STATUS);

    const first = await open(link);
    expect(new URL(first.headers.get("location"), link).href).toBe(`${server.url}?page=sweeps`);
    expect(
      (await open(`${server.url}?${PROBE_QUERY}`, { headers: { cookie: getCookie(first) } })).status,
    ).toBe(AUTHORIZED_STATUS);
    expect(await getPlainText(open(link))).toContain("This link no longer works");
    expect(onSignIn).toHaveBeenCalledOnce();
  });

  it("limits the session cookie to a random path, which only a sign-in reveals", async () => {
    const app = await createUnconnectedApp();
    const server = stopAfterTest(await serveDashboard(app));
    const { origin, pathname } = new URL(server.url);
    expect(pathname).toMatch(/^\/[\w-]{32}\/$/);
    expect(new URL(stopAfterTest(await serveDashboard(app)).url).pathname).not.toBe(pathname);
    for (const path of ["/", "/?secret=guess", "/other"]) {
      const response = await open(origin + path);
      expect(`${[...response.headers]} ${await response.text()}`).not.toContain(pathname.slice(1, -1));
    }

    const signedIn = await open(server.link());
    expect(signedIn.headers.get("set-cookie").split("; ")).toContain(`Path=${pathname}`);
    const headers = { cookie: getCookie(signedIn) };
    expect((await open(`${origin}/?${PROBE_QUERY}`, { headers })).status).toBe(AUTHORIZED_STATUS);
  });

  it("rejects a foreign Host header (DNS rebinding), without consuming the token", async () => {
    const link = stopAfterTest(await serveDashboard(await createUnconnectedApp())).link();
    const response = await new Promise((resolve) =>
      httpGet(link, { headers: { host: "rebound.example" } }, resolve),
    );
    expect(response.resume().statusCode).toBe(421);
    expect((await open(link)).status).toBe(303);
  });

  it("reports a port that is in use", async () => {
    const app = await createUnconnectedApp();
    const port = Number(new URL(stopAfterTest(await serveDashboard(app)).url).port);
    await expect(serveDashboard(app, { port })).rejects.toThrow(
      /cannot listen on port \d+ .*Choose another port/,
    );
  });
});
