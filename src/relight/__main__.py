"""`python -m relight`."""

from relight.cli.main import main

if __name__ == "__main__":
    main(prog_name="relight")
