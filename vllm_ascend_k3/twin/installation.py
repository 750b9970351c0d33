"""Where setup.py puts the twin's libraries, headers and launcher: in this package."""

from pathlib import Path

FOLDER = Path(__file__).parent
RUNTIME = FOLDER / "libascend_twin.so"
HEADERS = FOLDER / "include"
NOT_BUILT = "the twin is not built: run `pip install -v .` in the checkout, with g++ 11 or later"
