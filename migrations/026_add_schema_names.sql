-- The names that tenants' schemas have had. A stored key starts with the name at its time, so `audit`, `why` and
-- `restore --list` need these after a rename. A name belongs to `schema_oid` until the `since` of its next row.
create table :schema.schema_names (
  name text collate "C" not null,
  since timestamptz not null,
  schema_oid oid not null,
  -- Identifies the catalog that assigned `schema_oid`.
  catalog_id text not null,
  primary key (name, since)
);
