import os
import sys
from pathlib import Path


def data_folder(part):
    if not os.environ.get("PYRO_DISCO_DATA"):
        print("Skipped: PYRO_DISCO_DATA does not name the folder of evaluation data.")
        sys.exit(0)
    return Path(os.environ["PYRO_DISCO_DATA"]) / part
