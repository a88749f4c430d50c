// Keeps each element with a `data-src` in step with the <main> of that page.
// It polls, because a process that is killed writes nothing that could be pushed.

const tags = new WeakMap();
const turns = new WeakMap();

export const parse = (html) => new DOMParser().parseFromString(html, "text/html");

export async function refresh(region) {
  const turn = {};
  turns.set(region, turn);
  const headers = tags.has(region) ? { "If-None-Match": tags.get(region) } : {};
  const response = await fetch(region.dataset.src || location.href, { headers });
  const fresh = response.status === 304 ? null : parse(await response.text()).querySelector("main");
  if (response.status !== 304 && !fresh) throw new Error(response.statusText);
  if (!fresh || turns.get(region) !== turn) return; // a later request has overtaken this one
  tags.set(region, response.headers.get("ETag"));
  const page = document.documentElement;
  const wasAtEnd = page.scrollHeight - scrollY - innerHeight < 40;
  localise(fresh);
  morph(region, fresh);
  if (wasAtEnd && !document.querySelector(".ask[open]") && region.querySelector("[data-follow]")) toEnd();
  start(region);
}

export function toEnd() {
  document.querySelector("[data-follow]")?.lastElementChild.scrollIntoView({ block: "nearest" });
}

const watched = new WeakSet();

export function start(root) {
  for (const region of root.querySelectorAll("[data-src]")) {
    if (!watched.has(region) && !region.querySelector("[data-still]")) {
      watched.add(region);
      watch(region);
    }
  }
}

async function watch(region) {
  const pulse = document.getElementById("pulse");
  const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
  if (!region.dataset.src) await sleep(1000); // the page itself has only just come
  while (region.isConnected) {
    const began = performance.now();
    if (!document.hidden) {
      const state = await refresh(region).then(() => "live", () => "offline");
      if (pulse.textContent !== state) pulse.textContent = pulse.className = state;
    }
    // A page that is slow to make is asked for less often.
    await sleep(Math.min(Math.max(1000, 8 * (performance.now() - began)), 15000));
  }
}

// Changes only what differs, so that focus, selection, open folds and typed text all stay.
function morph(old, fresh) {
  const wanted = [...fresh.childNodes];
  const ids = new Set(wanted.map((node) => node.id));
  for (const node of [...old.children]) if (node.id && !ids.has(node.id)) node.remove();
  const byId = new Map([...old.children].map((node) => [node.id, node]));
  let next = old.firstChild;
  for (const node of wanted) {
    const known = node.id ? byId.get(node.id) : !next?.id && next?.nodeName === node.nodeName && next;
    if (known) {
      // What lies between has no id or has moved. Moving `known` instead would drop its focus.
      while (next && next !== known && !next.id) next = drop(next);
      if (next === known) next = next.nextSibling;
      else old.insertBefore(known, next);
      update(known, node);
    } else {
      old.insertBefore(node, next);
    }
  }
  while (next) next = drop(next);
}

function drop(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.nodeValue = fresh.nodeValue);
  for (const { name } of [...old.attributes]) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  if (!old.dataset.src) morph(old, fresh);
}

export function localise(root) {
  const today = new Date();
  const clock = { hour: "numeric", minute: "2-digit" };
  const formats = [clock, { month: "short", day: "numeric", ...clock }, { dateStyle: "medium" }];
  const [time, day, year] = formats.map((options) => new Intl.DateTimeFormat([], options));
  for (const element of root.querySelectorAll("time")) {
    const moment = new Date(element.dateTime);
    const isToday = moment.toDateString() === today.toDateString();
    const format = isToday ? time : moment.getFullYear() === today.getFullYear() ? day : year;
    element.textContent = format.format(moment);
    element.title = element.dateTime;
  }
}
