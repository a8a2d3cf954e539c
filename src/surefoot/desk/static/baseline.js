// A captured result with its settings, shown beside the current one.
import { NONE } from "./format.js";
import { useKept } from "./kept.js";
import { Panel } from "./parts.js";
import { html } from "./ui.js";

function Rows({ title, baseline, current }) {
  const [then, now] = [baseline, current].map((facts) => new Map(facts.filter(Boolean)));
  return html`
    <tbody>
      <tr><th scope="col">${title}</th><th scope="col">Baseline</th><th scope="col">Current</th></tr>
      ${[...new Set([...then.keys(), ...now.keys()])].map((name) => html`
        <tr class=${then.get(name) === now.get(name) ? null : "differs"}>
          <th scope="row">${name}</th><td>${then.get(name) ?? NONE}</td><td>${now.get(name) ?? NONE}</td>
        </tr>`)}
    </tbody>`;
}

export function Baseline({ topic, current }) {
  const [baseline, setBaseline] = useKept("sessionStorage", `baseline.${topic}`);
  const tools = html`
    <button onClick=${() => setBaseline(current)}>${baseline ? "Replace baseline" : "Capture baseline"}</button>
    ${baseline && html`<button class="quiet" onClick=${() => setBaseline(null)}>Clear baseline</button>`}`;
  return html`
    <${Panel} title="Baseline" tools=${tools}>
      ${baseline
        ? html`<table class="compare">
            <${Rows} title="Settings" baseline=${baseline.settings} current=${current.settings} />
            <${Rows} title="Result" baseline=${baseline.result} current=${current.result} />
          </table>`
        : html`<p class="hint">Capture what is on screen. Then change a setting or the time, and compare the two here.</p>`}
    <//>`;
}
