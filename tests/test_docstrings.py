"""Every public name has a docstring in NumPy's style and a typed signature, and every example in one runs."""

import doctest
import inspect
import re
from functools import cached_property

import matplotlib.pyplot as plt
import numpy as np
import pytest

import bayes_wreg as bw


def walk(name, thing):
    yield name, thing
    if inspect.ismodule(thing):
        for member in dir(bw) if thing is bw else thing.__all__:
            if member != "__version__":
                yield from walk(f"{name}.{member}", getattr(thing, member))
    elif inspect.isclass(thing):
        own = [base for base in reversed(thing.__mro__) if base.__module__.startswith("bayes_wreg")]
        for member, value in {member: value for base in own for member, value in vars(base).items()}.items():
            value = value.func if isinstance(value, cached_property) else getattr(value, "fget", value)
            if inspect.isfunction(value) and value.__module__.startswith("bayes_wreg") and not member.startswith("_"):
                yield f"{name}.{member}", value


PUBLIC = dict(walk("bw", bw))


def test_each_has_a_docstring_that_names_its_arguments():
    faults = []
    for name, thing in PUBLIC.items():
        text = inspect.getdoc(thing) or ""
        if not text or re.search(r"^(Args|Attributes|Returns|Raises):", text, re.MULTILINE):
            faults.append(f"{name} has no docstring in NumPy's style")
        elif inspect.isfunction(thing):
            unnamed = set(inspect.signature(thing).parameters) - {"self", *re.findall(r"\w+", text)}
            faults += [f"{name} does not describe {argument}" for argument in sorted(unnamed)]
    assert not faults, "\n".join(faults)


def test_no_signature_has_a_bare_any():
    signatures = {
        name: inspect.signature(thing)
        for name, thing in PUBLIC.items()
        if callable(thing) and thing not in (bw.InputError, bw.FitWarning)
    }
    faults = [f"{name}()" for name, each in signatures.items() if each.return_annotation == "Any"]
    for name, each in signatures.items():
        named = [argument for argument in each.parameters.values() if argument.kind != argument.VAR_KEYWORD]
        faults += [f"{name}({argument.name})" for argument in named if argument.annotation == "Any"]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("name", [name for name, thing in PUBLIC.items() if ">>>" in (thing.__doc__ or "")])
def test_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {"bw": bw, "np": np}, name, None, 0)
    result = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS).run(example)
    plt.close("all")
    assert result.attempted and not result.failed
