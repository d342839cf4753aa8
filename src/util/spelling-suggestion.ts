/**
 * Returns a suffix for an error message that names the option with the smallest edit distance to `word`, or
 * "" if none is within 3 edits and a third of the length of `word`.
 */
export function formatSuggestion(word: string, options: Iterable<string>): string {
  const normalizedWord = normalizeWord(word);
  let bestMatch: string | undefined;
  let minDistance = Math.min(3, Math.floor(normalizedWord.length / 3)) + 1;
  for (const option of options) {
    const candidate = normalizeWord(option);
    if (option === word || Math.abs(candidate.length - normalizedWord.length) >= minDistance) continue;
    const distance = computeEditDistance(normalizedWord, candidate);
    if (distance < minDistance) [bestMatch, minDistance] = [option, distance];
  }
  return bestMatch === undefined ? "" : ` Did you mean "${bestMatch}"?`;
}

function normalizeWord(word: string): string {
  return word.toLowerCase().replace(/[\s_-]/g, "");
}

/**
 * Optimal string alignment distance: an insertion, deletion, substitution or adjacent transposition costs 1.
 */
function computeEditDistance(from: string, to: string): number {
  const width = to.length + 1;
  const table = new Uint32Array((from.length + 1) * width);
  const getCell = (i: number, j: number): number => table[i * width + j] ?? 0;
  const computeCell = (i: number, j: number): number => {
    if (i === 0 || j === 0) return i + j;
    const substitutionCost = getCell(i - 1, j - 1) + (from[i - 1] === to[j - 1] ? 0 : 1);
    const isTransposition = i > 1 && j > 1 && from[i - 1] === to[j - 2] && from[i - 2] === to[j - 1];
    return Math.min(
      substitutionCost,
      getCell(i - 1, j) + 1,
      getCell(i, j - 1) + 1,
      isTransposition ? getCell(i - 2, j - 2) + 1 : Infinity,
    );
  };
  for (let i = 0; i <= from.length; i++) {
    for (let j = 0; j <= to.length; j++) table[i * width + j] = computeCell(i, j);
  }
  return getCell(from.length, to.length);
}
