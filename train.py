"""Train one detector, or a sweep of them with -m. The same as `nadirlab train`."""

import sys

from nadirlab.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
