"""`python -m steptally` is the `steptally` command."""

from steptally.cli import main

if __name__ == "__main__":
    main()
