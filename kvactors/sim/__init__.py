"""Load simulation: seeded virtual users on a runtime or a cluster, and what they experienced."""

from kvactors.sim.datasets import read_scripts
from kvactors.sim.load import Goal, Habits, Load
from kvactors.sim.page import html_report
from kvactors.sim.report import Report, Sample, Sweep
from kvactors.sim.run import simulate, sweep
from kvactors.sim.scripts import Script, builtin_scripts

__all__ = [
    "Goal",
    "Habits",
    "Load",
    "Report",
    "Sample",
    "Script",
    "Sweep",
    "builtin_scripts",
    "html_report",
    "read_scripts",
    "simulate",
    "sweep",
]
