// Keeps the end of a scrolling box in view, until the reader scrolls up from it.

const END_PIXELS = 8;

/** Returns a function that goes to the end, and follows some nodes there as they grow. */
export function follower(box) {
  let following = true;
  let lastTop = 0;
  // Only a scroll says what the reader wants. The distance to the end also grows when the box shrinks.
  box.onscroll = () => {
    if (box.scrollHeight - box.scrollTop - box.clientHeight < END_PIXELS) following = true;
    else if (box.scrollTop < lastTop) following = false;
    lastTop = box.scrollTop;
  };
  const sizes = new ResizeObserver(() => {
    if (!following) return;
    box.scrollTop = box.scrollHeight;
    lastTop = box.scrollTop;
  });
  return (...nodes) => {
    following = true;
    sizes.disconnect();
    for (const node of [box, ...nodes]) sizes.observe(node);
  };
}
