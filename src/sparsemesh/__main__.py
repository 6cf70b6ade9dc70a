"""`python -m sparsemesh`."""

from sparsemesh.cli import main

if __name__ == "__main__":
    main()
