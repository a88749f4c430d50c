// Buttons and keys. Links and forms also work without this.
import { localise, parse, refresh, start, toEnd } from "./live.js";

const one = (selector) => document.querySelector(selector);
const root = document.documentElement;

let fading;

function toast(text, isError) {
  Object.assign(one("#toast"), { textContent: text, className: isError ? "failed" : "" });
  clearTimeout(fading);
  fading = setTimeout(() => (one("#toast").textContent = ""), isError ? 12000 : 5000);
}

const sending = new WeakSet();

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  event.preventDefault();
  if (sending.has(form)) return;
  sending.add(form);
  try {
    const body = new URLSearchParams(new FormData(form));
    const response = await fetch(form.action, { method: "POST", body, redirect: "manual" });
    if (response.type === "opaqueredirect") {
      toast(form.dataset.done);
      form.reset();
      form.closest("details")?.removeAttribute("open");
    } else {
      const page = parse(await response.text());
      toast((page.getElementById("error") ?? page.body).textContent, true);
    }
    await refresh(one("main")).catch(() => {}); // the pulse tells of that
  } catch {
    toast("The viewer did not answer, so this may not have been stored.", true);
  } finally {
    sending.delete(form);
  }
});

// The second half of a double click could land on the card that has taken the first one's place.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("form button")) event.preventDefault();
});

document.addEventListener(
  "toggle",
  ({ target }) => target.matches(".ask[open]") && target.querySelector("textarea")?.focus(),
  true,
);

one("#theme").addEventListener("click", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme);
});

function move(by) {
  const stops = [...document.querySelectorAll("[data-stop]")];
  const here = stops.indexOf(document.activeElement.closest("[data-stop]"));
  const firstInSight = () => stops.find((stop) => stop.getBoundingClientRect().top > 0);
  (here < 0 ? firstInSight() : stops[here + by])?.focus();
}

let prefix = "";

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  const isChord = event.ctrlKey || event.metaKey;
  if (key === "Escape") {
    const ask = target.closest(".ask");
    ask?.removeAttribute("open");
    return ask ? ask.firstElementChild.focus() : target.blur();
  }
  if (target.matches("input, textarea")) {
    if (key === "Enter" && isChord) target.form.requestSubmit();
    return;
  }
  if (isChord || event.altKey) return;
  const keys = prefix + key;
  prefix = keys === "g" ? "g" : "";
  if (keys === "/") {
    event.preventDefault();
    one("input[type=search]").select();
  } else if (keys === "j" || keys === "k") {
    move(keys === "j" ? 1 : -1);
  } else if (keys === "Enter" && target.matches("article")) {
    for (const fold of target.querySelectorAll(".fold")) fold.open = !fold.open;
    if (target.matches(".need")) target.querySelector("header a")?.click();
  } else {
    one(`[data-key="${CSS.escape(keys)}"]`)?.click();
  }
});

localise(document);
start(document);
if (one(".found")) one(".found").scrollIntoView({ block: "center" });
else if (performance.getEntriesByType("navigation")[0].type === "navigate") toEnd();
