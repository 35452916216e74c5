"""Classifies a folder of images with Ray Data, on a cluster or on this machine."""

import argparse
import json
import os

import ray

from cinfer.ray import Predictor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model file that every node can read")
    parser.add_argument("folder")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--gpus", type=float, default=0, help="GPUs for each actor")
    arguments = parser.parse_args()

    files = ray.data.read_binary_files(
        arguments.folder, include_paths=True, file_extensions=["jpg", "jpeg", "png", "webp", "bmp", "gif"]
    )
    results = files.map_batches(
        Predictor,
        fn_constructor_args=[os.path.abspath(arguments.model)],
        fn_constructor_kwargs={"device": "cuda" if arguments.gpus else "cpu", "threads": 1},
        compute=ray.data.ActorPoolStrategy(size=arguments.actors),
        num_gpus=arguments.gpus,
        batch_size=32,
    )
    for row in results.iter_rows():
        print(json.dumps(row))


if __name__ == "__main__":
    main()
