"""The `cloister` command."""

import signal
import sys

from cloister import _native
from cloister._process import COMMAND


def main() -> None:
    # Python would hold Ctrl-C back until the command returns.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main(["cloister", *sys.argv[1:]], COMMAND))


if __name__ == "__main__":
    main()
