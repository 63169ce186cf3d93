"""The `kcompile` command."""

from kcompile.cli.command import main

__all__ = ["main"]
