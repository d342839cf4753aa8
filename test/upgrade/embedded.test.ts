import { describe } from "vitest";
import { defineStoredStateTests } from "./stored-state-tests.ts";

describe("an upgrade from 0.1.0 with an embedded directory", () =>
  defineStoredStateTests("an embedded directory"));
