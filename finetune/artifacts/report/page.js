// Only videos in view load and play, so a grid of hundreds stays light.
// Those of a prompt start each loop together, so that they can be compared frame by frame.
const inView = new Set();
const play = (video) => video.play().catch(() => {}); // if refused, the video is still a link to its file

function replayIfOver(group) {
  const videos = [...group.querySelectorAll("video")].filter((video) => inView.has(video) && !video.error);
  if (videos.every((video) => video.paused)) videos.forEach(play);
}

const watcher = new IntersectionObserver((entries) => {
  for (const { target: video, isIntersecting } of entries) {
    if (isIntersecting) {
      inView.add(video);
      play(video);
    } else if (inView.delete(video)) {
      video.pause();
      video.muted = true;
      replayIfOver(video.closest("tbody"));
    }
  }
});
for (const video of document.querySelectorAll("video")) {
  for (const event of ["ended", "error"]) video.addEventListener(event, () => replayIfOver(video.closest("tbody")));
  watcher.observe(video);
}

// "Listen" plays one video aloud, once, and starts those of its prompt again beside it.
const audible = () => [...document.querySelectorAll("video")].find((video) => !video.muted);
for (const button of document.querySelectorAll(".listen")) {
  const video = button.previousElementSibling.querySelector("video");
  video.addEventListener("volumechange", () => button.setAttribute("aria-pressed", !video.muted));
  for (const event of ["ended", "error"]) video.addEventListener(event, () => (video.muted = true));
  button.addEventListener("click", () => {
    const before = audible();
    if (before) before.muted = true;
    if (before === video) return;
    video.muted = false;
    for (const other of video.closest("tbody").querySelectorAll("video")) {
      if (other !== video && !inView.has(other)) continue;
      other.currentTime = 0;
      play(other);
    }
  });
}

// Under the pointer, the legend reads out each curve's nearest point.
for (const chart of document.querySelectorAll(".chart")) {
  const svg = chart.querySelector("svg");
  const where = chart.querySelector(".where");
  const readouts = chart.querySelectorAll(".legend b");
  const curves = [...chart.querySelectorAll(".curve")].map((group, index) => ({
    points: JSON.parse(group.dataset.points),
    cursor: group.querySelector(".cursor"),
    readout: readouts[index],
    resting: readouts[index].textContent,
  }));
  svg.addEventListener("pointermove", (event) => {
    const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const nearest = (points) => points.reduce((a, b) => (Math.abs(b[0] - x) < Math.abs(a[0] - x) ? b : a));
    for (const { points, cursor, readout } of curves) {
      const [cx, cy, , value] = nearest(points);
      cursor.setAttribute("cx", cx);
      cursor.setAttribute("cy", cy);
      readout.textContent = value;
    }
    where.textContent = nearest(curves.flatMap((curve) => curve.points))[2];
    chart.classList.add("reading");
  });
  svg.addEventListener("pointerleave", () => {
    for (const { readout, resting } of curves) readout.textContent = resting;
    where.textContent = "";
    chart.classList.remove("reading");
  });
}

// The report of a live run loads itself again, and puts the reader back where they were.
const panes = [...document.querySelectorAll(".scroll")];
const recipe = document.querySelector("details");
const paneName = (pane) => `${pane.closest("section").id} ${[...pane.parentNode.children].indexOf(pane)}`;
if (history.state) {
  if (recipe) recipe.open = history.state.recipe;
  for (const pane of panes) pane.scrollTo(...(history.state.panes[paneName(pane)] ?? [0, 0]));
}
if (document.body.dataset.refresh) {
  // A run that was killed still says that it is running, and only the time gives it away.
  document.querySelector("#written").textContent = `Written ${new Date(document.lastModified).toLocaleString()}.`;
  const due = Date.now() + 1000 * document.body.dataset.refresh;
  const timer = setInterval(() => {
    if (Date.now() < due || document.hidden || audible() || !getSelection().isCollapsed) return;
    clearInterval(timer);
    const places = panes.map((pane) => [paneName(pane), [pane.scrollLeft, pane.scrollTop]]);
    history.replaceState({ recipe: recipe?.open, panes: Object.fromEntries(places) }, "");
    location.reload();
  }, 1000);
}
