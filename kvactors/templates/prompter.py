"""The former names of `prompt_builder`, until their last importer has moved."""

from kvactors.templates.prompt_builder import PromptBuilder as Prompter
from kvactors.templates.prompt_builder import check_size, size

__all__ = ["Prompter", "check_size", "size"]
