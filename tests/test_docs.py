"""Every example in the manual and in examples/ runs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_and_links(page, tmp_path):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            assert anchor in [
                title.lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", linked.read_text())
            ]
    for folder in ("configs", "tests/data"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    blocks = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", text)
    commands = [row for kind, code in blocks if kind == "sh" for row in code.splitlines() if row.startswith("rlfeed")]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["bash", "-ec", "\n".join(commands)], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
    python("-c", "\n".join(code for kind, code in blocks if kind == "python"), cwd=tmp_path)


def last_numbers(example):
    printed = python(ROOT / "examples" / example).stdout
    return [float(number) for number in re.findall(r"(?m): (-?[\d.]+)$", printed)]


def test_the_demo():
    assert python(ROOT / "examples/demo.py").stdout.count("read 600 steps") == 2


def test_rllib_bc_learns():
    assert last_numbers("rllib_bc.py")[-1] > 120


def test_the_torch_loop_learns():
    before, after = last_numbers("torch_loop.py")
    assert after < before / 2


def test_fitted_q_iteration_finds_the_value_of_ten_steps():
    assert last_numbers("fitted_q_xgboost.py") == [pytest.approx((1 - 0.95**10) / 0.05, abs=0.5)]


def test_the_custom_loader():
    assert "Episodes(5 episodes" in python(ROOT / "examples/custom_loader.py").stdout
