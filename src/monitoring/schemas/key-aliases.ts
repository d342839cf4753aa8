import type { KeyAlias } from "../../sweeps/schemas/schema-key.ts";
import { listKeyAliases } from "../../sweeps/schemas/schema-names.ts";
import type { PartialResultScope } from "../read-context.ts";

/** The stored forms of `key`. By default, `key` has a schema if the context is that of `scopeContextByKey`. */
export async function resolveKeyAliases(
  { context, sweepTables }: PartialResultScope,
  key: string,
  hasSchema: boolean = context.dependencies.appDatabase.scope !== undefined,
): Promise<KeyAlias[]> {
  if (!hasSchema) return [{ key }];
  return listKeyAliases(
    { ...sweepTables, session: context.catalogCache.wrapSession(sweepTables.session) },
    key,
  );
}
