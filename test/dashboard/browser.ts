import { type Browser, type BrowserContextOptions, chromium, type Page } from "playwright-core";
import { afterAll, beforeAll, expect, onTestFinished } from "vitest";
import { findProgram } from "../support/programs.ts";

/**
 * Launches one Chromium for the suite, with a new browser context for each page. A script error or a Content
 * Security Policy violation fails the test.
 */
export function useBrowser(): (url: string, options?: BrowserContextOptions) => Promise<Page> {
  let browser: Browser;
  beforeAll(async () => {
    browser = await chromium.launch({ executablePath: findProgram("chromium"), args: ["--disable-gpu"] });
  });
  afterAll(() => browser.close());
  return async (url, options) => {
    const context = await browser.newContext(options);
    context.setDefaultTimeout(15_000);
    const page = await context.newPage();
    const errors: string[] = [];
    page.on("pageerror", ({ message }) => errors.push(message));
    page.on(
      "console",
      (message) => /Content.Security.Policy/i.test(message.text()) && errors.push(message.text()),
    );
    onTestFinished(async () => {
      await context.close();
      expect(errors).toEqual([]);
    });
    await page.goto(url);
    return page;
  };
}

/** Waits until every panel has loaded, and returns the text of `selector` with whitespace collapsed. */
export async function getText(page: Page, selector = "main"): Promise<string> {
  await page.waitForLoadState();
  await page.locator("[data-loading]").first().waitFor({ state: "detached" });
  return (await page.locator(selector).innerText()).replace(/\s+/g, " ").trim();
}

/** Clicks a button and waits for the navigation. */
export async function clickButton(page: Page, name: string): Promise<void> {
  await Promise.all([page.waitForEvent("load"), page.getByRole("button", { name, exact: true }).click()]);
}

export async function tabTo(page: Page, name: string, key = "Tab"): Promise<void> {
  for (let pressCount = 0; pressCount < 60; pressCount++) {
    await page.keyboard.press(key);
    const focused = await page.evaluate(
      "document.activeElement.ariaLabel ?? document.activeElement.textContent.trim()",
    );
    if (focused === name) return;
  }
  throw new Error(`The Tab key never reached "${name}".`);
}
