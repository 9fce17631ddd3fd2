"""docs/api.md is what the docstrings give, and describes every public name."""

import re
import runpy
import shutil

import pytest

import kvxfer
from tests.docs.pages import ROOT, read

render = runpy.run_path(str(ROOT / "docs" / "generate_api.py"))["render"]


def test_it_is_current_and_describes_every_name():
    text, undescribed = render()
    assert undescribed == []
    assert text == read("api.md"), "run `python docs/generate_api.py`"


@pytest.mark.parametrize("name", kvxfer.__all__)
def test_it_has_the_members_that_exist_at_run_time(name):
    """The generator reads only the sources, so it could overlook some."""
    item = getattr(kvxfer, name)
    text = re.search(rf"^## `{name}`\n(.*?)^## ", read("api.md"), re.S | re.M)[1]
    members = {*dir(item), *getattr(item, "__dataclass_fields__", ())}
    inherited = {*dir(tuple), *dir(Exception)}
    public = [member for member in members - inherited if not member.startswith("_")]
    assert [member for member in public if not re.search(rf"`({name}\.)?{member}`", text)] == []


def test_a_missing_description_is_noticed(tmp_path):
    shutil.copytree(ROOT / "kvxfer", tmp_path / "kvxfer", ignore=shutil.ignore_patterns("*.so"))
    source = tmp_path / "kvxfer" / "endpoint" / "transfer.py"
    source.write_text(re.sub(r'(self\.error: .*\n) +""".*?"""\n', r"\1", source.read_text()))
    text, undescribed = render(tmp_path)
    assert undescribed == ["Transfer.error"] and text != read("api.md")
