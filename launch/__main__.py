"""`python -m enfilade.launch` is the `launch` command."""

from enfilade.launch.cli import main

if __name__ == "__main__":
    main()
