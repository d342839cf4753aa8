import { expect, it } from "vitest";
import { serveDashboard } from "../../src/dashboard/index.ts";
import { stopAfterTest } from "../support/fixtures.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { clickButton, getText, tabTo, useBrowser } from "./browser.ts";
import { createFixture, deliver, listen, PASSWORD } from "./fixture.ts";

const MARKUP = `"'><img src=x onerror="document.title='ran'"></pre><script>document.title='ran'</script>`;

describeIfAvailable(["postgres", "chromium"], "in a browser", () => {
  const open = useBrowser();

  it("signs in, discards a job and signs out by keyboard alone", async () => {
    const { site, createFailedJobs, listJobStates } = await createFixture({ password: PASSWORD });
    await createFailedJobs("first", "second");
    const url = `${await listen(site.listener)}/admin/ops?page=jobs&name=deliver&wait=1`;
    const page = await open(url);
    const pressEnter = () => Promise.all([page.waitForEvent("load"), page.keyboard.press("Enter")]);
    await page.locator("[name=password]:focus").waitFor();
    await page.keyboard.type(PASSWORD);
    await pressEnter();

    await tabTo(page, "Skip to content");
    await page.keyboard.press("Enter");
    await tabTo(page, "Select job 1");
    await page.keyboard.press("Space");
    await tabTo(page, "Discard selected", "Shift+Tab");
    await pressEnter();
    expect(await getText(page, "h1")).toBe("Discard 1 job?");
    expect(await listJobStates()).toEqual(["failed", "failed"]);

    await tabTo(page, "Discard 1 job");
    await pressEnter();
    expect(await getText(page, "[role=status]")).toBe("Discarded 1 job.");
    expect(await listJobStates()).toEqual(["discarded", "failed"]);

    await tabTo(page, "Sign out");
    await pressEnter();
    expect(await getText(page, "h1")).toBe("Sign in");
  });

  it("retries, pauses and approves sweeps from a printed link, without JavaScript too", async () => {
    const { app, database, createFailedJobs } = await createFixture();
    await createFailedJobs();
    const server = stopAfterTest(await serveDashboard(app));
    const page = await open(server.link(), { javaScriptEnabled: false });
    const openQuery = (query) => page.goto(`${server.url}?wait=1&${query}`);
    const getFlashMessage = () => page.getByRole("status").innerText();
    expect(page.url()).not.toContain("secret");

    await openQuery("page=sweep&name=shred_files");
    await clickButton(page, "Retry The bucket refused with a second line");
    await clickButton(page, "Retry 2 jobs");
    expect(await getFlashMessage()).toBe("Retried 2 jobs.");
    await clickButton(page, "Pause shred_files");

    await openQuery("page=sweeps");
    await clickButton(page, "Review empty_trash");
    await clickButton(page, "Approve 3 records");
    await app.run("empty_trash");
    expect(await database.query("select from documents")).toHaveLength(3);

    expect(await app.status()).toMatchObject({ sweeps: [{ paused: false }, { paused: true }] });
  });

  it("runs a task and pauses a queue", async () => {
    const { app, site, listJobStates } = await createFixture();
    const origin = await listen(site.listener);
    const page = await open(`${origin}?wait=1&page=schedules`);
    await clickButton(page, "Run now nightly");
    await clickButton(page, "Run now");
    expect(await listJobStates()).toHaveLength(1);

    await page.goto(`${origin}?wait=1&page=queues`);
    await clickButton(page, "Pause default");
    expect(await app.status()).toMatchObject({ queues: [{ paused: true }] });
    await clickButton(page, "Resume default");
    expect(await app.status()).toMatchObject({ queues: [{ paused: false }] });
  });

  it("escapes markup, fits a 360 px viewport, and makes no cross-origin request", async () => {
    const { app, site, createFailedJobs } = await createFixture();
    await createFailedJobs(MARKUP);
    await app.enqueue(deliver, { error: MARKUP }, { queue: MARKUP });
    const origin = await listen(site.listener);
    const page = await open(origin, { viewport: { width: 360, height: 740 } });
    const origins = new Set();
    page.on("request", (request) => origins.add(new URL(request.url()).origin));
    const encodedMarkup = encodeURIComponent(MARKUP);
    for (const query of [
      "page=job&id=1",
      `page=jobs&error=${encodedMarkup}`,
      "page=queues",
      `page=sweep&name=shred_files&key=${encodedMarkup}&after=${encodedMarkup}`,
      `page=sweep&name=${encodedMarkup}`,
    ]) {
      await page.goto(`${origin}?wait=1&${query}`);
      expect(await getText(page)).toContain("<img src=x");
      expect(await page.locator("body img, body script").count()).toBe(0);
      expect(await page.evaluate("document.documentElement.scrollWidth")).toBe(360);
    }
    expect([...origins]).toEqual([origin]);
  });

  it("rejects a form from another origin, though the browser sends its cookie", async () => {
    const { app, createFailedJobs, listJobStates } = await createFixture();
    await createFailedJobs("timeout");
    const server = stopAfterTest(await serveDashboard(app));
    const foreignOrigin = await listen((_request, response) =>
      response.setHeader("content-type", "text/html").end(`<form method="post" action="${server.url}">
        <input name="state" value="failed"><input name="confirmed"><button name="change" value="discard">Send</button>`),
    );
    const page = await open(server.link());
    await page.goto(foreignOrigin);
    await clickButton(page, "Send");
    expect(await getText(page, "h1")).toBe("This came from another site");
    expect(await listJobStates()).toEqual(["failed"]);
  });

  it("sends the session cookie to no other server on the same host", async () => {
    const server = stopAfterTest(await serveDashboard((await createFixture()).app));
    const otherUrl = await listen((request, response) => response.end(`cookie: ${request.headers.cookie}`));
    expect(new URL(otherUrl).hostname).toBe(new URL(server.url).hostname);
    const page = await open(server.link());
    await page.goto(otherUrl);
    expect(await getText(page, "body")).toBe("cookie: undefined");
    expect((await page.goto(server.url)).status()).toBe(200);
  });

  it("refreshes panels that are not in use, and reports a failed refresh", async () => {
    let isAllowed = true;
    const { app, site } = await createFixture({ authorize: () => isAllowed });
    await app.enqueue(deliver, { error: "first" });
    const page = await open(`${await listen(site.listener)}?page=jobs&wait=1`);
    await page.clock.install();
    await page.reload();
    const refreshUntil = (state) =>
      expect
        .poll(async () => {
          await page.clock.fastForward(5000);
          return getText(page, "#refresh");
        })
        .toBe(state);
    await page.getByLabel("Select all on this page").check();
    await page.getByLabel("Error contains").click();
    await page.keyboard.type("half a wo");

    await app.enqueue(deliver, { error: "second" });
    await expect
      .poll(() => page.clock.fastForward(5000).then(() => getText(page, "#states")))
      .toContain("Ready 2");
    await refreshUntil("Held while in use");
    expect(await page.getByLabel("Select job 1").isChecked()).toBe(true);
    expect(await page.locator(":focus").inputValue()).toBe("half a wo");
    expect(await getText(page, "#jobs")).not.toContain("second");

    await page.getByLabel("Select all on this page").uncheck();
    await page.locator("h1").click();
    await refreshUntil("Live");
    expect(await getText(page, "#jobs")).toContain("second");

    isAllowed = false;
    await refreshUntil("Not up to date");
    expect(await getText(page, "#jobs")).toContain("second");
  });
});
