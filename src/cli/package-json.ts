import { createRequire } from "node:module";

interface PackageJson {
  name: string;
  version: string;
  description: string;
  peerDependencies: Record<string, string>;
}

export const packageJson: PackageJson = createRequire(import.meta.url)("../../package.json");
