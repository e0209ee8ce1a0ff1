"""`hf-gptq-qat quantize` as a script: python scripts/calibrate_and_save.py MODEL OUT [OPTIONS]"""

import sys

from hf_gptq_qat.cli.main import main

if __name__ == "__main__":
    main(["quantize", *sys.argv[1:]])
