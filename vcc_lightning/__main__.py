import sys

from vcc_lightning.cli import main

sys.exit(main())
