import type { JobInfo } from "./events.ts";

export interface EnqueueRequest {
  readonly name: string;
  /** One element for each job of the call. */
  readonly argsList: readonly unknown[];
  /** JSON that is stored with these jobs, and that run middleware reads as `job.meta`. */
  readonly meta: Record<string, unknown>;
}

/** Each hook calls `next` once and returns its result, or throws. The first in the list is outermost. */
export interface Middleware {
  enqueue?<Result>(request: EnqueueRequest, next: () => Promise<Result>): Promise<Result>;
  run?<Result>(job: JobInfo, next: () => Promise<Result>): Promise<Result>;
}

type Hook<Subject> = <Result>(subject: Subject, next: () => Promise<Result>) => Promise<Result>;

export function applyMiddleware<Subject, Result>(
  hooks: (Hook<Subject> | undefined)[],
  subject: Subject,
  innermost: () => Promise<Result>,
): Promise<Result> {
  const outermost = hooks.reduceRight<() => Promise<Result>>(
    (next, hook) => (hook ? () => callHook(hook, subject, next) : next),
    innermost,
  );
  return outermost();
}

// If a hook does not call or await `next`, work that never ran must not count as done.
async function callHook<Subject, Result>(
  hook: Hook<Subject>,
  subject: Subject,
  next: () => Promise<Result>,
): Promise<Result> {
  let inner: Promise<Result> | undefined;
  await hook(subject, () => {
    inner ??= next();
    inner.catch(() => {});
    return inner;
  });
  if (!inner) throw new Error("A middleware returned without calling next().");
  return inner;
}
