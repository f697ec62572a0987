// ChatView's entry point.
import { chatPane } from "./chat_pane.js";
import { liveWidget } from "./live_widget.js";

export default () => liveWidget(chatPane);
