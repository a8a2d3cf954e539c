// Maps times to places on the timeline. A long quiet spell is folded, or one night's wait would flatten every call.
const LONGEST_UNFOLDED = 120;
const TICK_STEPS = [0.001, 0.01, 0.1, 1, 10].flatMap((unit) => [unit, 2 * unit, 5 * unit]).concat(120, 300, 600, 1800, 3600);

export function makeScale(times, origin, mayFold) {
  const points = [...new Set(times.filter((time) => time != null))].sort((a, b) => a - b);
  if (points.length < 2 || points.at(-1) - points[0] < 0.005) points.push(points[0] + 0.01);
  const gaps = points.slice(1).map((time, index) => ({ from: points[index], to: time, length: time - points[index] }));
  const isFolded = (gap) => mayFold && gap.length > LONGEST_UNFOLDED;
  const unfolded = gaps.reduce((sum, gap) => sum + (isFolded(gap) ? 0 : gap.length), 0);
  let total = 0;
  for (const gap of gaps) {
    Object.assign(gap, { start: total, width: isFolded(gap) ? Math.min(unfolded / 4 || 1, gap.length) : gap.length });
    total += gap.width;
  }

  function place(time) {
    const gap = gaps.find((each) => time <= each.to);
    return gap ? (100 * (gap.start + (gap.width * Math.max(time - gap.from, 0)) / gap.length)) / total : 100;
  }

  const folds = gaps.filter(isFolded);
  const step = TICK_STEPS.find((each) => total / each <= 7) ?? total / 6;
  const ticks = [];
  for (const gap of gaps.filter((each) => !isFolded(each))) {
    for (let nth = Math.ceil((gap.from - origin) / step); origin + nth * step <= gap.to; nth++) {
      const time = origin + nth * step;
      if (!ticks.length || place(time) - place(ticks.at(-1)) > 8) ticks.push(time);
    }
  }
  return { place, ticks, folds, step };
}
