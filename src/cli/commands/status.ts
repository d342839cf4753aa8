import { type Command, Option } from "commander";
import { ALERT_KINDS } from "../../monitoring/status/alert-kinds.ts";
import { failsCheck } from "../../monitoring/status/alerts.ts";
import { formatConnectionUsage } from "../../monitoring/status/connection-usage.ts";
import { isLastRunMissing, isPartMissing } from "../../monitoring/status/missing-parts.ts";
import { formatServedQueues } from "../../monitoring/status/process-descriptions.ts";
import { getQueueState } from "../../monitoring/status/queues.ts";
import type { Alert, AlertKind, Status } from "../../monitoring/types.ts";
import { formatSeconds } from "../../util/format.ts";
import { EXIT_FAILURE } from "../exit.ts";
import { formatCountField, formatRelativeTime, formatWindow } from "../format.ts";
import { withApp } from "../load-app.ts";
import { type CountOptions, createCountCommand } from "../options.ts";
import { type Columns, print, printErrorLines, printJson, printStyled, printTable } from "../output.ts";
import { fetchAndPrint } from "../print-result.ts";
import { printSchemas } from "../schema-table.ts";

interface StatusOptions extends CountOptions {
  check?: true;
  ignore?: AlertKind[];
}

// A timeout fails the check, so it gets longer than an interactive read.
const CHECK_TIME_LIMIT = "10 seconds";

export const statusCommand: Command = createCountCommand("status")
  .summary("show each sweep's backlog and lag, the queues and the processes")
  .description(
    "Show how many records of each sweep are due, queued and failed, and how long the oldest has waited; " +
      "then tasks, queues and processes. It reads your tables, so it needs no running process.",
  )
  .option(
    "--check",
    "print only what needs attention, and exit with 1 if there is any (time limit: 10 seconds)",
  )
  .addOption(
    new Option("--ignore <kinds...>", "kinds of alert that --check ignores")
      .choices(ALERT_KINDS)
      .implies({ check: true }),
  )
  .action((statusOptions: StatusOptions) => {
    const { countUpTo, timeLimit, check, ...options } = statusOptions;
    if (check) return checkStatus(statusOptions);
    return fetchAndPrint(options, ({ app }) => app.status({ countUpTo, timeLimit }), printStatus);
  });

function printStatus(status: Status): void {
  const { now, sweeps, tasks, queues, processes } = status;
  const hasTicks = !isPartMissing(status, "ticks");
  printBlock(sweeps, {
    SWEEP: ({ name }) => name,
    STATE: ({ state }) => state ?? "?",
    DUE: (sweep) => formatCountField(sweep, "due"),
    QUEUED: (sweep) => formatCountField(sweep, "queued"),
    RETRYING: (sweep) => (sweep.retrying === 0 ? undefined : formatCountField(sweep, "retrying")),
    FAILED: (sweep) => formatCountField(sweep, "failed"),
    EXPIRED: (sweep) => (sweep.expired === 0 ? undefined : formatCountField(sweep, "expired")),
    PARTIAL: ({ partial }) => (partial === 0 ? undefined : (partial ?? "?")),
    INTERCEPTED: ({ intercepted }) => (intercepted === 0 ? undefined : (intercepted ?? "?")),
    LAG: ({ lagSeconds }) => (lagSeconds === null ? "?" : formatSeconds(lagSeconds)),
    "LAST PASS": ({ lastPass }) =>
      formatRelativeTime(lastPass?.endedAt, now) ?? (isPartMissing(status, "passes") ? "?" : "never"),
    "NEXT PASS": ({ nextTickAt }) => (hasTicks ? formatRelativeTime(nextTickAt, now) : "?"),
    WINDOW: ({ window }) => (window ? formatWindow(window) : undefined),
  });
  for (const { name, schemas } of sweeps) {
    if (!schemas) continue;
    printSchemas(name, schemas);
    print();
  }
  printBlock(tasks, {
    TASK: ({ name }) => name,
    STATE: ({ state }) => state ?? "?",
    "LAST RUN": ({ lastRun }) =>
      lastRun
        ? `${lastRun.outcome}, ${formatRelativeTime(lastRun.endedAt, now)}`
        : isLastRunMissing(status)
          ? "?"
          : "never",
    "NEXT TICK": ({ nextTickAt }) => formatRelativeTime(nextTickAt, now) ?? "?",
    SCHEDULE: ({ schedule }) => schedule,
  });
  printBlock(queues, {
    QUEUE: ({ name }) => name,
    STATE: (queue) => getQueueState(queue) ?? "?",
    READY: (queue) => formatCountField(queue, "ready"),
    RUNNING: (queue) => formatCountField(queue, "running"),
    SCHEDULED: (queue) => formatCountField(queue, "scheduled"),
    BLOCKED: (queue) => formatCountField(queue, "blocked"),
    FAILED: (queue) => formatCountField(queue, "failed"),
    LATENCY: ({ latencySeconds }) => (latencySeconds === null ? "?" : formatSeconds(latencySeconds)),
  });
  printBlock(processes, {
    PROCESS: ({ host, pid }) => `${host}:${pid}`,
    ROLE: ({ worker, scheduler }) =>
      [worker && "worker", scheduler && "scheduler"].filter(Boolean).join(", "),
    RUNNING: ({ worker, running, concurrency }) =>
      worker ? `${running ?? "?"} of ${concurrency}` : undefined,
    CONNECTIONS: formatConnectionUsage,
    HEARTBEAT: ({ alive, heartbeatAt }) => `${formatRelativeTime(heartbeatAt, now)}${alive ? "" : " (dead)"}`,
    QUEUES: (process) => (process.worker ? formatServedQueues(process) : undefined),
  });
  // The file's diagnostics go to stderr, as in every other command.
  for (const alert of status.alerts)
    printAlert(
      alert.kind === "file_invalid" ? { ...alert, message: "recurring.yml cannot be loaded." } : alert,
    );
  if (status.fileError) printErrorLines(status.fileError);
}

function printBlock<Row>(rows: readonly Row[], columns: Columns<Row>): void {
  printTable(rows, columns);
  if (rows.length > 0) print();
}

function printAlert({ level, message, jobId, jobs, entry }: Alert): void {
  const selector = jobs?.state ? `${entry === null ? "" : `--entry ${entry} `}--state ${jobs.state}` : jobId;
  printStyled(
    level === "error" ? "red" : "yellow",
    selector ? `${message}\n  See: duesweep jobs ${selector}` : message,
  );
}

/** Prints the alerts that fail the check, and sets the exit code. */
async function checkStatus({
  countUpTo,
  timeLimit = CHECK_TIME_LIMIT,
  ignore = [],
  ...options
}: StatusOptions): Promise<void> {
  const status = await withApp(options, ({ app }) => app.status({ countUpTo, timeLimit }));
  const alerts = status.alerts.filter((alert) => failsCheck(alert) && !ignore.includes(alert.kind));
  if (alerts.length > 0) process.exitCode = EXIT_FAILURE;
  if (options.json) printJson({ ok: alerts.length === 0, alerts });
  else if (alerts.length === 0) print("Nothing needs attention.");
  else for (const alert of alerts) printAlert({ ...alert, message: `${alert.kind}: ${alert.message}` });
}
