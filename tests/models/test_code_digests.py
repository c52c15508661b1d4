"""Every edit that can change what a plug-in computes changes its digest."""

import sys

import pytest
import torch

from detlab.models.activations import ACTIVATIONS
from detlab.models.code_digests import code_digest

PLUGIN = """
import detlab, functools, importlib, torch

K, CACHE, CALLS = {"a": 11}, {"b": 12}, 0

def f(a, b):
    return a - b * f.k
f.k = 13

class Slotted:
    __slots__ = ("gain",)
    def __init__(self, gain):
        self.gain = gain
SLOTTED = Slotted(14)

@detlab.register_activation("edited")
class Edited(torch.nn.Module):
    @functools.cached_property
    def gain(self):
        return 15

    def forward(self, x):
        global CALLS
        from late import inner  # a comment
        CALLS += 1
        CACHE[x.shape] = K.setdefault("a", 0) + CACHE["b"]
        return f(x.clamp(min=0.0), self.gain) * inner.g() * SLOTTED.gain
"""
FILES = {"late/__init__.py": "ONE = 21", "late/inner.py": "from .deep import g", "late/deep.py": "def g(): return 22"}
EDITS = [("min=", "max="), ("(a, b)", "(b, a)"), ("a - b", "a + b"), ("CALLS += 1", "CALLS += 2")]
EDITS += [(str(number), "99") for number in (11, 12, 13, 14, 15, 21, 22)]


@pytest.fixture(params=["module", "script", "no source"])
def digest(request, tmp_path, monkeypatch):
    """It gives the digest of the plug-in after an edit of any of its files."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "late").mkdir()

    def digest(old="", new=""):
        for name, text in (FILES | {"edited.py": PLUGIN}).items():
            (tmp_path / name).write_text(text.replace(old, new))
        ACTIVATIONS._names.pop("edited", None)
        file = "<string>" if request.param == "no source" else tmp_path / "edited.py"
        name = "edited" if request.param == "module" else "__main__"
        exec(compile(PLUGIN.replace(old, new), file, "exec"), {"__name__": name, "__file__": str(file)})
        return code_digest(ACTIVATIONS["edited"])

    yield digest
    for name in ("late", "late.inner", "late.deep"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(("old", "new"), EDITS)
def test_an_edit_changes_the_digest(digest, old, new):
    assert digest() != digest(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [("# a comment", "# another\n"), ("class Slotted", "import math\nNEW = 1\ndef new(): return NEW\nclass Slotted")],
)
def test_comments_and_other_definitions_do_not_count(digest, old, new):
    assert digest() == digest(old, new)


@pytest.mark.parametrize("digest", ["module", "script"], indirect=True)
def test_running_a_plugin_does_not_change_its_digest(digest):
    before = digest()
    ACTIVATIONS["edited"]()(torch.ones(1))
    assert code_digest(ACTIVATIONS["edited"]) == before
