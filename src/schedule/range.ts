/** The values from `first` to `last` inclusive, in increments of `step`. */
export function createRange(first: number, last: number, step = 1): number[] {
  return Array.from({ length: Math.floor((last - first) / step) + 1 }, (_, index) => first + index * step);
}

/** An inclusive range that wraps from `max` to `min` if `first > last`, as Friday to Monday does. */
export function createWrappingRange(first: number, last: number, min: number, max: number): number[] {
  return first <= last ? createRange(first, last) : [...createRange(first, max), ...createRange(min, last)];
}

export function sortUnique(values: number[]): number[] {
  return [...new Set(values)].sort((a, b) => a - b);
}

/** The maximum difference between adjacent elements of the sorted array `values`. */
export function getMaxAdjacentGap(values: number[]): number {
  return values.reduce((maxGap, value, index) => Math.max(maxGap, value - (values[index - 1] ?? value)), 0);
}
