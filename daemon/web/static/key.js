// The form that asks for the API key.

import { apiKey } from "./api.js";
import { byId } from "./dom.js";

export function keyForm(retry) {
  const [form, input, forget] = ["key-form", "key", "forget-key"].map(byId);
  form.onsubmit = (event) => {
    event.preventDefault();
    apiKey.set(input.value.trim());
    retry();
  };
  forget.onclick = () => {
    apiKey.forget();
    location.reload(); // and with the key, all that it showed
  };
  return {
    ask() {
      byId("key-error").textContent = apiKey.get() ? "The server refused that key." : "";
      apiKey.forget();
      forget.hidden = true;
      form.hidden = false;
      input.focus();
      input.select();
    },
    accepted() {
      forget.hidden = !apiKey.get();
      if (form.contains(document.activeElement)) byId("prompt").focus();
      form.hidden = true;
      input.value = "";
    },
  };
}
