"""Every environment variable that jaxconv reads. Letter case and outer spaces do not matter."""

import os
from collections.abc import Collection
from pathlib import Path

IMPLEMENTATIONS = ("cuda", "cpu", "simulator", "xla")

_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def implementation() -> str | None:
    return _one_of("JAXCONV_IMPLEMENTATION", IMPLEMENTATIONS) or None


def autotune() -> bool:
    return _switch("JAXCONV_AUTOTUNE")


def log() -> bool:
    return _switch("JAXCONV_LOG")


def cpu_isa() -> str:
    """The extension knows the names, and refuses any other."""
    return keyword(_text("JAXCONV_CPU_ISA"))


def tf32_is_off() -> bool:
    """NVIDIA's own switch, whose other values are not ours to judge."""
    return _text("NVIDIA_TF32_OVERRIDE") == "0"


def cache_folder() -> Path:
    caches = _text("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(_text("JAXCONV_CACHE_DIR") or Path(caches, "jaxconv")))


def keyword(text: str) -> str:
    """A word from a fixed list, as people type it."""
    return text.strip().lower()


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def _one_of(name: str, choices: Collection[str]) -> str:
    value = keyword(_text(name))
    if value and value not in choices:
        raise ValueError(
            f"{name} is {os.environ[name]!r}. Use one of {', '.join(choices)}, or leave it unset."
        )
    return value


def _switch(name: str) -> bool:
    return _one_of(name, (*_ON, *_OFF)) in _ON
