import type { Schedule } from "../schedule/schedule.ts";
import type { WindowStatus } from "./types.ts";

/** The window of a sweep's schedule at `now`. Null if the schedule has none. */
export function getWindowStatus(schedule: Schedule | undefined, now: Date): WindowStatus | null {
  if (!schedule?.window) return null;
  const { isOpen, changesAt } = schedule.window.getState(now);
  const nextChangeAt = changesAt.toISOString();
  const secondChangeAt = schedule.window.getState(changesAt).changesAt.toISOString();
  return {
    isOpen,
    opensAt: isOpen ? secondChangeAt : nextChangeAt,
    closesAt: isOpen ? nextChangeAt : secondChangeAt,
  };
}
