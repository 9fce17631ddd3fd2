"""Nothing that a release offered its users is gone."""

import pytest

from tests.compatibility.released import FIRST, RECORDS, RELEASES, ROOT, planted
from tests.compatibility.surface.observing import observe, observe_section

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def current():
    return observe(ROOT)


def check(release, sections):
    recorded = set((RECORDS / f"{release}.txt").read_text().splitlines())
    if gone := sorted(recorded.difference(*sections.values())):
        raise AssertionError("\n".join([f"released in {release}, and gone:", *gone]))


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_line_is_still_there(current, release):
    check(release, current)


def test_a_renamed_argument_is_caught(current, tmp_path):
    broken = planted(ROOT, tmp_path, r"\bskip_tokens\b", "cached_tokens")
    with pytest.raises(AssertionError, match=r"api kvxfer\.Receiver\.expect\(skip_tokens\)"):
        check(FIRST, current | {"api": observe_section(broken, "api")})
