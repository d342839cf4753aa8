import { beforeEach } from "vitest";
import { type SweepFixture, useFixture } from "./fixture.ts";

export interface SchemaFixture extends SweepFixture {
  /** Creates `notes` in each schema. Its first `dueCount` rows were trashed 40 days ago, and the next `recentCount` 5 days ago. */
  createTenants(names: string[], dueCount: number, recentCount?: number): Promise<void>;
  countNotes(names: string[]): Promise<number[]>;
}

export const NOTES = 'schemas: "tenant_*", table: notes, due: trashed_at, after: 30 days';

const quoteName = (name: string): string => `"${name.replaceAll('"', '""')}"`;

export function useSchemaFixture(): SchemaFixture {
  const fixture = useFixture();
  beforeEach(async () => {
    const names = await fixture.readColumn("select nspname from pg_namespace where nspname like 'tenant%'");
    for (const name of names) await fixture.query(`drop schema ${quoteName(name as string)} cascade`);
  });
  return Object.assign(fixture, {
    async createTenants(names: string[], dueCount: number, recentCount = 1): Promise<void> {
      for (const name of names.map(quoteName)) {
        await fixture.query(`
          create schema if not exists ${name};
          create table ${name}.notes (id integer primary key, trashed_at timestamptz, team integer not null default 1);
          insert into ${name}.notes (id, trashed_at)
          select id, date_trunc('day', now()) - case when id <= ${dueCount} then interval '40 days' else interval '5 days' end
          from generate_series(1, ${dueCount + recentCount}) id`);
      }
    },
    countNotes: (names: string[]) =>
      Promise.all(names.map((name) => fixture.countRows(`${quoteName(name)}.notes`))),
  });
}
