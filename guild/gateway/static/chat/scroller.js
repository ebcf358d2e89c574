/** Keeps a view at its end while it grows, as when an image loads, unless the reader has scrolled up. */
export class Scroller {
  #view;
  #following = true;
  #top = 0;

  constructor(view) {
    this.#view = view;
    view.onscroll = () => this.#notice();
    const observer = new ResizeObserver(() => {
      this.#notice();
      if (this.#following) this.toEnd();
    });
    observer.observe(view);
    observer.observe(view.firstElementChild);
  }

  toEnd() {
    this.#following = true;
    this.#view.scrollTop = this.#view.scrollHeight;
    this.#top = this.#view.scrollTop;
  }

  /** Growth moves the end away too, but only the reader moves the view up. */
  #notice() {
    const { scrollTop, scrollHeight, clientHeight } = this.#view;
    this.#following = scrollHeight - scrollTop - clientHeight < 40 || (this.#following && scrollTop >= this.#top);
    this.#top = scrollTop;
  }
}
