"""The requests of the workloads that measure speculation and accuracy."""

import json
from pathlib import Path

from .text import PARAGRAPHS

# A request, and the same request after a small edit. They range from a reply that the edit barely
# changes to one that it may change entirely.
EDITS = [
    (
        "Explain in one paragraph why the sky is blue.",
        "Explain in one short paragraph why the sky is blue.",
    ),
    (
        "Write an email to my landlord, Mr Okafor, asking him to repair the kitchen tap before Friday.",
        "Write an email to my landlord, Mr Okafor, asking him to repair the kitchen tap before Monday.",
    ),
    (
        "Write a Python function that checks whether a number is prime.",
        "Write a Python function that checks whether an integer is prime.",
    ),
    (
        f"{PARAGRAPHS[4]}\n\nRewrite this report for a newsletter.",
        f"{PARAGRAPHS[4]}\n\nRewrite this report for a local newsletter.",
    ),
]

# A text that is already in the context, and a request whose answer quotes it.
QUOTES = [
    (PARAGRAPHS[0], "Repeat the text above word for word."),
    (PARAGRAPHS[2], "Copy the text above, correcting any spelling mistakes."),
    (PARAGRAPHS[5], "Quote the paragraph above exactly."),
]

QUESTIONS = [
    ["Tell a short story about a cartographer who is afraid of heights.", "How does her rival see it?"],
    ["What should I think about before adopting a dog?", "Would a cat suit a small flat better?"],
    ["Why did cities grow so quickly in the nineteenth century?", "What problems did that cause?"],
    ["Suggest a menu for a picnic in early autumn.", "Two of the guests are vegan. What now?"],
]

ACCURACY_PROMPTS = (
    "Explain why the sky is blue during the day and red at sunset.",
    "Write a Python function that merges two sorted lists, and say how fast it is.",
    "A train covers 180 km in two and a half hours. What is its average speed?",
    "Draft a polite email asking my landlord to repair the heating.",
    "Tell a short story about a lighthouse keeper who finds a map.",
    "What were the main causes of the First World War?",
    "Give me a recipe for a vegetable soup, as a numbered list.",
    "Compare renting and buying a home for someone who moves every three years.",
    "Translate into French: The library opens at nine and closes at six.",
    "Describe a book as JSON, with its title, author, year and three keywords.",
    "How do vaccines train the immune system?",
    "I cannot sleep before exams. What should I try?",
)


def read_questions(path: Path, count: int) -> list[list[str]]:
    """The turns of `count` questions from an MT-Bench-format file.

    They are evenly spaced, because such files are sorted by category.
    """
    questions = []
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        if not line.strip():
            continue
        try:
            turns = json.loads(line)["turns"]
        except (ValueError, KeyError, TypeError):
            turns = None
        if not (isinstance(turns, list) and turns and all(isinstance(turn, str) for turn in turns)):
            raise ValueError(f'{path}, line {number}: expected a JSON object like {{"turns": ["text"]}}.')
        questions.append(turns)
    if not questions:
        raise ValueError(f"{path} holds no questions.")
    count = min(count, len(questions))
    return [questions[i * len(questions) // count] for i in range(count)]
