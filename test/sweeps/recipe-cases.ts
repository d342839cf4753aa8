import { futureSql, pastSql } from "./fixture.ts";

export interface RecipeCase {
  setupSql: string;
  /** A single-column query, which must return `expectedValues` after a pass. */
  resultSql: string;
  expectedValues: unknown[];
  /** The calls to mocked external services during the pass, sorted. */
  expectedCalls?: string[];
  expectedFailureCount?: number;
  env?: Record<string, string>;
  /** The result of `resultSql` after a pass without `env`. */
  expectedValuesWithoutEnv?: unknown[];
  /** If omitted, the second pass must change nothing and make no calls. */
  secondPass?: { setupSql?: string; expectedCalls: string[]; expectedValues?: unknown[] };
}

/** Keyed by the recipe's heading in docs/recipes.md. */
export const RECIPE_CASES: Record<string, RecipeCase> = {
  "Old log rows": {
    setupSql: `
      insert into deliveries values (1, ${pastSql("169 hours")}), (2, ${pastSql("167 hours")})`,
    resultSql: "select id::integer from deliveries",
    expectedValues: [2],
  },
  "Rows with a composite key": {
    setupSql: `
      insert into request_counts values ('a', '/old', ${pastSql("25 hours")}), ('a', '/both', ${pastSql("25 hours")}), ('a', '/both', ${pastSql("23 hours")})`,
    resultSql: "select route from request_counts",
    expectedValues: ["/both"],
  },
  "Orphaned rows": {
    setupSql: `
      insert into labels values (1), (2); insert into labelings values (2)`,
    resultSql: "select id from labels",
    expectedValues: [2],
  },
  "A period from the environment": {
    setupSql: `
      insert into inbound_mail values (1, 'bounced', ${pastSql("11 days")}), (2, 'delivered', ${pastSql("9 days")}), (3, 'pending', ${pastSql("40 days")})`,
    resultSql: "select id from inbound_mail",
    expectedValues: [2, 3],
    env: { KEEP_INBOUND_MAIL: "10 days" },
  },
  "A row and its files": {
    setupSql: `
      insert into documents values (1, 'a', ${pastSql("31 days")}), (2, 'b', ${pastSql("29 days")}), (3, 'c', null), (4, 'd', ${pastSql("31 days")});
      create table pins (document integer references documents deferrable initially deferred);
      insert into pins values (4)`,
    resultSql: "select id from documents",
    expectedValues: [2, 3, 4],
    expectedCalls: ["storage.remove a"],
    expectedFailureCount: 1,
  },
  "Personal data, but not the row": {
    setupSql: `
      insert into members values (1, ${pastSql("367 days")}, '192.0.2.1'), (2, ${pastSql("364 days")}, '192.0.2.2')`,
    resultSql: "select id from members where last_ip is not null",
    expectedValues: [2],
  },
  "End a snooze": {
    setupSql: `
      insert into threads values (1, 'snoozed', ${pastSql("1 min")}), (2, 'snoozed', ${futureSql("1 min")}), (3, 'closed', ${pastSql("1 min")})`,
    resultSql: "select id from threads where state = 'open'",
    expectedValues: [1],
  },
  "Publish to the second": {
    setupSql: `
      insert into drafts values (1, 'now', now()), (2, 'soon', ${futureSql("1 min")}), (3, 'undated', null)`,
    resultSql: "select body from posts",
    expectedValues: ["now"],
  },
  "Timers as rows": {
    setupSql: `
      insert into topics values (1, 'open'), (2, 'open');
      insert into timers values (1, 1, 'closed', ${pastSql("2 min")}), (2, 1, 'archived', ${pastSql("1 min")}), (3, 2, 'closed', ${futureSql("1 min")})`,
    resultSql: "select id || ' ' || state from topics",
    expectedValues: ["1 archived", "2 open"],
  },
  "Close a batch and mail it": {
    setupSql: `
      insert into bundles values (1, 'a', 'collecting', ${pastSql("1 min")}), (2, 'b', 'collecting', ${futureSql("1 min")}), (3, 'c', 'sent', ${pastSql("1 day")})`,
    resultSql: "select id from bundles where state = 'collecting'",
    expectedValues: [2],
    expectedCalls: ["mail.send a bundle"],
  },
  "Warn, then close, then destroy": {
    setupSql: `
      insert into teams values (1, 'a', ${pastSql("1 year")}, null, null), (2, 'b', ${pastSql("1 year")}, ${pastSql("8 days")}, null),
        (3, 'c', ${pastSql("1 year")}, ${pastSql("30 days")}, ${pastSql("15 days")}), (4, 'd', ${pastSql("6 days")}, null, null),
        (5, 'e', null, ${pastSql("30 days")}, ${pastSql("15 days")}),
        (6, 'suspended again', ${pastSql("1 day")}, ${pastSql("30 days")}, ${pastSql("15 days")})`,
    resultSql: "select id || ': ' || num_nonnulls(warned_at, closed_at) from teams",
    expectedValues: ["1: 1", "2: 2", "4: 0", "5: 2", "6: 2"],
    expectedCalls: ["mail.send a closing"],
  },
  "A setting in the database": {
    setupSql: `
      insert into settings values ('trash_days', '10'), ('theme', 'dark');
      insert into photos values (1, ${pastSql("11 days")}), (2, ${pastSql("9 days")})`,
    resultSql: "select id from photos",
    expectedValues: [2],
  },
  "The later of two dates, with an optional period": {
    setupSql: `
      insert into media values (1, 'x', ${pastSql("9 days")}, ${pastSql("8 days")}), (2, 'x', ${pastSql("9 days")}, ${pastSql("6 days")}), (3, 'x', ${pastSql("8 days")}, null)`,
    resultSql: "select id from media where cached is not null",
    expectedValues: [2],
    env: { MEDIA_DAYS: "7" },
    expectedValuesWithoutEnv: [1, 2, 3],
  },
  "Each row's own period": {
    setupSql: `
      insert into readers values (1, 'a', '1 day', null, ${pastSql("2 days")}), (2, 'b', '7 days', null, ${pastSql("2 days")}),
        (3, 'c', '1 day', ${pastSql("2 days")}, ${pastSql("1 hour")}), (4, 'd', null, null, ${pastSql("1 year")})`,
    resultSql: "select id from readers where digested_at > now() - interval '1 hour'",
    expectedValues: [1],
    expectedCalls: ["mail.send a digest"],
  },
  "A tenant's period, with a fallback": {
    setupSql: `
      insert into organisations values (1, '30 days');
      insert into boards values (1, 1, '3 days'), (2, 1, null);
      insert into cards values (1, 1, ${pastSql("4 days")}), (2, 1, ${pastSql("2 days")}), (3, 2, ${pastSql("4 days")}), (4, 2, ${pastSql("31 days")})`,
    resultSql: "select card_id from shelvings",
    expectedValues: [1, 4],
  },
  "A tenant's minutes, kept in JSON": {
    setupSql: `
      insert into desks values (1, '{"resolve_minutes": 30}'), (2, '{"resolve_minutes": 0}'), (3, '{}');
      insert into tickets values (1, 1, 'open', ${pastSql("31 min")}), (2, 1, 'open', ${pastSql("29 min")}),
        (3, 2, 'open', ${pastSql("1 year")}), (4, 3, 'open', ${pastSql("1 year")})`,
    resultSql: "select id from tickets where state = 'resolved'",
    expectedValues: [1],
  },
  "A cancelled account with much to delete": {
    setupSql: `
      insert into accounts values (1), (2), (3);
      insert into cancellations values (1, ${pastSql("31 days")}), (2, ${pastSql("29 days")});
      insert into events select id, case when id > 2 then 1 else 2 end from generate_series(1, 2500) id`,
    resultSql:
      "select id || ': ' || (select count(*) from events where account_id = accounts.id) from accounts",
    expectedValues: ["2: 2", "3: 0"],
  },
  "The latest of the child rows": {
    setupSql: `
      insert into contracts select generate_series(1, 5), 'open';
      insert into signatures values (1, ${pastSql("2 days")}), (1, ${pastSql("16 min")}), (2, ${pastSql("1 hour")}), (2, ${pastSql("14 min")}),
        (3, ${pastSql("7 hours")}), (4, ${pastSql("1 hour")}), (4, null)`,
    resultSql: "select id from contracts where state = 'sealed'",
    expectedValues: [1],
  },
  "Once, with no flag on the row": {
    setupSql: `
      insert into polls values (1, 'a', ${pastSql("1 hour")}), (2, 'b', ${futureSql("1 hour")}), (3, 'c', ${pastSql("3 days")}), (4, 'd', ${pastSql("1 hour")})`,
    resultSql: "select id from polls",
    expectedValues: [1, 2, 3, 4],
    expectedCalls: ["mail.send a result", "mail.send d result"],
    secondPass: {
      setupSql: "update polls set ends_at = now() where id = 4",
      expectedCalls: ["mail.send d result"],
    },
  },
  "Only within a window": {
    setupSql: `
      insert into invitations values (1, 'a', ${pastSql("47 hours")}), (2, 'b', ${pastSql("49 hours")}), (3, 'c', ${pastSql("73 hours")})`,
    resultSql: "select id from invitations where nudged",
    expectedValues: [2],
    expectedCalls: ["mail.send b nudge"],
  },
  "Several reminders, up to a deadline": {
    setupSql: `
      set local timezone = 'UTC';
      insert into "Booking" values (1, 'a', false, ${pastSql("4 hours")}, ${futureSql("1 day")}), (2, 'b', false, ${pastSql("49 hours")}, ${futureSql("1 day")}),
        (3, 'c', false, ${pastSql("49 hours")}, ${pastSql("1 min")}), (4, 'd', true, ${pastSql("49 hours")}, ${futureSql("1 day")}),
        (5, 'e', false, ${pastSql("2 hours")}, ${futureSql("1 day")})`,
    resultSql: `select id from "Booking"`,
    expectedValues: [1, 2, 3, 4, 5],
    expectedCalls: ["mail.send a first", "mail.send b first", "mail.send b last", "mail.send b second"],
  },
  "Ahead of time": {
    setupSql: `
      insert into texts values (1, 'a', ${futureSql("119 min")}), (2, 'b', ${futureSql("121 min")}), (3, 'c', ${pastSql("1 min")})`,
    resultSql: "select id from texts where handed_over",
    expectedValues: [1],
    expectedCalls: ["remote.scheduleText a"],
  },
  "Up to five reminders": {
    setupSql: `
      insert into signers values (1, 'a', 0, ${pastSql("1 min")}), (2, 'b', 5, ${pastSql("1 min")}), (3, 'c', 1, ${futureSql("1 min")})`,
    resultSql: "select id from signers where remind_at > now() + interval '71 hours' and reminders = 1",
    expectedValues: [1],
    expectedCalls: ["mail.send a reminder"],
  },
  "Each row's own schedule": {
    setupSql: `
      insert into automations values (1, '0 9 1 1 *', 'Asia/Tokyo', ${pastSql("3 years")}), (2, '0 9 * * *', 'UTC', '2999-05-05 09:00Z')`,
    resultSql:
      "select to_char(next_at at time zone 'UTC', 'MM-DD HH24') from automations where next_at > now()",
    expectedValues: ["01-01 00", "05-05 09"],
    expectedCalls: ["remote.run 1"],
  },
  "A condition that SQL cannot express": {
    setupSql: `
      insert into promises values (1, ${pastSql("3 days")}, 8), (2, ${pastSql("3 days")}, 40)`,
    resultSql: "select promise_id from breaches",
    expectedValues: [1],
  },
  "Poll every row": {
    setupSql: `
      insert into mailboxes values (1, 'a'), (2, 'b')`,
    resultSql: "select id from mailboxes",
    expectedValues: [1, 2],
    expectedCalls: ["remote.fetch a", "remote.fetch b"],
    secondPass: { expectedCalls: ["remote.fetch a", "remote.fetch b"] },
  },
  "A schema for each tenant": {
    setupSql: `
      insert into spaces values (1, 'other', '14 days'), (2, 'public', '0');
      create schema other;
      create table other.people as values (1, ${pastSql("15 days")}), (2, ${pastSql("13 days")});
      alter table other.people rename column2 to trashed_at;
      create table other.deals as select 3 as column1, ${pastSql("15 days")} as trashed_at;
      create table deals as select 4 as column1, ${pastSql("15 days")} as trashed_at`,
    resultSql: "select column1 from (table other.people union table other.deals union table deals) kept",
    expectedValues: [2, 4],
  },
  "A cap on each pass": {
    setupSql: `
      insert into bookmarks select id, 'a', ${pastSql("1 day")} + id * interval '1 s' from generate_series(1, 302) id`,
    resultSql: "select id from bookmarks where remind_at is not null",
    expectedValues: [301, 302],
    expectedCalls: Array(300).fill("mail.send a bookmark"),
    secondPass: { expectedCalls: Array(2).fill("mail.send a bookmark"), expectedValues: [] },
  },
  "Slow external calls": {
    setupSql: `
      insert into erasures select id, 'a', ${pastSql("41 days 12 hours")} + id * interval '1 day' from generate_series(1, 12) id`,
    resultSql: "select id from erasures",
    expectedValues: [11, 12],
    expectedCalls: Array(10).fill("remote.erase a"),
    secondPass: { expectedCalls: ["remote.erase a"], expectedValues: [12] },
  },
  "A fair share for each tenant": {
    setupSql: `
      insert into authors values (1, '7 days'), (2, '7 days'), (3, null);
      insert into notes select id, 1, false, ${pastSql("1 year")} + id * interval '1 day' from generate_series(1, 7) id;
      insert into notes values (8, 2, false, ${pastSql("8 days")}), (9, 2, true, ${pastSql("8 days")}), (10, 3, false, ${pastSql("1 year")})`,
    resultSql: "select id from notes",
    expectedValues: [6, 7, 9, 10],
    secondPass: { expectedCalls: [], expectedValues: [9, 10] },
  },
};
