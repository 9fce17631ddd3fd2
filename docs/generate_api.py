"""Writes docs/api.md from the docstrings: `python docs/generate_api.py`.

It exits with 1, and names them, if public names have no description. griffe reads the sources
without importing them, so the page is the same on every machine and Python version.
"""

import dataclasses
import re
import sys
import textwrap
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "api.md"
WIDTH = 100
READING_ORDER = ["CacheSpec", "CacheGroup", "StatePart", "StaticScales", "KVCache"]
READING_ORDER += ["Sender", "Receiver", "Transfer", "Offer"]
READING_ORDER += ["Duplex", "PrefixNames", "PrefixSharing", "Fetch", "Ask"]
READING_ORDER += ["attach", "Client", "Network", "TransferError", "SetupError"]
MADE_BY_KVXFER = {"Client", "KVCache", "Offer", "SetupError", "Transfer", "TransferError"}
MADE_BY_KVXFER |= {"Ask", "Fetch"}
INTRODUCTION = """\
<!-- Generated from the docstrings by `python docs/generate_api.py`. Edit those, not this page. -->

# API reference

This page lists every public Python name. Any module that it does not name is private, and may move
between releases. [Embedding](embedding.md) shows how the calls fit together, and the
[glossary](glossary.md) defines the terms. vLLM loads `kvxfer.integrations.vllm.KvxferConnector` by
its name; [its page](vllm.md) has the settings."""


class Page:
    """Collects the paragraphs of the page, and the names that lack a description."""

    def __init__(self):
        self.paragraphs = []
        self.undescribed = []
        self._first_shown_as = {}
        self._aliases = {}

    def add(self, heading, item):
        """Add a module, class, function or variable under a heading of its own."""
        self.paragraphs.append(heading)
        name = heading.strip("#` ")
        call = item.all_members.get("__init__") if item.is_class else item
        if not (item.is_module or item.is_attribute or name in MADE_BY_KVXFER):
            self.paragraphs.append(self._signature(name, call, returns=item.is_function))
        self.paragraphs.append(self._description(name, item))
        if item.is_class:
            self._add_members(name, item)

    def add_aliases(self):
        self.paragraphs.append("## Type aliases")
        self.paragraphs.append("The signatures above use these abbreviations.")
        lines = [f"{name} = {value}" for name, value in sorted(self._aliases.items())]
        self.paragraphs.append("\n".join(["```text", *lines, "```"]))

    def _add_members(self, owner, item):
        attributes, methods, shared = [], [], {}
        for name, member in public_members(item):
            # A method that several public classes inherit is described once.
            first = self._first_shown_as.setdefault(member.canonical_path, owner)
            if member.is_attribute:
                kind = f" (`{self._type(member.annotation)}`)" if member.annotation else ""
                attributes.append(
                    bullet(f"`{name}`{kind}: {self._description(f'{owner}.{name}', member)}")
                )
            elif first == owner:
                methods.append((f"{owner}.{name}", member))
            else:
                shared.setdefault(first, []).append(f"[`{name}`](#{anchor(first + name)})")
        if attributes:
            self.paragraphs += ["Attributes:", "\n".join(attributes)]
        if {"__enter__", "close"} <= item.all_members.keys():
            self.paragraphs.append("As a context manager, it calls `close` on leaving.")
        for first, links in shared.items():
            self.paragraphs.append(fill(f"These are the same as `{first}`'s: {', '.join(links)}."))
        for name, method in methods:
            self.add(f"### `{name}`", method)

    def _signature(self, name, call, *, returns):
        parts, starred = [], False
        for parameter in call.parameters:
            if parameter.name in ("self", "cls", "unnamed"):  # by position, with a warning
                continue
            if parameter.kind is griffe.ParameterKind.keyword_only and not starred:
                parts.append("*")
                starred = True
            text = parameter.name
            if parameter.annotation:
                text += f": {self._type(parameter.annotation)}"
            if default := network_default(text) if name == "Network" else parameter.default:
                text += f" = {default}"
            parts.append(text)
        end = f") -> {self._type(call.returns)}" if returns else ")"
        line = f"{name}({', '.join(parts)}{end}"
        if len(line) > WIDTH:
            line = "\n".join([f"{name}(", *(f"    {part}," for part in parts), end])
        return f"```text\n{line}\n```"

    def _type(self, annotation):
        """Return an annotation as its source has it, and note the aliases that it uses."""
        for name in annotation.iterate(flat=True) if isinstance(annotation, griffe.Expr) else ():
            if isinstance(name, griffe.ExprName) and name.canonical_path.startswith("kvxfer."):
                target = name.resolved
                if target is not None and target.is_attribute:
                    self._aliases[name.name] = self._type(target.value)
        return str(annotation)

    def _description(self, name, item):
        text = item.docstring.value if item.docstring else ""
        if name.startswith("Network.") and item.is_attribute:
            text = network_field(item.name).metadata.get("help", text)
        if not text:
            self.undescribed.append(name)
        return markdown(text)


def public_members(item):
    """A class's own members in the order of its source, then those that it inherits."""
    for base in [item, *item.mro()]:
        for name in base.members:
            member = item.all_members.get(name)
            if member is None or (name.startswith("_") and name != "__await__"):
                continue
            member = member.final_target if member.is_alias else member
            if member.parent.path == base.canonical_path:
                yield name, member


def network_field(name):
    """`Network` keeps its defaults and descriptions in its fields, for the flags to share."""
    from kvxfer import Network

    return next(field for field in dataclasses.fields(Network) if field.name == name)


def network_default(parameter):
    default = network_field(parameter.partition(":")[0]).default
    return "..." if default is dataclasses.MISSING else repr(default)


def markdown(docstring):
    """Turn the `name: text` lines that describe arguments into a list, and pages into links."""
    paragraphs = []
    for paragraph in docstring.split("\n\n"):
        paragraph = re.sub(r"\bdocs/(\w+\.md)", r"[\1](\1)", paragraph)
        if re.match(r"[a-z_]+: ", paragraph):
            entries = (entry.partition(": ") for entry in re.split(r"\n(?=\S)", paragraph))
            paragraph = "\n".join(bullet(f"`{name}`: {text}") for name, _, text in entries)
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def bullet(text):
    return fill(text, initial_indent="- ", subsequent_indent="  ")


def fill(text, **indents):
    words = " ".join(text.split())
    return textwrap.fill(words, WIDTH, break_long_words=False, break_on_hyphens=False, **indents)


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def render(root=ROOT):
    """Return the page's text, and the public names that have no description."""
    package = griffe.load(
        "kvxfer", search_paths=[root], try_relative_path=False, allow_inspection=False
    )
    kernels = package["kernels"]
    names = sorted(package.exports, key=[*READING_ORDER, *package.exports].index)
    page = Page()
    for name in [*names, "__version__"]:
        page.add(f"## `{name}`", package[name])
    page.add("## `kvxfer.kernels`", kernels)
    for name in kernels.exports:
        page.add(f"### `kernels.{name}`", kernels[name])
    communicator = package["integrations.fastdeploy.communicator.RDMACommunicator"]
    page.add("## `RDMACommunicator`", communicator)
    page.paragraphs.insert(
        page.paragraphs.index("## `RDMACommunicator`") + 1,
        "This class is in the module `rdma_comm`, which also has kvxfer's `__version__`.\n"
        "[FastDeploy](fastdeploy.md) says how to put that module on the path.",
    )
    page.add_aliases()
    listed = [*names, "__version__", "kvxfer.kernels", "RDMACommunicator"]
    contents = fill(", ".join(f"[`{name}`](#{anchor(name)})" for name in listed))
    paragraphs = filter(None, [INTRODUCTION, contents, *page.paragraphs])
    return "\n\n".join(paragraphs) + "\n", page.undescribed


if __name__ == "__main__":
    text, undescribed = render()
    PAGE.write_text(text, encoding="utf-8")
    if undescribed:
        sys.exit(f"These public names have no description: {', '.join(undescribed)}")
