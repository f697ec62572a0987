"""Text and tokens: the tokenizer, the chat template, the transcript and stream decoding."""
