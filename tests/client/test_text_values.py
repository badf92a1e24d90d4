import pytest

from convkernels.errors import InvalidProblem
from convtune.schemas.requests import Wishes


@pytest.mark.parametrize(
    ("text", "count"),
    [("0", 0), (7, 7), ("3_000", 3000), (" 64 MiB", 64 << 20), ("1.5GB", 1_500_000_000)],
)
def test_byte_counts(text, count):
    assert Wishes.parse({"workspace_limit": text}).workspace_limit == count


@pytest.mark.parametrize(
    "text", ["1,000", "1.000", "1 000", "2,5GB", "2**30", "4*1024", "1GB2", -1]
)
def test_a_byte_count_is_never_read_in_part(text):
    with pytest.raises(InvalidProblem, match=r"^workspace_limit: "):
        Wishes.parse({"workspace_limit": text})
