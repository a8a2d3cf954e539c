// The playback clock. A position is a number from `first` to `last`; null stands for "live".
import { useLayoutEffect, useRef, useState } from "./ui.js";

export const SPEEDS = [[0.25, "¼×"], [0.5, "½×"], [1, "1×"], [2, "2×"]];
const SECONDS_A_UNIT = { transitions: 3, seconds: 1 };
const TICK_MS = 50;

export function usePlayer({ first, last, pace, stops, settings, canBeLive = false }) {
  const clock = useRef({ position: canBeLive ? null : first, speed: 1, since: null }).current;
  const [, redraw] = useState();
  clock.last = last;

  // Time that has passed counts at the rate at which it passed, so every change settles the position first.
  function change(next = {}) {
    const before = Math.floor(clock.position);
    const wasPlaying = clock.since !== null;
    if (wasPlaying) {
      const now = performance.now();
      clock.position += (((now - clock.since) / 1000) * clock.speed) / SECONDS_A_UNIT[pace];
      clock.since = now;
      if (clock.position >= clock.last) Object.assign(clock, { position: clock.last, since: null });
    }
    Object.assign(clock, next);
    if (Object.keys(next).length || before !== Math.floor(clock.position) || clock.since === null) redraw({});
  }

  const seek = (position) => change({ position, since: null });
  const pause = () => change({ since: null });
  const isLive = clock.position === null;
  const isPlaying = clock.since !== null;
  const chosen = JSON.stringify(settings);
  if (clock.chosen !== chosen) Object.assign(clock, { chosen, since: null, position: isLive ? null : first });
  const at = isLive ? last : Math.max(Math.min(Math.floor(clock.position), last), first);

  useLayoutEffect(() => {
    if (!isPlaying) return;
    const timer = setInterval(change, TICK_MS);
    const pauseIfHidden = () => document.hidden && pause();
    document.addEventListener("visibilitychange", pauseIfHidden);
    return () => {
      clearInterval(timer);
      document.removeEventListener("visibilitychange", pauseIfHidden);
    };
  }, [isPlaying]);

  return {
    at, first, last, pace, isLive, isPlaying, canBeLive, seek, pause,
    speed: clock.speed,
    play: () => change({ position: at >= last ? first : clock.position, since: performance.now() }),
    next: () => seek(stops ? (stops.find((stop) => stop > at) ?? last) : Math.min(at + 1, last)),
    restart: () => seek(first),
    goLive: () => seek(null),
    setSpeed: (speed) => change({ speed }),
  };
}
