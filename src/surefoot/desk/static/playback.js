// Playback for runs, state and the lab alike. A view gives it only the inspected prefix: a diagram, facts and steps.
import { Baseline } from "./baseline.js";
import { download } from "./kept.js";
import { Notebook } from "./notebook.js";
import { Facts, Notice, Panel } from "./parts.js";
import { SPEEDS } from "./player.js";
import { html, useLayoutEffect, useRef, useState } from "./ui.js";

const RECENT = 8;

function Controls({ player, position, children }) {
  const { isPlaying, isLive, at, first, last } = player;
  // On a phone the controls are tall and do not stick, so the diagram under them would play off screen.
  const play = (event) => {
    const controls = event.target.closest(".controls");
    if (getComputedStyle(controls).position !== "sticky") controls.scrollIntoView();
    player.play();
  };
  return html`
    <div class="controls" role="group" aria-label="Playback controls">
      <span class="cluster">
        <button class="primary play" disabled=${first === last} onClick=${isPlaying ? player.pause : play}>
          <i class=${isPlaying ? "pause-mark" : "play-mark"} />${isPlaying ? "Pause" : "Play"}
        </button>
        <button aria-disabled=${at >= last} onClick=${() => at < last && player.next()}>Next</button>
        <button onClick=${player.restart}>Restart</button>
      </span>
      <span class="scrubber">
        <input type="range" aria-label="Time" aria-valuetext=${position} min=${first} max=${last} value=${at}
          onPointerDown=${player.pause} onInput=${(event) => player.seek(Number(event.target.value))} />
        <output aria-label="Position" aria-live="off">${position}</output>
      </span>
      <span class="segments" role="group" aria-label="Speed">
        ${SPEEDS.map(([speed, label]) => html`
          <button aria-pressed=${player.speed === speed} onClick=${() => player.setSpeed(speed)}>${label}</button>`)}
      </span>
      <span class="cluster">
        ${player.canBeLive && html`<button class="live" aria-pressed=${isLive} onClick=${player.goLive}><i class="dot" />Live</button>`}
        ${children}
      </span>
    </div>`;
}

const Transitions = ({ steps }) => html`
  <ol class="steps">
    ${steps.slice(-RECENT).reverse().map((step) => html`
      <li class=${step.tone}><span class="when">${step.when}</span><i class="dot" />
        <span><b>${step.title}</b>${step.detail && html`<small>${step.detail}</small>`}</span></li>`)}
  </ol>`;

// It fills the window in any browser, and the screen too where that is allowed.
function useExpanded(element, isExpanded, collapse) {
  useLayoutEffect(() => {
    if (!isExpanded) return;
    const behind = [];
    for (let node = element.current; node !== document.body; node = node.parentElement) {
      behind.push(...[...node.parentElement.children].filter((other) => other !== node));
    }
    const leave = (event) => (event.type === "keydown" ? event.key === "Escape" : !document.fullscreenElement) && collapse();
    const listening = new AbortController();
    for (const type of ["keydown", "fullscreenchange"]) document.addEventListener(type, leave, { signal: listening.signal });
    for (const other of behind) other.inert = true;
    document.documentElement.requestFullscreen?.().catch(() => {});
    return () => {
      listening.abort();
      for (const other of behind) other.inert = false;
      if (document.fullscreenElement) document.exitFullscreen();
    };
  }, [isExpanded]);
}

export function Playback({ player, position, topic, store, subject, settings, snapshot, steps, isBehind, fault, comparison, loadHistory, children }) {
  const element = useRef();
  const [isExpanded, setExpanded] = useState(false);
  const [problem, setProblem] = useState();
  useExpanded(element, isExpanded, () => setExpanded(false));

  async function exportAll() {
    try {
      const { settings, steps, events, final, error } = await loadHistory();
      const inspected = steps.filter((step) => (step.at ?? step.revision) <= player.at);
      const whole = { settings, steps, inspected, delivered_events: events, final_snapshot: final, recovery_error: error };
      download(`surefoot-${topic}.json`, "application/json", JSON.stringify(whole, null, 2));
      setProblem(null);
    } catch (error) {
      setProblem(`The export failed: ${error.message}`);
    }
  }

  return html`
    <section ref=${element} class="playback stack ${isExpanded ? "expanded" : ""}" aria-label="Playback" aria-busy=${isBehind && !fault}>
      <${Controls} player=${player} position=${position}>
        <button class="quiet" onClick=${exportAll}>Export JSON</button>
        <button class="quiet" onClick=${() => setExpanded(!isExpanded)}>${isExpanded ? "Exit full screen" : "Full screen"}</button>
      <//>
      <${Notice}>${problem}<//>
      ${fault && isBehind ? html`<${Notice}>${position} could not be loaded. ${fault}<//>` : html`
        ${children}
        <div class="pair">
          <${Panel} title="Current snapshot"><${Facts} facts=${snapshot} /><//>
          <${Panel} title="Recent transitions" hint="newest first"><${Transitions} steps=${steps} /><//>
        </div>
        <div class="pair">
          <${Baseline} topic=${topic} store=${store} comparison=${comparison} current=${{ settings, result: [["Position", position], ...snapshot] }} />
          <${Notebook} topic=${topic} store=${store} subject=${subject} settings=${settings} />
        </div>`}
    </section>`;
}
