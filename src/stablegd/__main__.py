"""`python -m stablegd`."""

from stablegd.cli.main import main

if __name__ == "__main__":
    main()
