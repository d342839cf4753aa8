/** Runs async callbacks one at a time, in call order. It is not reentrant. */
export class Mutex {
  #tail: Promise<unknown> = Promise.resolve();

  /** Calls `callback` once all earlier callbacks have settled, whether or not they rejected. */
  runExclusive<Result>(callback: () => Promise<Result>): Promise<Result> {
    const result = this.#tail.then(callback);
    this.#tail = result.catch(() => {});
    return result;
  }

  /** Resolves once the callbacks that are queued now have settled. */
  async waitUntilIdle(): Promise<void> {
    await this.#tail;
  }
}
