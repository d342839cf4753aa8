# Both versions read this file. DAILY is replaced by a schedule that has no tick during the test.
purge_documents:
  description: Has over 100 due records at the upgrade
  schedule: DAILY
  sweep: { table: documents, due: due_at, after: 30 days, where: not legal_hold }
  action: delete

expire_tokens:
  description: Is held at the upgrade
  schedule: DAILY
  sweep: { table: tokens, due: due_at, after: { sql: "interval '1 hour'" }, hold_above: 10 }
  action: { set: { due_at: null, legal_hold: false, local_due_at: { sql: now() } } }

delete_uploads:
  description: Is approved at the upgrade, and has not run since
  schedule: DAILY
  sweep: { table: uploads, due: due_at, hold_above: 10% }
  job: deleteUploads

remind_bookings:
  schedule: DAILY
  sweep: { table: bookings, due: due_at, before: 1 day, repeat: once, until: 1 year }
  job: process_bookings
  args: { template: reminder, channels: [mail, sms] }

greet_members:
  schedule: DAILY
  sweep:
    table: public.members
    key: [tenant_id, id]
    due: local_due_at
    column_zone: America/New_York
    after: { from: tenants, via: tenant_id, period: retention }
    repeat: once
    until: forever
    limit: 500
    per: { key: tenant_id, limit: 400 }
  job: process_members

celebrate_birthdays:
  schedule: DAILY
  time_zone: Europe/Madrid
  sweep: { table: birthdays, due: due_on, repeat: once, until: { sql: "due_at + interval '1 year'" } }
  job: process_birthdays

close_tickets:
  description: Leaves its record due
  schedule: DAILY
  sweep: { table: tickets, due: due_at }
  job: process_tickets

charge_invoices:
  description: Has a queued, a retrying and a failed record at the upgrade
  schedule: DAILY
  queue: billing
  priority: 5
  concurrency: 2
  sweep: { table: invoices, due: due_at, rate: 1000 per second, backlog: 500 }
  job: process_invoices
  args: { delete: true }

refresh_feeds:
  description: Has a retrying record at the upgrade
  schedule: DAILY
  sweep: { table: feeds, where: not legal_hold, repeat: every_pass }
  job: process_feeds

delete_drafts:
  description: Is paused at the upgrade
  schedule: DAILY
  sweep: { table: drafts, due: due_at }
  job: process_drafts
  args: { delete: true }

disabled_sweep:
  enabled: false
  schedule: DAILY
  sweep: { table: bookings, due: due_at }
  action: delete

future_task:
  schedule: DAILY
  catch_up: false
  job: plain
  args: future tick

paused_task:
  schedule: DAILY
  job: plain
  args: paused task
