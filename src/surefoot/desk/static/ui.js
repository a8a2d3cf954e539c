// Preact with htm. Every interpolated string becomes a text node, so stored text is never read as markup.
import { createContext, h } from "preact";
import htm from "./vendor/htm.js";

export { createContext, render } from "preact";
export { useContext, useEffect, useErrorBoundary, useLayoutEffect, useRef, useState } from "./vendor/preact-hooks.js";
export const html = htm.bind(h);
export const About = createContext({});
