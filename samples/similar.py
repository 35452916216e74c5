"""Names each image's nearest neighbour by its embedding, and draws the nearest three of the first images."""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

SIDE, GAP, COLUMNS, NEIGHBOURS = 96, 24, 8, 3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("vectors", type=Path, help="from infer --save")
parser.add_argument("rows", type=Path, help="from infer --json, in the same run")
parser.add_argument("--draw", type=Path, metavar="OUT.png")
args = parser.parse_args()

rows, vectors = [json.loads(line) for line in args.rows.read_text().splitlines()], np.load(args.vectors)
names = [row["input"] for row in rows if "error" not in row]
if vectors.ndim != 2 or len(vectors) != len(rows) or len(names) < 2:
    parser.error(f"{args.vectors} must hold one vector for each line of {args.rows}, and two at least")
vectors = vectors[["error" not in row for row in rows]]
vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)

sheet = Image.new(
    "RGB", (min(len(names), COLUMNS) * (SIDE + GAP) + GAP, (NEIGHBOURS + 1) * (SIDE + GAP) + GAP), "white"
)
for index, name in enumerate(names):
    cosines = vectors @ vectors[index]
    nearest = [other for other in np.argsort(-cosines)[: NEIGHBOURS + 1] if other != index][:NEIGHBOURS]
    print(f"{cosines[nearest[0]]:.2f}  {name}  {names[nearest[0]]}")
    for place, other in enumerate([index, *nearest] if args.draw and index < COLUMNS else []):
        left, top = GAP + index * (SIDE + GAP), GAP + place * (SIDE + GAP)
        sheet.paste(ImageOps.fit(ImageOps.exif_transpose(Image.open(names[other])), (SIDE, SIDE)), (left, top))
        ImageDraw.Draw(sheet).text(
            (left, top - 17), f"{cosines[other]:.2f}" if place else "query", "black", font_size=14
        )
if args.draw:
    sheet.save(args.draw)
