// ChatView's entry point.
import { chatPane } from "./chat_pane.js";
import { liveWidget } from "./store.js";

export default () => liveWidget(chatPane);
