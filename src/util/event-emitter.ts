type Listener<Event> = (event: Event) => unknown;

/**
 * A typed event emitter. A listener's exception or rejection goes to `onError` and affects neither the caller
 * of `emit` nor the other listeners.
 */
export class TypedEventEmitter<Events> {
  readonly #listeners = new Map<unknown, Set<Listener<never>>>();
  readonly #onError: (error: unknown) => void;

  constructor(onError: (error: unknown) => void) {
    this.#onError = onError;
  }

  /** Returns the function that removes the listener. */
  on<Name extends keyof Events>(name: Name, listener: Listener<Events[Name]>): () => void {
    const listeners = this.#listeners.getOrInsert(name, new Set()).add(listener);
    return () => void listeners.delete(listener);
  }

  /** Lets a hot path skip allocating an event that has no listener. */
  hasListeners(name: keyof Events): boolean {
    return Boolean(this.#listeners.get(name)?.size);
  }

  emit<Name extends keyof Events>(name: Name, event: Events[Name]): void {
    for (const listener of this.#listeners.get(name) ?? []) {
      try {
        const result = listener(event as never);
        if (result instanceof Promise) result.catch(this.#onError);
      } catch (error) {
        this.#onError(error);
      }
    }
  }
}
