import {
  ARCHIVE_PERIOD_SECONDS,
  HOLD_THRESHOLD,
  PERIODS_SECONDS,
  SHARDED_PERIOD_SECONDS,
} from "./workload.ts";

/** The configuration that a program is started with. Deploys and renames change it. */
export interface Release {
  periodSeconds: number;
  /** The number of renames so far. It is the suffix of each renamed entry's name. */
  generation: number;
  /** Each explicit rename toggles a job's name and a due column, so that automatic matching cannot follow it. */
  explicitRenameCount: number;
  hasRenamedFrom: boolean;
  hasShardedTables: boolean;
  sweepIntervalSeconds: number;
}

export function createFirstRelease(): Release {
  return {
    periodSeconds: PERIODS_SECONDS[0],
    generation: 0,
    explicitRenameCount: 0,
    hasRenamedFrom: false,
    hasShardedTables: false,
    sweepIntervalSeconds: 1,
  };
}

export function getEntryName(table: "reminders" | "archives", generation: number): string {
  return `${table}_${generation}`;
}

function buildErasureYaml(name: string, schedule: string, where: string, extraOption = ""): string {
  return `${name}:
  schedule: ${schedule}
  sweep: { table: accounts, due: erase_at, where: ${where} }
  audit_for: 6 years
  action:
    delete:
      cascade: [projects, attachments]
      nullify: [payments.account_id]
      protect: { attachments: legal_hold }
      enqueue: { attachments: { job: removeFile, columns: [path] } }
      ${extraOption}`;
}

function buildShardedYaml(schedule: string): string {
  const rule = `due: trashed_at, after: ${SHARDED_PERIOD_SECONDS} seconds`;
  return `
sessions:
  schedule: continuously
  sweep: { table: sharded.sessions, ${rule} }
  audit_for: 6 years
  action: delete

messages:
  schedule: ${schedule}
  sweep: { table: sharded.messages, ${rule} }
  audit_for: 6 years
  job: deleteMessage

alerts:
  schedule: ${schedule}
  sweep: { table: sharded.alerts, ${rule}, repeat: once, until: 1 day }
  job: sendAlert

teams:
  schedule: ${schedule}
  sweep: { table: sharded.teams, ${rule} }
  audit_for: 6 years
  action: { delete: { cascade: [sharded.members] } }
`;
}

export function buildRecurringYaml(release: Release): string {
  const { periodSeconds, generation, explicitRenameCount, hasRenamedFrom } = release;
  const period = `after: ${periodSeconds} seconds`;
  const rule = `due: trashed_at, ${period}`;
  const schedule = `every ${release.sweepIntervalSeconds} seconds`;
  const isToggled = explicitRenameCount % 2 === 1;
  const buildHeader = (table: "reminders" | "archives"): string =>
    `${getEntryName(table, generation)}:` +
    (hasRenamedFrom ? `\n  renamed_from: ${getEntryName(table, generation - 1)}` : "");
  return `
drafts:
  schedule: continuously
  sweep: { table: drafts, ${rule} }
  action: delete

documents:
  schedule: ${schedule}
  sweep: { table: documents, ${rule} }
  job: incinerate

notices:
  schedule: every 3 seconds
  sweep: { table: notices, ${rule}, repeat: once, until: 1 day }
  job: notify

contracts:
  schedule: ${schedule}
  sweep: { table: contracts, ${rule}, where: not exists (select from legal_holds where contract_id = contracts.id) }
  job: deleteContract

${buildHeader("reminders")}
  schedule: ${schedule}
  sweep: { table: reminders, ${rule}, repeat: once, until: 1 day }
  job: ${isToggled ? "sendReminder" : "remind"}

${buildHeader("archives")}
  schedule: continuously
  sweep: { table: archives, due: ${isToggled ? "expired_at" : "trashed_at"}, ${period} }
  action: delete

# It has no period, because a changed rule would cancel its approvals.
invoices:
  schedule: ${schedule}
  sweep: { table: invoices, due: trashed_at, hold_above: ${HOLD_THRESHOLD} }
  action: delete

exports:
  schedule: ${schedule}
  sweep: { table: exports, due: trashed_at }
  job: deleteExport

${buildErasureYaml("accounts", schedule, "not is_archived")}

${buildErasureYaml("archived_accounts", schedule, "is_archived", `archive_for: ${ARCHIVE_PERIOD_SECONDS} seconds`)}
${release.hasShardedTables ? buildShardedYaml(schedule) : ""}`;
}
