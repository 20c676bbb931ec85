"""The manual's links are real, and a release is whole."""

import re
import tarfile

import pytest

from harness import TESTS, run

SOURCE = TESTS.parent
PAGES = [SOURCE / "README.md", SOURCE / "CHANGELOG.md", *sorted(SOURCE.glob("docs/*.md"))]
VERSION = run("ddlaunch", "--version").stdout.split()[1]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert listed == {page.name for page in SOURCE.glob("docs/*.md")}


def test_the_changelogs_start_with_this_version():
    assert re.search(r"^## (\S+)", PAGES[1].read_text(), re.MULTILINE)[1] == VERSION
    assert (SOURCE / "debian/changelog").read_text().startswith(f"ddlaunch ({VERSION}) ")


@pytest.mark.skipif(not (SOURCE / ".git").exists(), reason="needs a git checkout")
def test_the_tarball_holds_every_tracked_file():
    run("make", "-s", "-C", SOURCE / "build", "dist")
    with tarfile.open(SOURCE / f"build/ddlaunch-{VERSION}.tar.gz") as tarball:
        shipped = {name.partition("/")[2] for name in tarball.getnames()}
    assert set(run("git", "-C", SOURCE, "ls-files").stdout.splitlines()) - shipped == set()
    assert not [name for name in shipped if "__pycache__" in name]
