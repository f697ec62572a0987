"""The former name of `log_writer`, until its last importer has moved."""

from kvactors.templates.log_writer import LogWriter as Composer

__all__ = ["Composer"]
