// The pieces that the lab's diagrams share.
import { Sideways } from "./parts.js";
import { html } from "./ui.js";

export const Stage = ({ step, scores, children }) => html`
  <section class="panel stack" aria-label="Diagram">
    <div class="heading">
      <p class="caption ${step.tone}" role="status"><b class="tinted">${step.title}</b><small>${step.detail}</small></p>
      <dl class="scores">${scores.map(([name, number, tone]) => html`<div class=${tone}><dt>${name}</dt><dd class="tinted">${number}</dd></div>`)}</dl>
    </div>
    <${Sideways} label="Experiment diagram" follow=".box.active" moment=${step.at}><div class="stage">${children}</div><//>
  </section>`;

export const Box = ({ title, remark, isActive, isDown, children }) => html`
  <div class="box ${isActive ? "active" : ""} ${isDown ? "down" : ""}"><h3>${title} <small>${remark}</small></h3>${children}</div>`;

export const Lines = ({ lines, empty }) =>
  lines.length ? lines.map(([left, right]) => html`<p class="line"><span>${left}</span>${right}</p>`) : html`<p class="hint">${empty}</p>`;
