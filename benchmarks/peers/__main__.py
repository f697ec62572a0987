"""Measures kvactors beside openvino-genai and llama.cpp, and writes JSON, a table and a chart."""

import argparse
import subprocess
import sys
from pathlib import Path

import msgspec
import psutil

from . import chart, runner, table
from .models import MODELS
from .prompts import QUESTIONS, read_questions
from .results import Results, merge
from .runtimes import RUNTIMES
from .summary import missed_targets
from .workloads import WORKLOADS


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above zero, not {text!r}")
    return int(text)


def _family(workload: str) -> str:
    return workload.partition("-")[0]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    add = parser.add_argument
    add(
        "--workloads",
        nargs="+",
        choices=sorted({"accuracy", *WORKLOADS, *map(_family, WORKLOADS)}),
        default=["accuracy", *WORKLOADS],
        metavar="NAME",
        help=f"any of accuracy, {', '.join(WORKLOADS)}; a hyphen's prefix selects all that have it",
    )
    add("--runtimes", nargs="+", choices=list(RUNTIMES), default=list(RUNTIMES))
    add("--models", nargs="+", choices=list(MODELS), default=list(MODELS), help="a size is SmolLM2's")
    add("--rounds", type=_positive, default=3, help="each in new processes (default: %(default)s)")
    add("--first-round", type=_positive, default=1, help="to continue an earlier run's rounds")
    add("--laps", type=_positive, default=1, help="timings of each decode rate in a round, on one prefill")
    add("--threads", type=_positive, default=psutil.cpu_count(logical=False), help="default: the cores")
    add("--prompts", type=Path, metavar="FILE", help="questions for chat, as JSONL in MT-Bench's format")
    add("--questions", type=_positive, default=8, help="how many of them to ask (default: %(default)s)")
    add("--out", type=Path, default=Path("build/peers"), help="the output folder (default: %(default)s)")
    add("--chart", choices=["svg", "png"], default="svg")
    add("--render", type=Path, nargs="+", metavar="JSON", help="measure nothing: draw saved runs as one")
    return parser


def _plan(args: argparse.Namespace) -> runner.Plan:
    questions = read_questions(args.prompts, args.questions) if args.prompts else QUESTIONS[: args.questions]
    origin = f"from {args.prompts.name}" if args.prompts else "built in"
    plan = runner.Plan(
        workloads=[w for name, w in WORKLOADS.items() if {name, _family(name)} & set(args.workloads)],
        accuracy="accuracy" in args.workloads,
        runtimes=list(dict.fromkeys(args.runtimes)),
        models=list(dict.fromkeys(args.models)),
        rounds=range(args.first_round, args.first_round + args.rounds),
        laps=args.laps,
        threads=args.threads,
        questions=questions,
        prompts=f"{len(questions)} {origin}" if "chat" in args.workloads else None,
    )
    if not any(map(plan.entrants, plan.models)):
        raise ValueError("None of these workloads runs on these models and runtimes.")
    return plan


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    try:
        source = merge([Results.read(path) for path in args.render]) if args.render else _plan(args)
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        parser.error(str(error))
    try:
        results = source if isinstance(source, Results) else runner.run(source, args.out / "peers.json")
    except subprocess.CalledProcessError:
        sys.exit("A model could not be converted or run: see above. It takes the bench and export extras.")

    markdown = table.render(results)
    (args.out / "peers.md").write_text(markdown, encoding="utf-8")
    if any(process.measurements for process in results.processes):
        chart.draw(results, args.out / f"peers.{args.chart}")
    print(markdown)
    return 1 if results.failures or missed_targets(results) else 0


if __name__ == "__main__":
    sys.exit(main())
