// What cannot be undone is confirmed in a dialog, which stays open until it is done or has failed.

import { byId } from "../dom.js";

/** Has the button `name` open the dialog `<name>-dialog`. `prepare` runs then, and returns what confirming does. */
export function confirmFirst(name, prepare) {
  const dialog = byId(`${name}-dialog`);
  const [form, problem] = [dialog.querySelector("form"), dialog.querySelector(".problem")];
  const [cancel, confirm] = dialog.querySelectorAll("button");
  cancel.onclick = () => dialog.close();
  // The second half of a double click on the button that opened the dialog confirms nothing.
  confirm.onclick = (event) => event.detail < 2;
  byId(name).onclick = () => {
    const act = prepare();
    form.onsubmit = async (event) => {
      event.preventDefault();
      confirm.disabled = cancel.disabled = true;
      await act().then(
        () => dialog.close(),
        (error) => (problem.textContent = error.message),
      );
      confirm.disabled = cancel.disabled = false;
    };
    problem.textContent = "";
    dialog.showModal();
  };
}

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}
