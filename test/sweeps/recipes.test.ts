import { readFileSync } from "node:fs";
import { sql } from "drizzle-orm";
import { afterEach, expect, test, vi } from "vitest";
import * as duesweep from "../../src/index.ts";
import { describeIfAvailable } from "../support/requirements.ts";
import { useFixture } from "./fixture.ts";
import { RECIPE_CASES, type RecipeCase } from "./recipe-cases.ts";

const markdown = readFileSync(new URL("../../docs/recipes.md", import.meta.url), "utf8");
const recipes = markdown
  .split(/^### /m)
  .slice(1)
  .map((section) => {
    const extractCodeBlock = (language: string) =>
      new RegExp(`^\`\`\`${language}\n(.*?)^\`\`\`$`, "ms").exec(section)?.[1] ?? "";
    return {
      title: section.split("\n")[0] as string,
      tables: extractCodeBlock("sql"),
      yaml: extractCodeBlock("yaml"),
      code: extractCodeBlock("js"),
    };
  });

/** Runs a recipe's code with mocked application services, and returns the jobs that it defines. */
function evaluateJobs(code: string, calls: string[]): duesweep.DuesweepOptions["jobs"] {
  const createMockService = (name: string) =>
    new Proxy(
      {},
      {
        get:
          (_, method: string) =>
          async (...args: unknown[]) =>
            void calls.push(
              [`${name}.${method}`, ...args.filter((arg) => typeof arg !== "object")].join(" "),
            ),
      },
    );
  const scope = {
    ...duesweep,
    sql,
    mail: createMockService("mail"),
    storage: createMockService("storage"),
    remote: createMockService("remote"),
    workingHoursSince: (start: Date) => (Date.now() - start.getTime()) / 3600_000 / 3,
  };
  const jobNames = [...code.matchAll(/^const (\w+)/gm)].map(([, name]) => name);
  return new Function(...Object.keys(scope), `${code}\nreturn [${jobNames}];`)(...Object.values(scope));
}

test("the page has thirty recipes, and each has a case", () => {
  expect(recipes.map(({ title }) => title)).toEqual(Object.keys(RECIPE_CASES));
  expect(recipes).toHaveLength(30);
});

describeIfAvailable("postgres", "docs/recipes.md", () => {
  const { createSweepApp, query, readColumn } = useFixture();
  afterEach(() => void vi.unstubAllEnvs());

  test.each(recipes)("$title", async ({ title, tables, yaml, code }) => {
    const recipeCase = RECIPE_CASES[title] as RecipeCase;
    await query(`${tables} ${recipeCase.setupSql}`);
    const calls: string[] = [];
    const sweeper = await createSweepApp(yaml, evaluateJobs(code, calls));
    const runPass = async () => {
      const { entries, jobs } = await sweeper.run();
      const failureCount = [...entries, jobs].reduce((sum, { failed }) => sum + failed, 0);
      return {
        failureCount,
        calls: calls.splice(0).sort(),
        values: await readColumn(`${recipeCase.resultSql} order by 1`),
      };
    };

    if (recipeCase.expectedValuesWithoutEnv)
      expect(await runPass()).toEqual({
        failureCount: 0,
        calls: [],
        values: recipeCase.expectedValuesWithoutEnv,
      });
    for (const [name, value] of Object.entries(recipeCase.env ?? {})) vi.stubEnv(name, value);
    const { expectedValues, expectedFailureCount = 0, secondPass } = recipeCase;
    expect(await runPass()).toEqual({
      failureCount: expectedFailureCount,
      calls: recipeCase.expectedCalls ?? [],
      values: expectedValues,
    });

    if (secondPass?.setupSql) await query(secondPass.setupSql);
    expect(await runPass()).toMatchObject({
      calls: secondPass?.expectedCalls ?? [],
      values: secondPass?.expectedValues ?? expectedValues,
    });
  });
});
