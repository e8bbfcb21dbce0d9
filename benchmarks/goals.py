"""What a goal saves over working by hand.

    python benchmarks/goals.py MODEL --ladder q8_0 q4_k_m iq3_m [-- FLAGS]
    python benchmarks/goals.py MODEL --limits 0.03 0.1 0.3 [-- FLAGS]

A ladder is timed beside lone runs of its GGUF mixes, as whole commands, and their files are compared.
For each limit, the size that --target-kl ends at is set beside that of a bisection over --target-size.
Any FLAGS go to every `ptq quantize`.
"""

import argparse
import filecmp
import io
import json
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from click import ClickException

from ptq import cli

REACH = 0.08  # of the bisection, to either side of the size that it checks
STEPS = 3


def seconds_for(*words: object) -> float:
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "ptq", "quantize", *map(str, words)], check=True, stdout=sys.stderr)
    return time.monotonic() - started


def compare_ladder(mixes: list[str], words: list[str], root: Path) -> str:
    """The ladder goes first, and so it compiles any kernel that is not cached."""
    together = seconds_for(*words, "--weights", ",".join(mixes), "-o", root / "ladder")
    alone = sum(seconds_for(*words, "--weights", mix, "-o", root / mix) for mix in mixes)
    files = [file for mix in mixes for file in (root / mix).glob("*.gguf")]
    equal = sum(filecmp.cmp(file, root / "ladder" / file.name, shallow=False) for file in files)
    return f"| {together:.0f} s | alone {alone:.0f} s | ratio {together / alone:.2f} | {equal} of {len(files)} equal |"


def quantize(*words: object) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as output:
        cli.main.main(["quantize", *map(str, words), "-o", folder, "--json"], standalone_mode=False)
    return json.loads(output.getvalue())


def passes(size: int, limit: float, words: list[str]) -> bool:
    try:
        return quantize(*words, "--target-size", size)["validation"]["kl"] <= limit
    except ClickException as error:
        if "At the fewest bits" not in error.message:
            raise
        return False


def compare_limit(limit: float, words: list[str]) -> str:
    reached = quantize(*words, "--target-kl", limit)
    size = reached["bytes"]
    failing, passing = size * (1 - REACH), size * (1 + REACH)
    for _ in range(STEPS):
        middle = int(failing + passing) // 2
        if passes(middle, limit, words):
            passing = middle
        else:
            failing = middle
    own = f"KL {reached['validation']['kl']:.4f} | {size} bytes | {len(reached['tries'])} solves"
    return f"| {limit} | {own} | by bisection {failing / size - 1:+.0%} to {passing / size - 1:+.0%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--ladder", nargs="+", default=[])
    parser.add_argument("--limits", nargs="+", type=float, default=[])
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments = parser.parse_args(sys.argv[1:end])
    words = [arguments.model, *sys.argv[end + 1 :]]
    if arguments.ladder:
        with tempfile.TemporaryDirectory() as root:
            print(compare_ladder(arguments.ladder, words, Path(root)), flush=True)
    for limit in arguments.limits:
        print(compare_limit(limit, words), flush=True)


if __name__ == "__main__":
    main()
