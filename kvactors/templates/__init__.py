"""Turns messages into a prompt through the model's chat template. A prompt passes through, in this order:

1. `PromptBuilder` settles what one verb adds, which tools it offers, and what leaves a full context.
2. `LogWriter` finds how much of the token log can stay, and has the rest written by the steps below.
3. `MessageAdapter` puts each message's fields where this template looks for them, and escapes pasted markers.
4. `RoleOrder` merges messages or inserts turns, where the template demands another order of roles.
5. `Template` renders the text, and `SplitRendering` splits that into one segment for each message.
6. `SegmentEncoder` tokenizes the new segments, and records where each message lies among the ids.

Steps 3 and 4 go by `TemplateFeatures`, which probes the template, so nothing here names a model.
"""
