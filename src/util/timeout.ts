const MAX_TIMEOUT_MS = 2 ** 31 - 1;

/**
 * Calls `callback` after `delayMs` and returns a cancel function. Chains timers, because `setTimeout` fires
 * immediately for a delay above `MAX_TIMEOUT_MS` (24.8 days).
 */
export function setLongTimeout(delayMs: number, callback: () => void): () => void {
  let timer: NodeJS.Timeout;
  const startTimer = (remainingMs: number): void => {
    const onTimeout =
      remainingMs > MAX_TIMEOUT_MS ? () => startTimer(remainingMs - MAX_TIMEOUT_MS) : callback;
    timer = setTimeout(onTimeout, Math.min(remainingMs, MAX_TIMEOUT_MS));
  };
  startTimer(delayMs);
  return () => clearTimeout(timer);
}

/** Resolves to true if `promise` settles within `timeoutMs`, and to false otherwise. Never rejects. */
export function waitWithTimeout(timeoutMs: number, promise: Promise<unknown>): Promise<boolean> {
  return new Promise((resolve) => {
    const cancelTimer = setLongTimeout(timeoutMs, () => resolve(false));
    const onSettled = (): void => {
      cancelTimer();
      resolve(true);
    };
    promise.then(onSettled, onSettled);
  });
}
