import sys

from gpu_bench.command import main

sys.exit(main())
