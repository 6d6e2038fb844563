"""Run the README's examples, and the command on a folder. `package.sh` calls this outside the
checkout, with the README's path.
"""

import csv
import re
import subprocess
import sys
from pathlib import Path

from PIL import Image

readme = Path(sys.argv[1]).read_text(encoding="utf-8")
examples = re.findall(r"^```python\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)
results = [{} for _ in examples]
for code, names in zip(examples, results, strict=True):
    exec(code, names)

images = (128 + 30 * results[0]["images"]).clip(0, 255).astype("uint8")
masks = results[0]["masks"].astype("uint8")
for folder, pictures in {"images": images, "masks": masks}.items():
    Path(folder).mkdir(exist_ok=True)
    for number, picture in enumerate(pictures):
        Image.fromarray(picture).save(f"{folder}/{number:02}.png")

command = Path(sys.executable).with_name("pyro-disco")
subprocess.run([command, "fit", "images", "masks", "--method", "trees", "-o", "model"], check=True)
subprocess.run([command, "predict", "model", "images", "-o", "out", "--table", "t.csv"], check=True)
with open("t.csv", newline="", encoding="utf-8-sig") as file:
    areas = [float(row["area"]) for row in csv.DictReader(file) if row["class"] == "1"]
assert len(areas) == len(masks)
assert abs(sum(areas) / masks.sum() - 1) < 0.1
