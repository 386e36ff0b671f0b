// Only videos in view load and play, so a grid of hundreds stays light.
const watcher = new IntersectionObserver((entries) => {
  for (const { target: video, isIntersecting } of entries) {
    // A refusal to play leaves the video a link to its file.
    if (isIntersecting) video.play().catch(() => {});
    else video.pause();
  }
});
document.querySelectorAll("video").forEach((video) => watcher.observe(video));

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
