"""Run the README's example, and the command on folders. `package.sh` calls this outside the
checkout, with the README's path.
"""

import csv
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

readme = Path(sys.argv[1]).read_text(encoding="utf-8")
(example,) = re.findall(r"^```python\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)
names = {}
exec(example, names)

images = (128 + 30 * names["images"]).clip(0, 255).astype("uint8")
masks = names["masks"].astype("uint8")
for suffix, numbers in {"": range(30), "-new": range(30, 41)}.items():
    for kind, pictures in {"images": images, "masks": masks}.items():
        Path(kind + suffix).mkdir()
        for number in numbers:
            Image.fromarray(pictures[number]).save(f"{kind}{suffix}/{number:02}.png")


def run(line, **environment):
    command = [Path(sys.executable).with_name("pyro-disco"), *line.split()]
    subprocess.run(command, check=True, env=os.environ | environment)


with tempfile.TemporaryDirectory() as empty_cache:
    offline = {"HF_HOME": empty_cache, "HF_HUB_OFFLINE": "1"}
    for name, environment in {"online": {}, "offline": offline}.items():
        run(f"fit images masks -o {name}", **environment)
        run(f"adapt {name} images-new masks-new -o {name}-adapted", **offline)
        run(f"predict {name}-adapted images -o {name}-out --table {name}.csv", **offline)
        with open(f"{name}.csv", newline="", encoding="utf-8-sig") as file:
            areas = [float(row["area"]) for row in csv.DictReader(file) if row["class"] == "1"]
        assert len(areas) == 30
        assert abs(sum(areas) / masks[:30].sum() - 1) < 0.15
