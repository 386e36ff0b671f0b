// Only one page of cards is in the document, and only the clips in view are loaded, however many samples there are.
"use strict";

const PAGE_SIZE = 48;
const byId = (id) => document.getElementById(id);
const cards = JSON.parse(byId("data").textContent);
const texts = cards.map((card) => [card.path, ...card.captions, ...card.warnings].join("\n").toLowerCase());

const groups = [...new Set(cards.map((card) => card.group))].filter(Boolean).sort();
const filters = [
  ["All", () => true],
  ["With warnings", (card) => card.warnings.length > 0],
  ["Left out", (card) => card.is_left_out],
  ["Without a caption", (card) => !card.is_left_out && !card.captions.some(Boolean)],
  ...groups.map((group) => [group, (card) => card.group === group]),
];

const player = new IntersectionObserver((entries) => {
  for (const { target: video, isIntersecting } of entries) {
    if (isIntersecting) {
      video.src ||= video.dataset.url;
      video.play().catch(() => {}); // rejected when it is scrolled away before it starts
    } else {
      video.pause();
    }
  }
});

// Text is only ever set as text.
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function figure([label, url]) {
  const isClip = url.endsWith(".mp4");
  const media = document.createElement(isClip ? "video" : "img");
  if (isClip) {
    Object.assign(media, { muted: true, loop: true, playsInline: true });
    media.dataset.url = url;
    media.onmouseenter = () => (media.controls = true);
    media.onmouseleave = () => (media.controls = false);
    player.observe(media);
  } else {
    Object.assign(media, { loading: "lazy", alt: label, src: url });
  }
  return element("figure", "", media, label ? element("figcaption", "", label) : "");
}

function article(card) {
  return element(
    "article",
    card.is_left_out ? "left-out" : "",
    element("div", "views", ...card.views.map(figure)),
    element("h2", "", card.path),
    element("p", "facts", ...card.facts.map((fact) => element("span", "", fact))),
    ...card.captions.map((caption) => element("p", "caption", caption)),
    ...card.warnings.map((warning) => element("p", "warning", warning)),
  );
}

function show(wanted) {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const [, passes] = filters[byId("filter").value];
  const found = cards.filter((card, index) => passes(card) && words.every((word) => texts[index].includes(word)));
  const pages = Math.max(1, Math.ceil(found.length / PAGE_SIZE));
  const page = Math.min(pages, Math.max(1, Math.floor(wanted) || 1));

  // A browser allows only so many players, and frees one only when its source is taken away.
  player.disconnect();
  for (const video of document.querySelectorAll("video")) {
    video.removeAttribute("src");
    video.load();
  }
  byId("cards").replaceChildren(...found.slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE).map(article));
  byId("count").textContent = `${found.length.toLocaleString("en")} of ${cards.length.toLocaleString("en")}`;
  byId("page").value = page;
  byId("pages").textContent = pages;
  byId("previous").disabled = page === 1;
  byId("next").disabled = page === pages;
  scrollTo(0, 0);
}

filters.forEach(([name, passes], index) => {
  const count = cards.filter(passes).length;
  if (count || index === 0) byId("filter").add(new Option(`${name} (${count.toLocaleString("en")})`, index));
});
byId("search").oninput = byId("filter").onchange = () => show(1);
byId("page").onchange = () => show(byId("page").valueAsNumber);
byId("previous").onclick = () => show(byId("page").valueAsNumber - 1);
byId("next").onclick = () => show(byId("page").valueAsNumber + 1);
show(1);
