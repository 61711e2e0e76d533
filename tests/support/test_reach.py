import argparse
import dis
import inspect
from types import CodeType

from torch import nn

from fxfusion.support.module_copies import isolated_copy
from fxfusion.support.reach import names_in


def globals_by_dis(code):
    own = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
    return own.union(*(globals_by_dis(each) for each in code.co_consts if isinstance(each, CodeType)))


def test_the_globals_of_code_are_those_that_dis_finds():
    many = "; ".join(f"x.attribute{n} = name{n}" for n in range(300))  # more than one byte counts
    sources = inspect.getsource(argparse), f"def f(x):\n global a, b\n {many}\n a = 1\n del b"
    for code in (compile(source, "", "exec") for source in sources):
        assert names_in(code)[0] == globals_by_dis(code)


def test_a_copy_has_empty_tables_of_its_own_and_notices_when_one_is_filled():
    model = nn.Sequential(nn.ReLU(), nn.ReLU())
    model[0].seen = model[1].seen = {}
    with isolated_copy(model, lambda x: x) as copy:
        assert not copy.has_changed()
        copy.module[0].seen["key"] = 1
        assert copy.has_changed() and copy.module[1].seen and not model[0].seen
