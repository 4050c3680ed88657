"""Writes docs/api.md from the package's docstrings: `python docs/make_api.py`."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tf_embag

PAGE = Path(__file__).with_name("api.md")
HEADER = "# API reference\n\nMade from the docstrings by `python docs/make_api.py`."
SECTION = re.compile(r"^(Args|Call arguments|Returns|Raises):\n((?: {4}.*\n?)+)", re.MULTILINE)
# What Keras or the package calls on the user's behalf.
HOOKS = re.compile(
    r"_|build|compute_|(get|from)_config|(save|load)_own|fresh_|(call|(dense_)?rule|settings|take)$|shows_each_id"
)


def page() -> str:
    return "\n\n".join([HEADER, *_entries("tf_embag", tf_embag)]) + "\n"


def _entries(prefix: str, module: Any) -> Iterator[str]:
    members = [(name, getattr(module, name)) for name in sorted(module.__all__, key=str.lower)]
    for name, member in members:
        if callable(member):
            yield _entry("##", f"{prefix}.{name}", member)
        if inspect.isclass(member):
            yield from (_entry("###", f"{name}.{key}", value) for key, value in _methods(member))
    for name, member in members:
        if inspect.ismodule(member):
            yield from _entries(f"{prefix}.{name}", member)


def _methods(cls: type) -> Iterator[tuple[str, Any]]:
    """The documented members that the class has from this package, and not from Keras."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("tf_embag.")]
    own = [base for base in own if base is cls or "._internals." not in base.__module__]
    for name in sorted({name for base in own for name in vars(base) if not HOOKS.match(name)}):
        member = getattr(cls, name)
        if (inspect.isroutine(member) or isinstance(member, property)) and member.__doc__:
            yield name, member


def _entry(level: str, name: str, member: Any) -> str:
    parts = [f"{level} `{name}`"]
    if not isinstance(member, property):
        signature = inspect.signature(member.__init__ if inspect.isclass(member) else member)
        bare = [
            p.replace(annotation=p.empty) for n, p in signature.parameters.items() if n != "self"
        ]
        parts.append(f"```py\n{name.rpartition('.')[2]}{inspect.Signature(bare)}\n```")
    # Docstrings' examples are fragments, which the test of the docs' code leaves alone.
    text = inspect.cleandoc(member.__doc__).replace("```python", "```py")
    return "\n\n".join([*parts, SECTION.sub(_as_list, text).strip()])


def _as_list(section: re.Match[str]) -> str:
    title, body = section[1], re.sub(r"\n {8}", " ", section[2])
    if title == "Returns":
        return f"Returns: {' '.join(body.split())}\n"
    return f"{title}:\n\n" + re.sub(r"^ {4}([^:\n]+):", r"- `\1`:", body, flags=re.MULTILINE)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
