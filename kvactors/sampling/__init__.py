"""From logits to tokens: the sampler, grammars, and n-gram drafts."""
