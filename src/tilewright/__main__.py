import sys

from tilewright.command import main

sys.exit(main())
