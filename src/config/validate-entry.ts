import { DAY_MS, type Duration, formatDuration } from "../schedule/duration.ts";
import { getMaxGapMs, parseSchedule, type Schedule } from "../schedule/schedule.ts";
import { isRecord, MAX_NAME_LENGTH } from "../util/validation.ts";
import type { ValidationIssue } from "./diagnostics.ts";
import { mergeIssues, omitIssuesAt } from "./diagnostics.ts";
import type { EntryAction, RecurringEntry } from "./entry.ts";
import { ENTRY_FIELDS, type EntryFields, entrySchema, SWEEP_FIELDS } from "./entry-schema.ts";
import { type EnvironmentVariables, interpolateVariables } from "./env-interpolation.ts";
import type { YamlNode } from "./yaml/node.ts";

export interface EntryContext {
  path: string;
  timeZone: string;
  variables: EnvironmentVariables;
}

/**
 * Matches Solid Queue's default cleanup command. Other arguments, such as `finished_before`, change which
 * jobs it deletes, so a command with them is treated as an ordinary job name.
 */
const DEFAULT_CLEANUP_PATTERN =
  /^SolidQueue::(Job|Batch)\.clear_finished_in_batches[( ]*((sleep_between_batches|batch_size): *[\w.]+[, ]*)*\)?$/;

/** The result has no `entry` if the entry is disabled or invalid. */
export function validateEntry(
  name: string,
  node: YamlNode,
  context: EntryContext,
): { entry?: RecurringEntry; issues: ValidationIssue[] } {
  // Under these keys an empty variable is an error: it would silently truncate a condition or a duration.
  const interpolated = interpolateVariables(node, context.variables, ["sweep", "action"]);
  const raw = isRecord(interpolated.value) ? interpolated.value : undefined;
  const parseResult = entrySchema.safeParse(interpolated.value);
  const validationIssues = [
    ...validateEntryName(name),
    ...(parseResult.error?.issues ?? []),
    ...(raw ? [...validateCrossFieldConstraints(raw), ...validateUntil(raw, context)] : []),
  ];

  if (ENTRY_FIELDS.enabled.safeParse(raw?.enabled).data === false) {
    return { issues: omitIssuesAt(interpolated.paths, validationIssues) };
  }
  const issues = mergeIssues(interpolated.issues, validationIssues);
  if (!parseResult.success || issues.length > 0) return { issues };
  const entry = toEntry(name, `${context.path}:${node.line}`, parseResult.data, context);
  const interpolatedArgPaths = interpolated.paths.filter(([key]) => key === "args");
  return { entry: interpolatedArgPaths.length > 0 ? { ...entry, interpolatedArgPaths } : entry, issues };
}

function validateEntryName(name: string): ValidationIssue[] {
  if (name.trim() !== "" && name.length <= MAX_NAME_LENGTH && !/\p{Cc}/u.test(name)) return [];
  return [{ path: [], message: `Expected a name of 1 to ${MAX_NAME_LENGTH} printable characters.` }];
}

function validateUntil(raw: Record<string, unknown>, context: EntryContext): ValidationIssue[] {
  const until = SWEEP_FIELDS.until.safeParse(Object(raw.sweep).until).data;
  if (until?.kind !== "fixed") return [];
  const schedule = ENTRY_FIELDS.schedule.safeParse(raw.schedule).data;
  const timeZone = ENTRY_FIELDS.time_zone.safeParse(raw.time_zone).data ?? context.timeZone;
  return schedule === undefined
    ? []
    : validateUntilCoversGap(until.period, parseSchedule(schedule, { timeZone }));
}

function toEntry(name: string, source: string, fields: EntryFields, context: EntryContext): RecurringEntry {
  const timeZone = fields.time_zone ?? context.timeZone;
  return {
    name,
    source,
    description: fields.description,
    renamedFrom: fields.renamed_from,
    schedule: parseSchedule(fields.schedule, { timeZone }),
    work: toEntryAction(fields),
    sweep: fields.sweep,
    auditFor: fields.audit_for,
    args: fields.args,
    queue: fields.queue,
    priority: fields.priority,
    timeZone,
    concurrency: fields.concurrency,
    catchUp: fields.catch_up ?? true,
  };
}

function toEntryAction({ action, job, class: className, command = "", sweep }: EntryFields): EntryAction {
  if (action) return action;
  const name = job ?? className;
  if (name === undefined && !sweep && DEFAULT_CLEANUP_PATTERN.test(command)) return { kind: "pruneHistory" };
  return { kind: "job", name: name ?? command };
}

type Constraint = [isViolated: boolean, path: string[], message: string];

/**
 * Validates constraints that span several keys. Takes the raw entry rather than the schema's output, so that
 * violations are reported together with invalid values instead of after those are fixed.
 */
function validateCrossFieldConstraints(entry: Record<string, unknown>): ValidationIssue[] {
  const constraints = [
    ...listActionConstraints(entry),
    ...(isRecord(entry.sweep) ? listSweepConstraints(entry.sweep, entry.action) : []),
  ];
  return constraints.filter(([isViolated]) => isViolated).map(([, path, message]) => ({ path, message }));
}

/** If `until` is shorter than the gap between two passes, a record can expire before any pass selects it. */
function validateUntilCoversGap(until: Duration, schedule: Schedule): ValidationIssue[] {
  const maxGapMs = getMaxGapMs(schedule);
  const minDays = Math.floor(until.months / 12) * 365 + Math.max(0, (until.months % 12) * 30 - 2);
  if (minDays * DAY_MS + until.milliseconds >= maxGapMs) return [];
  const minDurationText = formatDuration({ months: 0, milliseconds: maxGapMs });
  const message =
    `"${formatDuration(until)}" can be shorter than the longest gap of "${schedule.text}", so records could ` +
    `expire between two passes. Write at least "${minDurationText}", or run more often.`;
  return [{ path: ["sweep", "until"], message }];
}

function listActionConstraints(entry: Record<string, unknown>): Constraint[] {
  const hasKey = (key: string): boolean => key in entry;
  const hasJob = hasKey("job") || hasKey("class") || hasKey("command");
  return [
    [!hasJob && !hasKey("action"), [], 'There is nothing to run. Add "job", or a "sweep" with an "action".'],
    [hasKey("job") && hasKey("class"), ["class"], '"class" is another word for "job". Keep one.'],
    [hasJob && hasKey("action"), ["action"], "An entry has a job or an action, not both. Keep one."],
    [
      hasKey("action") && !hasKey("sweep"),
      ["action"],
      'An action needs a "sweep" that says which records it takes.',
    ],
    [
      hasKey("audit_for") && !hasKey("sweep"),
      ["audit_for"],
      'The audit log lists the records of a sweep. Add "sweep", or remove "audit_for".',
    ],
    [hasKey("action") && hasKey("args") && !hasJob, ["args"], 'An action takes no arguments. Remove "args".'],
    [
      isKeyword(entry.schedule, "continuously") && !hasKey("sweep"),
      ["schedule"],
      '"continuously" follows due records, so it needs a "sweep". For a task, write "every second".',
    ],
  ];
}

function listSweepConstraints(sweep: Record<string, unknown>, action: unknown): Constraint[] {
  const hasKey = (key: string): boolean => key in sweep;
  const offsets = ["after", "before"].filter(hasKey);
  const matchesEveryRow = !hasKey("due") && !hasKey("where") && offsets.length === 0;
  return [
    [
      matchesEveryRow && !hasKey("repeat"),
      ["sweep"],
      'Every row of the table would be due. Add "due" or "where", or "repeat" if that is meant.',
    ],
    [
      matchesEveryRow &&
        hasKey("repeat") &&
        (isKeyword(action, "delete") || (isRecord(action) && "delete" in action)),
      ["sweep"],
      'Every row of the table would be deleted. Add "due" or "where" ("where: true" if that is meant).',
    ],
    ...offsets.map(
      (key): Constraint => [
        !hasKey("due"),
        ["sweep", key],
        'A period needs "due", the column that it counts from.',
      ],
    ),
    [
      hasKey("schemas") &&
        typeof sweep.table === "string" &&
        sweep.table.replace(/"[^"]*"/g, "").includes("."),
      ["sweep", "table"],
      'With "schemas", the table is in each of them. Write its name without a schema.',
    ],
    [offsets.length > 1, ["sweep", "before"], 'A sweep has "after" or "before", not both. Keep one.'],
    [
      hasKey("until") && !hasKey("due") && !isRecord(sweep.until) && !isKeyword(sweep.until, "forever"),
      ["sweep", "until"],
      'This period counts from when a record fell due. Add "due", or write "forever" or { sql: deadline }.',
    ],
    [
      isKeyword(sweep.repeat, "once") && !hasKey("until"),
      ["sweep", "repeat"],
      '"once" would reach every old record on its first pass. Say how late is still useful with "until": ' +
        'a period, or "forever".',
    ],
    [
      hasKey("once_per") && !isKeyword(sweep.repeat, "once"),
      ["sweep", "once_per"],
      '"once_per" sets the value that "repeat: once" remembers. Add "repeat: once", or remove "once_per".',
    ],
  ];
}

function isKeyword(value: unknown, keyword: string): boolean {
  return typeof value === "string" && value.trim().toLowerCase() === keyword;
}
