import re
from collections import Counter

from tests.conftest import ROOT


def test_no_public_class_name_is_defined_twice():
    sources = (path.read_text() for path in (ROOT / "proxy").rglob("*.py"))
    names = Counter(name for source in sources for name in re.findall(r"(?m)^class ([A-Z]\w*)", source))

    assert names["Config"] == 1
    assert [name for name, count in names.items() if count > 1] == []
