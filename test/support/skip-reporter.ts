import type { Reporter, TestModule, Vitest } from "vitest/node";

/** Lists the skipped tests. Under CI=true, a skipped test fails the run. */
export default class SkipReporter implements Reporter {
  #hasNameFilter = false;

  onInit(vitest: Vitest): void {
    this.#hasNameFilter = vitest.config.testNamePattern !== undefined;
  }

  onTestRunEnd(modules: readonly TestModule[]): void {
    const skippedTests = modules.flatMap((module) => [...module.children.allTests("skipped")]);
    if (this.#hasNameFilter || skippedTests.length === 0) return;
    const locations = skippedTests.map(
      (test) =>
        `  ${test.module.relativeModuleId}: ${(test.parent.type === "suite" ? test.parent : test).fullName}`,
    );
    console.error(`SKIPPED (tests: ${skippedTests.length}):\n${[...new Set(locations)].join("\n")}\n`);
    if (process.env.CI === "true") {
      console.error("CI allows no skipped test.");
      process.exitCode = 1;
    }
  }
}
