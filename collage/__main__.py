import sys

from collage.tools.cli import main

sys.exit(main())
