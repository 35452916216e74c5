"""Serves a model over HTTP with Ray Serve. Try it: curl --data-binary @photo.jpg http://127.0.0.1:8000"""

import argparse

import cinfer.serve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("model", help="a model file that every node can read")
    parser.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--gpus", type=float, help="GPUs for each replica")
    for name in ("--port", "--replicas", "--max-bytes", "--max-pixels"):
        parser.add_argument(name, type=int)
    cinfer.serve.run(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
