"use strict";

// Model text enters the page through textContent alone.
function element(tag, className, text) {
  const node = document.createElement(tag);
  node.className = className;
  node.textContent = text ?? "";
  return node;
}

function message([role, text]) {
  const body = element("pre", role === "model" ? "model" : "", text);
  const folded = role === "system";
  const box = element(folded ? "details" : "div", "");
  box.append(element(folded ? "summary" : "div", "role", role), body);
  return box;
}

function side(data, question, name, won) {
  const trace = question.traces[name];
  const box = element("div", won ? "side won" : "side");
  box.append(element("h3", "", `${name}: ${data.metric} ${Number(question.scores[name].toPrecision(4))}`));
  box.append(...[...(trace.prompt ?? []), ...trace.turns].map(message));
  box.append(element("p", "caption", trace.numbers));
  box.append(...trace.facts.map(([key, value]) => element("div", "caption", `${key}: ${value}`)));
  return box;
}

function browse(root) {
  const data = JSON.parse(root.querySelector("script").textContent);
  const form = root.querySelector("form");
  const { left, right, winner, search, previous, next, position } = form.elements;
  const lead = (question) => Math.sign(data.sign * (question.scores[left.value] - question.scores[right.value]));
  const disagree = (question) =>
    [left, right].every(({ value }) => Object.hasOwn(question.traces, value)) &&
    Math.abs(question.scores[left.value] - question.scores[right.value]) > 1e-9;
  const text = (question) =>
    [question.id, question.prompt, question.traces[left.value].turns, question.traces[right.value].turns]
      .flat(2).join(" ").toLowerCase();
  let matches = [];
  let index = 0;

  function show() {
    const question = matches[index];
    const view = root.querySelector(".question");
    position.value = `${question ? index + 1 : 0} of ${matches.length}`;
    previous.disabled = index === 0;
    next.disabled = index >= matches.length - 1;
    view.replaceChildren();
    if (!question) return;
    const sides = element("div", "sides");
    sides.append(side(data, question, left.value, lead(question) > 0), side(data, question, right.value, lead(question) < 0));
    const heading = element("h3", "", `${question.id} · ${question.dataset} · seed ${question.seed}`);
    view.append(heading, ...question.prompt.map(message), sides);
  }

  function filter() {
    const held = data.questions.filter(disagree);
    const pair = [left.value, right.value];
    const total = data.totals
      .filter(([a, b]) => pair[0] !== pair[1] && pair.includes(a) && pair.includes(b))
      .reduce((sum, [, , count]) => sum + count, 0);
    root.querySelector(".count").textContent =
      `Disagreements on ${data.metric}, over all seeds: ${total.toLocaleString("en")}.` +
      (held.length < total ? ` To stay small, this page holds a sample of ${held.length.toLocaleString("en")}.` : "");
    matches = held.filter(
      (question) => [0, lead(question)].includes(Number(winner.value)) && text(question).includes(search.value.toLowerCase()),
    );
    index = 0;
    show();
  }

  for (const select of [left, right]) select.append(...data.policies.map((name) => new Option(name, name)));
  right.selectedIndex = 1;
  form.addEventListener("input", filter);
  form.addEventListener("submit", (event) => event.preventDefault());
  previous.addEventListener("click", () => { index -= 1; show(); });
  next.addEventListener("click", () => { index += 1; show(); });
  filter();
}

document.querySelectorAll(".browser").forEach(browse);
