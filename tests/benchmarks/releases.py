"""Hidden fields and long chains, against an earlier release that git unpacks beside this one."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

RELEASE = "7dba054"
ROOT = Path(__file__).parents[2]


def measure(package_folder, *arguments, threads=1):
    script = Path(__file__).with_name("hidden_fields.py")
    settings = {"PYTHONPATH": str(package_folder), "THREADS": str(threads)}
    command = [sys.executable, script, *arguments]
    process = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, check=True)
    return json.loads(process.stdout)


def compare(title, ours, theirs):
    print(f"{title}: {theirs['seconds'] / ours['seconds']:.1f}× as fast\n  {ours}\n  {theirs}")
    sys.stdout.flush()


def segmentations(release):
    for case in ("segmentation", "ordered"):
        ours = measure(ROOT, case)
        compare(f"128×128 {case}, against {RELEASE}", ours, measure(release, case))
    compare("The last on two cores, against one", measure(ROOT, case, threads=2), ours)


def disease_map(release):
    if not os.environ.get("PYRO_DISCO_DATA"):
        print("Skipped the disease map: PYRO_DISCO_DATA does not name the evaluation data.")
        return
    ours, theirs = (measure(folder, "disease", "1000") for folder in (ROOT, release))
    our_rate, their_rate = (own["ess"] / own["seconds"] for own in (ours, theirs))
    compare(f"Disease map, {our_rate / their_rate:.0f}× the effective draws/s", ours, theirs)


def long_chain(release):
    compare("Marginals of a chain of 10⁵", measure(ROOT, "chain"), measure(release, "chain"))


PARTS = {"chain": long_chain, "segmentation": segmentations, "disease": disease_map}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "pyro_disco"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for part in sys.argv[1:] or PARTS:
            PARTS[part](folder)
