// The small pieces that every view is built from.
import { json, toneOf, words } from "./format.js";
import { html, useEffect, useLayoutEffect, useRef } from "./ui.js";

export const Badge = ({ state, tone = toneOf(state) }) => html`<span class="badge ${tone}">${words(state)}</span>`;

export const Notice = ({ tone = "bad", children }) =>
  children ? html`<div class="notice ${tone}" role=${tone === "bad" ? "alert" : "status"}>${children}</div>` : null;

export function Value({ value, label }) {
  const isShort = json(value).length < 60;
  return html`<pre class="value" tabindex=${isShort ? null : 0} aria-label=${label}>${json(value, isShort ? 0 : 2)}</pre>`;
}

export const Facts = ({ facts }) => html`
  <dl class="facts">${facts.filter(Boolean).map(([name, value]) => html`<div><dt>${name}</dt><dd>${value}</dd></div>`)}</dl>`;

export const Panel = ({ title, hint, tools, children }) => html`
  <section class="panel" aria-label=${title}>
    <header><h2>${title}</h2>${hint && html`<span class="hint">${hint}</span>`}<span class="tools">${tools}</span></header>
    ${children}
  </section>`;

export const Select = ({ label, value, choices, onChange, disabled, bare }) => html`
  <label class="field">
    <span class=${bare ? "unseen" : null}>${label}</span>
    <select aria-label=${label} value=${value} disabled=${disabled} onChange=${(event) => onChange(event.target.value)}>
      ${choices.map(([choice, text]) => html`<option value=${choice}>${text}</option>`)}
    </select>
  </label>`;

export const TenantChoice = ({ tenant = "", tenants = [], onChange }) => (tenants.length > 1 || tenant) && html`
  <${Select} bare label="Tenant" value=${tenant} choices=${[["", "All tenants"], ...tenants.map((each) => [each, each])]} onChange=${onChange} />`;

export const Check = ({ isChecked, onChange, children }) => html`
  <label class="check"><input type="checkbox" checked=${isChecked} onChange=${(event) => onChange(event.target.checked)} />${children}</label>`;

export const Empty = ({ title, children }) => html`<div class="empty"><strong>${title}</strong><p>${children}</p></div>`;

export const Pending = ({ error }) => (error ? html`<${Notice}>${error}<//>` : html`<p class="hint loading">Loading…</p>`);

// Whenever `moment` changes, the part that `follow` selects is brought into view. The page itself does not scroll.
export function Sideways({ label, follow, moment, children }) {
  const frame = useRef();
  useLayoutEffect(() => {
    const [part, view] = [follow && frame.current.querySelector(follow), frame.current].map((each) => each?.getBoundingClientRect());
    if (!part || (part.left >= view.left && part.right <= view.right)) return;
    frame.current.scrollLeft += part.width > view.width ? part.left - view.left : (part.left + part.right - view.left - view.right) / 2;
  }, [moment]);
  return html`<div ref=${frame} class="sideways" role="group" aria-label=${label} tabindex="0">${children}</div>`;
}

export function useTitle(title) {
  useEffect(() => void (document.title = `${title} · Surefoot`), [title]);
}
