"""python -m dataservice"""

import sys

from dataservice.command import main

if __name__ == "__main__":
    sys.exit(main())
