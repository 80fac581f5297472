"""The `gin` command."""

import json
import signal
import sys
from importlib import metadata

from gin_rt import _native


def git_source() -> tuple[str, str] | None:
    """The repository and commit that pip installed this package from, if it did."""
    origin = json.loads(metadata.distribution("gin-rt").read_text("direct_url.json") or "{}")
    return (origin["url"], origin["vcs_info"]["commit_id"]) if "vcs_info" in origin else None


def main() -> int:
    """Runs the command line, with signals as any other program gets them."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    return _native.run_command(["gin", *sys.argv[1:]], git_source() if "new" in sys.argv else None)


if __name__ == "__main__":
    sys.exit(main())
