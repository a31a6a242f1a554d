"""The ``servedby`` command, which is also ``python -m servedby``."""

import signal
import sys


def main() -> None:
    # Before anything slow is imported. A reload during start-up then waits for its handler, and doesn't kill.
    if sys.argv[1:2] == ["serve"]:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])

    from servedby.cli import main as cli

    cli.main()


if __name__ == "__main__":
    main()
