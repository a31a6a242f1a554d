"""Makes ``python -m servedby`` the same as the ``servedby`` command."""

from servedby.cli.main import main

if __name__ == "__main__":
    main()
