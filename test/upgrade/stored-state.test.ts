import { describeIfAvailable } from "../support/requirements.ts";
import { SERVER_LAYOUTS } from "./seeded-state.ts";
import { defineStoredStateTests } from "./stored-state-tests.ts";

for (const layout of SERVER_LAYOUTS)
  describeIfAvailable("postgres", `an upgrade from 0.1.0 with ${layout}`, () =>
    defineStoredStateTests(layout),
  );
