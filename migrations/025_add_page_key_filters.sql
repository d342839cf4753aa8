-- A Bloom filter of `keys`, by which `why` skips a page without reading its keys. Null if 0.1.0 wrote the page.
-- `main` storage keeps it in the heap tuple.
alter table :schema.handled_pages add column key_filter bytea, alter key_filter set storage main;
