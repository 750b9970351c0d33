import json
from pathlib import Path

ROOT = Path(__file__).parents[2]
SECONDS = json.loads((ROOT / "estimated_times.json").read_text())["seconds"]


def files(*patterns):
    return {path.relative_to(ROOT).as_posix() for pattern in patterns for path in ROOT.glob(pattern)}


def test_every_file_that_starts_servers_has_a_time():
    assert SECONDS.keys() >= files("tests/e2e/**/test_*.py", "tests/ascend/test_on_a?.py")


def test_every_time_is_that_of_a_test_file():
    assert SECONDS.keys() <= files("tests/**/test_*.py")
    assert all(time > 0 for time in SECONDS.values())
