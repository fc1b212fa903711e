"""`python -m udaplugins`, which is how `torchrun -m udaplugins` starts each process."""

from udaplugins.cli import main

if __name__ == "__main__":
    main()
